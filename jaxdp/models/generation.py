"""Continues sequences of tokens, one token at a time, with a cache of keys and values."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxdp.errors import InputError, require_count, require_non_negative, spelt
from jaxdp.models.layers import Decoding

_ROWS, _LENGTH_STEP = 32, 16  # prompts are padded to a few shapes, since each is a compilation
_MOST_BEAMS = 64


@dataclasses.dataclass(frozen=True)
class Search:
    """How the next tokens are chosen. By default each is the likeliest."""

    temperature: float = 0
    top_p: float = 1
    beams: int = 1
    stops: tuple[int, ...] = ()  # the tokens after one of these mean nothing

    def __post_init__(self) -> None:
        require_non_negative(temperature=self.temperature)
        require_count(1, beams=self.beams)
        if not 0 < self.top_p <= 1:
            raise InputError(f"{spelt('top_p')}={self.top_p} is out of range. Use 0.9, say.")
        if self.beams > _MOST_BEAMS:
            raise InputError(
                f"{spelt('beams')}={self.beams} is too many. Use at most {_MOST_BEAMS}."
            )
        if self.top_p < 1 and not self.temperature:
            raise InputError(f"{spelt('top_p')} is for samples. Give {spelt('temperature')}=1 too.")
        if self.beams > 1 and self.temperature:
            raise InputError(
                f"{spelt('beams')} searches for the likeliest text, and {spelt('temperature')} "
                "samples. Give one."
            )

    def choose(self, logits: jax.Array, key: jax.Array | None) -> jax.Array:
        """A token for each row, without beams."""
        if not self.temperature or key is None:
            return logits.argmax(axis=-1)
        logits = logits / self.temperature
        if self.top_p < 1:
            ranked = jnp.sort(logits, axis=-1, descending=True)
            chances = jax.nn.softmax(ranked)
            is_kept = chances.cumsum(axis=-1) - chances < self.top_p
            least = jnp.where(is_kept, ranked, jnp.inf).min(axis=-1, keepdims=True)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        return jax.random.categorical(key, logits)


class _Beams(NamedTuple):
    """Each prompt has a row for each beam."""

    step: Any
    cache: Any
    tokens: jax.Array  # (rows, count)
    scores: jax.Array  # each row's log probability
    lengths: jax.Array
    has_stopped: jax.Array


def continue_tokens(
    module: Any,
    variables: dict[str, Any],
    prompts: Sequence[Sequence[int]],
    count: int,
    search: Search,
    key: jax.Array | None = None,
) -> np.ndarray:
    """The next `count` tokens of each prompt, as (prompts, count)."""
    require_count(1, count=count)
    if search.temperature and key is None:
        raise InputError(
            f"temperature={search.temperature} samples at random. Pass key=jax.random.key(SEED)."
        )
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    if not lengths.size or not lengths.all() or lengths.max() + count - 1 > module.max_length:
        raise InputError(
            f"The prompts are empty, or {count:,} more tokens would pass the model's limit of "
            f"{module.max_length:,}. "
            "Give shorter prompts, or ask for fewer tokens."
        )
    rows = min(max(_ROWS // search.beams, 1), len(prompts))
    tokens = np.zeros(
        (-(-len(prompts) // rows), rows, -(-lengths.max() // _LENGTH_STEP) * _LENGTH_STEP), np.int32
    )
    for row, prompt in zip(tokens.reshape(-1, tokens.shape[-1]), prompts, strict=False):
        row[: len(prompt)] = prompt
    if tokens.min() < 0 or tokens.max() >= module.vocabulary:
        raise InputError(
            f"A prompt holds a token outside 0 to {module.vocabulary - 1}. "
            "Use this model's tokenizer."
        )
    keys = (
        jax.random.split(key, len(tokens))
        if search.temperature and key is not None
        else [None] * len(tokens)
    )
    parts = zip(tokens, np.resize(lengths, tokens.shape[:2]), keys, strict=True)
    return np.concatenate(
        [_continue(module, int(count), search, variables, *part) for part in parts]
    )[: len(prompts)]


@functools.partial(jax.jit, static_argnames=("module", "count", "search"))
def _continue(
    module: Any,
    count: int,
    search: Search,
    variables: Any,
    prompts: jax.Array,
    lengths: jax.Array,
    key: Any,
) -> jax.Array:
    def predict(cache: Any, tokens: jax.Array, positions: jax.Array, wanted: jax.Array) -> Any:
        decoding = Decoding(positions, wanted, prompts.shape[1] + count)
        return module.apply(variables | cache, tokens, decoding, mutable="cache")

    def advance(beams: _Beams) -> _Beams:
        # Each row writes at its own end, over the padding that it cached with its prompt.
        last, places = beams.tokens[:, beams.step - 1, None], ends + beams.step - 1
        logits, cache = predict(beams.cache, last, places[:, None], jnp.zeros_like(ends))
        return _extended(beams._replace(cache=cache), logits, search, key)

    positions = jnp.broadcast_to(jnp.arange(prompts.shape[1]), prompts.shape)
    logits, cache = predict({}, prompts, positions, lengths - 1)
    owners = jnp.arange(len(prompts) * search.beams) // search.beams
    ends, zeros = lengths[owners], jnp.zeros_like(owners)
    # A prompt's beams start alike, so only its first may branch.
    scores = jnp.where(jnp.arange(len(owners)) % search.beams, -jnp.inf, 0).astype(logits.dtype)
    tokens = jnp.zeros((len(owners), count), zeros.dtype)
    first = _Beams(0, _rows_of(cache, owners), tokens, scores, zeros, zeros > 0)
    last = jax.lax.while_loop(
        lambda beams: (beams.step < count) & ~beams.has_stopped.all(),
        advance,
        _extended(first, logits[owners], search, key),
    )
    # By the mean over its tokens, or the shortest text would always win.
    best = (last.scores / last.lengths).reshape(len(prompts), -1).argmax(axis=1)
    return last.tokens[jnp.arange(len(prompts)) * search.beams + best]


def _extended(beams: _Beams, logits: jax.Array, search: Search, key: Any) -> _Beams:
    if search.beams == 1:
        chosen = search.choose(logits, None if key is None else jax.random.fold_in(key, beams.step))
    else:
        # A beam that has stopped keeps its place and its score, as one candidate.
        unchanged = jnp.where(jnp.arange(logits.shape[1]), -jnp.inf, 0)[None]
        gains = jnp.where(beams.has_stopped[:, None], unchanged, jax.nn.log_softmax(logits))
        totals = (beams.scores[:, None] + gains).reshape(-1, search.beams * logits.shape[1])
        scores, places = jax.lax.top_k(totals, search.beams)
        firsts = search.beams * jnp.arange(len(totals))[:, None]
        parents, chosen = (
            (firsts + places // logits.shape[1]).ravel(),
            places.ravel() % logits.shape[1],
        )
        beams = _Beams(
            beams.step,
            _rows_of(beams.cache, parents),
            beams.tokens[parents],
            scores.ravel(),
            beams.lengths[parents],
            beams.has_stopped[parents],
        )
    chosen = jnp.where(beams.has_stopped, beams.tokens[:, beams.step - 1], chosen)
    return beams._replace(
        step=beams.step + 1,
        tokens=beams.tokens.at[:, beams.step].set(chosen),
        lengths=beams.lengths + ~beams.has_stopped,
        has_stopped=jnp.isin(chosen, jnp.array(search.stops, chosen.dtype)),
    )


def _rows_of(cache: Any, rows: jax.Array) -> Any:
    """Scanned layers have an axis before the rows'."""
    return jax.tree.map(lambda kept: jnp.take(kept, rows, axis=kept.ndim - 4), cache)
