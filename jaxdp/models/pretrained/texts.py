"""From a text, or a pair of texts, to the row of tokens that an encoder reads."""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tokenizers

from jaxdp.errors import InputError, require_count, spelt
from jaxdp.models.pretrained.vocabularies import open_tokenizer, token_names

_TEXTS_AT_ONCE, _LETTERS_PER_TOKEN = 4096, 100  # no more of a text is read than could be kept


@dataclasses.dataclass(frozen=True)
class TextReader:
    """A text that spells out a control token stays text.

    With a `template`, each {} in it stands for a text, and {mask} for the word to predict.
    """

    tokenizer: tokenizers.Tokenizer
    padding: int
    mask: int | None
    template: str | None = None

    @classmethod
    def of(cls, folder: Path, padding: int, template: str | None = None) -> "TextReader":
        found = open_tokenizer(folder)
        spellings = token_names(folder).get("mask_token", "[MASK]"), "<mask>"
        mask = next((n for n in map(found.token_to_id, spellings) if n is not None), None)
        if template is not None and (template.count("{mask}") != 1 or mask is None):
            raise InputError(
                f"{spelt('template')} needs one {{mask}}, and a model with a token for it. "
                "Write it like '{} It was {mask}.'"
            )
        return cls(found, padding, mask, template)

    @property
    def separator(self) -> int:
        return self.tokenizer.encode("").ids[-1]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens))

    def token_of(self, word: str) -> int:
        """As it follows a space."""
        tokens = self._encode([f" {word.strip()}"])[0]
        if len(tokens) != 1:
            raise InputError(
                f"{spelt('label_words')} has '{word}', which is {len(tokens)} tokens. "
                "Use a common word."
            )
        return tokens[0]

    def rows(self, *columns: Sequence[str], max_length: int = 128) -> tuple[np.ndarray, np.ndarray]:
        """A row of tokens for each text, or each pair from two columns, and whether it was cut."""
        require_count(1, max_length=max_length)
        if not 1 <= len(columns) <= 2 or any(isinstance(column, str) for column in columns):
            raise InputError("Give a list of texts, or two lists for pairs of texts.")
        frame, leads = self._frame(len(columns))
        room = max_length - sum(map(len, frame))
        if room < len(columns):
            raise InputError(
                f"{spelt('max_length')}={max_length} leaves no room for the text. Raise it."
            )
        rows = np.full((len(columns[0]), max_length), self.padding, np.int32)
        is_cut = np.zeros(len(rows), bool)
        for start in range(0, len(rows), _TEXTS_AT_ONCE):
            part, most = slice(start, start + _TEXTS_AT_ONCE), _LETTERS_PER_TOKEN * max_length
            encoded = [
                self._encode([lead + text[:most] for text in column[part]])
                for lead, column in zip(leads, columns, strict=True)
            ]
            for row, texts in enumerate(zip(*encoded, strict=True), start):
                parts = zip(frame, [*_fitted(texts, room), []], strict=True)
                tokens = [token for fixed, text in parts for token in fixed + text]
                rows[row, : len(tokens)], is_cut[row] = tokens, sum(map(len, texts)) > room
        return rows, is_cut

    def _frame(self, count: int) -> tuple[list[list[int]], list[str]]:
        """The fixed tokens before, between and after the texts, and any space that leads each."""
        if self.template is None:
            found = self.tokenizer.encode("a", "a" if count == 2 else None)
            tokens = zip(found.special_tokens_mask, found.ids, strict=True)
            runs = itertools.groupby(tokens, lambda token: token[0])
            return [[n for _, n in run] for is_fixed, run in runs if is_fixed], [""] * count
        pieces = self.template.split("{}")
        if len(pieces) != count + 1:
            raise InputError(
                f"{spelt('template')} has {len(pieces) - 1} of {{}}, for {count} texts. "
                "Give one for each."
            )
        frame = []
        for piece in pieces:
            # A space belongs to the word after it.
            before, *after = self._encode(re.split(r" *\{mask\}", piece.rstrip(" ")))
            frame.append([*before, self.mask, *after[0]] if after else before)
        first, *_, last = self.tokenizer.encode("").ids
        frame[0], frame[-1] = [first, *frame[0]], [*frame[-1], last]
        return frame, [" " * piece.endswith(" ") for piece in pieces[:-1]]  # type: ignore[return-value]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        # A unigram vocabulary can spell its control tokens from their letters.
        controls = {self.padding, self.mask, self.separator}
        found = self.tokenizer.encode_batch(texts, add_special_tokens=False)
        return [[token for token in one.ids if token not in controls] for one in found]


def _fitted(texts: tuple[list[int], ...], room: int) -> list[list[int]]:
    """The longer of two texts is cut first."""
    if len(texts) == 1:
        return [texts[0][:room]]
    first, second = texts
    kept = min(len(first), max(room - len(second), (room + (len(first) > len(second))) // 2))
    return [first[:kept], second[: room - kept]]
