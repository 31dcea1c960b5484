"""From text records to the rows of tokens that a language model trains on."""

import collections
import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from jaxdp.errors import InputError, require_count

Chat: TypeAlias = Sequence[Mapping[str, str]]  # each message has a role and a content
Record: TypeAlias = str | tuple[str, str] | Chat  # a pair is a prompt and its response

MARKS = ("<end>", "<unknown>")  # the first tokens of a vocabulary of words
_MOST_WORDS = 2000
_MOST_TRAILING = 4  # tokens that a chat template may add after the last turn's end
_WORD = re.compile(r"\w+(?:['’]\w+)*")


class Rows(NamedTuple):
    """One row for each record.

    A label is the next token, or -1 for padding and for a prompt's tokens.
    """

    inputs: np.ndarray
    labels: np.ndarray
    truncated: np.ndarray


class Template(Protocol):
    """See `ChatTemplate`."""

    def prompt(self, messages: Chat) -> list[int]: ...

    def record(self, messages: Chat, most: int) -> tuple[list[int], list[bool]]: ...

    def end_of_turn(self) -> int | None: ...


@dataclasses.dataclass(frozen=True)
class Tokenizer:
    """A vocabulary that does not depend on the training data.

    Attributes:
        encode, decode: from a text to its tokens, and back.
        size: the number of tokens.
        start, end: the tokens that enclose each record.
        encode_with_ends: also gives where each token ends, if tokens can span a line break.
        template: makes its chat template, if it has one.
        other_ends: more tokens that end a reply.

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
    encode_with_ends: Callable[[str], tuple[list[int], list[int]]] | None = None
    template: Callable[[], Template] | None = None
    other_ends: tuple[int, ...] = ()

    def rows(self, records: Sequence[Record], max_length: int = 128) -> Rows:
        """Pads or cuts each record to `max_length` tokens.

        A line break joins a prompt to its response. A list of messages follows the chat template,
        and only the assistant's turns have labels.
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
            tokens, is_learnt = self._tokens(record, inputs.shape[1])
            length = min(len(tokens) - 1, inputs.shape[1])
            inputs[row, :length] = tokens[:length]
            labels[row, :length] = np.where(is_learnt, tokens, -1)[1 : length + 1]
            truncated[row] = any(is_learnt[length + 1 :]) or len(tokens) > length + _MOST_TRAILING
        return Rows(inputs, labels, truncated)

    def prompt(self, prompt: str | Chat) -> list[int]:
        """The tokens that a continuation, or the assistant's reply, follows."""
        if isinstance(prompt, str):
            return [self.start, *self.encode(prompt)]
        return self._chat().prompt(_checked(prompt))

    def stops(self, for_chat: bool = False) -> tuple[int, ...]:
        """The tokens that end a generated text."""
        if not for_chat:
            return (self.end,)
        closing = self._chat().end_of_turn()
        return tuple(sorted({self.end, *self.other_ends, *([] if closing is None else [closing])}))

    def _tokens(self, record: Record, length: int) -> tuple[list[int], list[bool]]:
        """With which of them are learnt."""
        if isinstance(record, str):
            tokens, given = self.encode(record), 0
        elif is_chat(record):
            return self._chat().record(_checked(record), length + _MOST_TRAILING + 1)
        elif self.encode_with_ends:
            prompt = f"{record[0]}\n"
            tokens, ends = self.encode_with_ends(f"{prompt}{record[1]}")
            given = sum(end <= len(prompt) for end in ends)
        else:
            tokens = self.encode(f"{record[0]}\n")
            tokens, given = tokens + self.encode(str(record[1])), len(tokens)
        tokens = [self.start, *tokens, self.end]
        return tokens, [place > given for place in range(len(tokens))]

    def _chat(self) -> Template:
        if self.template is None:
            raise InputError(
                "This model has no chat template, so it takes no messages. "
                "Use one that does, such as HuggingFaceTB/SmolLM2-135M-Instruct, "
                "or give prompts and responses."
            )
        return self.template()


def is_chat(record: Record) -> bool:
    return not isinstance(record, str) and not (len(record) == 2 and isinstance(record[0], str))


def _checked(messages: Any) -> Chat:
    def is_message(one: Any) -> bool:
        keys = "role", "content"
        return isinstance(one, Mapping) and all(isinstance(one.get(key), str) for key in keys)

    if not (isinstance(messages, Sequence) and messages and all(map(is_message, messages))):
        raise InputError(
            'A conversation is a list of messages, such as [{"role": "user", "content": "Hi"}].'
        )
    return messages


def words_in(record: Record) -> list[str]:
    parts = [record] if isinstance(record, str) else record
    texts = (part if isinstance(part, str) else part["content"] for part in parts)
    return _WORD.findall("\n".join(texts).lower())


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
