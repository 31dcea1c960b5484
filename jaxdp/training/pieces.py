"""How many examples the trainer differentiates at a time."""

import math

import jax

from jaxdp.models import catalog
from jaxdp.training.settings import Settings

_ROWS_AT_ONCE, _WIDE_ROWS_AT_ONCE, _VALUES_AT_ONCE = 256, 32, 2**21
_TOKENS_AT_ONCE = 1024  # for a pretrained model, whose logits take the most memory


def rows_per_piece(settings: Settings, shape: tuple[int, ...]) -> int | None:
    """For resolved settings and inputs of `shape`. None takes each batch whole."""
    if settings.microbatch_size:
        return settings.microbatch_size
    batch_size, rows = int(settings.batch_size or 0), (settings.rows_per_user or 1) * (settings.views or 1)
    if settings.is_pretrained:
        return max(1, _TOKENS_AT_ONCE // (rows * shape[0]))
    if settings.model == "wide_resnet":  # whose kernels' gradients are dense
        return min(max(1, _WIDE_ROWS_AT_ONCE // rows), batch_size)
    if rows > 1 or settings.users:
        return min(max(1, _ROWS_AT_ONCE // rows), batch_size)
    # On a CPU, convolutions run a quarter faster in pieces of about 256 rows, and wide inputs if they fit the cache.
    convolves = settings.model in catalog.IMAGE_MODELS or (settings.model == "scatternet" and settings.augment)
    pieces = round(batch_size / _ROWS_AT_ONCE if convolves else batch_size * math.prod(shape) / _VALUES_AT_ONCE)
    if pieces < 2 or jax.default_backend() != "cpu":
        return None
    return math.ceil((batch_size + 1.5 * math.sqrt(batch_size)) / pieces)  # room for most Poisson draws
