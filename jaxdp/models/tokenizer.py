"""From text records to the rows of tokens that a language model trains on."""

import collections
import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from jaxdp.errors import InputError, require_count

Record: TypeAlias = str | tuple[str, str]  # a text, or a prompt and its response

MARKS = ("<end>", "<unknown>")  # the first tokens of a vocabulary of words
_MOST_WORDS = 2000
_WORD = re.compile(r"\w+(?:['’]\w+)*")


class Rows(NamedTuple):
    """One row for each record.

    A label is the next token, or -1 for padding and for a prompt's tokens.
    """

    inputs: np.ndarray
    labels: np.ndarray
    truncated: np.ndarray


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A vocabulary that does not depend on the training data.

    Attributes:
        encode, decode: from a text to its tokens, and back.
        size: the number of tokens.
        start, end: the tokens that enclose each record.

    Example:
        >>> letters = Tokenizer(lambda text: list(text.encode()), None, size=256, start=0, end=0)
        >>> letters.rows(["hi"], max_length=4).labels.tolist()
        [[104, 105, 0, -1]]
    """

    encode: Callable[[str], list[int]]
    decode: Callable[[Sequence[int]], str]
    size: int
    start: int
    end: int

    def rows(self, records: Sequence[Record], max_length: int = 128) -> Rows:
        """Pads or cuts each record to `max_length` tokens.

        A line break joins a prompt to its response.
        """
        require_count(1, max_length=max_length)
        if isinstance(records, str):
            raise InputError(
                "records is one string. Give a list of texts, or of (prompt, response) pairs."
            )
        inputs, labels = (
            np.full((len(records), int(max_length)), fill, np.int32) for fill in (self.end, -1)
        )
        truncated = np.zeros(len(records), bool)
        for row, record in enumerate(records):
            given = [
                self.start,
                *([] if isinstance(record, str) else self.encode(record[0] + "\n")),
            ]
            tokens = [
                *given,
                *self.encode(record if isinstance(record, str) else record[1]),
                self.end,
            ]
            length, first = min(len(tokens) - 1, inputs.shape[1]), len(given) - 1
            inputs[row, :length] = tokens[:length]
            labels[row, first:length] = tokens[first + 1 : length + 1]
            truncated[row] = length < len(tokens) - 1
        return Rows(inputs, labels, truncated)


def words_in(record: Record) -> list[str]:
    return _WORD.findall((record if isinstance(record, str) else "\n".join(record)).lower())


def commonest_words(public: Sequence[Record]) -> Tokenizer:
    """A vocabulary of lower-case words, without punctuation. Its source must not be private."""
    counts = collections.Counter(word for record in public for word in words_in(record))
    return of_words([*MARKS, *sorted(counts, key=lambda word: (-counts[word], word))[:_MOST_WORDS]])


def of_words(words: list[str]) -> Tokenizer:
    numbers = {word: number for number, word in enumerate(words)}
    return Tokenizer(
        lambda text: [numbers.get(word, 1) for word in _WORD.findall(text.lower())],
        lambda tokens: " ".join(words[token] for token in tokens),
        size=len(words),
        start=0,
        end=0,
    )


def _decode_bytes(tokens: Sequence[int]) -> str:
    return bytes(token for token in tokens if token < 256).decode(errors="replace")


BYTES = Tokenizer(lambda text: list(text.encode()), _decode_bytes, size=257, start=256, end=256)
