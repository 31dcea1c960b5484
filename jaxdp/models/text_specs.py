"""The language models that are trained from scratch."""

import functools

from jaxdp.models import gpt, lstm
from jaxdp.models.model import Model
from jaxdp.models.spec import ModelSpec, Recipe, Request


def _lstm(request: Request, tied: bool) -> Model:
    return Model(lstm.LSTM(request.num_classes, tied=tied), compute_dtype=request.dtype)


def _gpt(request: Request) -> Model:
    (length,) = request.shape
    return Model(
        gpt.GPT(
            request.num_classes, length, dtype=request.dtype, scan=request.scan, remat=request.remat
        )
    )


_FROM_SCRATCH = Recipe(256, 10, "adam", 1e-2)

LSTM = ModelSpec(functools.partial(_lstm, tied=False), _FROM_SCRATCH, "tokens", reads_words=True)
TIED_LSTM = ModelSpec(
    functools.partial(_lstm, tied=True), _FROM_SCRATCH, "tokens", reads_words=True
)
GPT = ModelSpec(_gpt, _FROM_SCRATCH, "tokens", has_blocks=True)
