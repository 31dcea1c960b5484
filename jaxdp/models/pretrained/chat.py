"""Turns a conversation into tokens, by a model's own chat template."""

import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn

import jinja2
import numpy as np
import tokenizers
from jinja2 import sandbox

from jaxdp.errors import InputError
from jaxdp.models.tokenizer import Chat

# Unicode keeps these for a program's own use. The first two enclose a control token's number. The
# third breaks up a control token that a message spells out, so that it stays text.
_OPEN, _CLOSE, _BREAK = "\ufdd0", "\ufdd1", "\ufdd2"
_MARKED = re.compile(f"{_OPEN}\\d+{_CLOSE}")
_RESERVED = str.maketrans(dict.fromkeys(_OPEN + _CLOSE + _BREAK, "\ufffd"))


class ChatTemplate:
    """Only the template's own text can make a control token.

    The template runs in jinja's sandbox, which reaches no file and no Python code.
    """

    def __init__(
        self, template: str, tokenizer: tokenizers.Tokenizer, names: dict[str, str]
    ) -> None:
        """`names` has the template's variables, such as eos_token."""
        pages = sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        pages.filters["tojson"] = lambda value, **how: json.dumps(value, ensure_ascii=False, **how)
        # transformers' tag for the assistant's part. That part is found here without it.
        self._source = re.sub(r"(\{%-?\s*)(end)?generation(\s*-?%\})", _as_condition, template)
        self._pages, self._names = pages, names | {"raise_exception": _refuse}
        self._template: jinja2.Template | None = None
        added = tokenizer.get_added_tokens_decoder().items()
        controls = {number: token for number, token in added if token.special}
        self._numbers = {token.content: number for number, token in controls.items()}
        spellings = sorted(self._numbers, key=len, reverse=True)
        self._controls = re.compile("|".join(map(re.escape, spellings)) or "(?!)")
        self._tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())
        self._tokenizer.encode_special_tokens = True
        self._tokenizer.add_tokens(
            [
                tokenizers.AddedToken(
                    _mark(number), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False
                )
                for number, token in controls.items()
            ]
        )
        self._unmarked = {self._tokenizer.token_to_id(_mark(n)): n for n in controls}

    def prompt(self, messages: Chat) -> list[int]:
        """The tokens that the assistant's next turn follows."""
        return self._encode(self._render(self._broken(messages), is_open=True))[0]

    def record(self, messages: Chat, most: int) -> tuple[list[int], list[bool]]:
        """Up to `most` tokens, and which of them are the assistant's, with those that end turns."""
        messages = self._broken(messages)
        text = self._render(messages, is_open=False)
        tokens, offsets = self._encode(text)
        tokens, ends, end = tokens[:most], np.array(offsets[:most]), 0
        is_learnt = np.zeros(len(tokens), bool)
        for turn, message in enumerate(messages):
            if message["role"] == "assistant" and end < ends.max(initial=0):
                start, end = self._span(text, messages[: turn + 1], end)
                is_learnt |= (start < ends) & (ends <= end)
        return tokens, is_learnt.tolist()

    def end_of_turn(self) -> int | None:
        """The control token that ends the assistant's turn, if the template has one."""
        chat = [{"role": role, "content": "a"} for role in ("user", "assistant")]
        learnt = [token for token, own in zip(*self.record(chat, 2**20), strict=True) if own]
        return learnt[-1] if learnt and learnt[-1] in self._unmarked.values() else None

    def _span(self, text: str, messages: Chat, after: int) -> tuple[int, int]:
        """Where the last of these messages lies in the whole conversation's text."""
        before = self._render(messages[:-1], is_open=True) if messages[:-1] else None
        content = messages[-1]["content"].replace(_BREAK, "").strip()
        if before is not None and text.startswith(before):
            start, end = len(before), len(self._render(messages, is_open=False))
        else:  # the template writes an earlier turn otherwise than a last one
            start, end = text.find(content, after), len(text)
            if start < 0:
                raise InputError(
                    "The model's chat template hides an assistant's turn. Start each conversation "
                    "with the user's turn, or give prompts and responses."
                )
        # A control token may also open the reply.
        closing = _MARKED.search(text, max(start, text.find(content, start, end)), end)
        return start, closing.end() if closing else end

    def _broken(self, messages: Chat) -> Chat:
        def broken(text: str) -> str:
            return self._controls.sub(
                lambda found: _BREAK.join(found[0]), text.translate(_RESERVED)
            )

        return [{key: broken(one[key]) for key in ("role", "content")} for one in messages]

    def _render(self, messages: Chat, is_open: bool) -> str:
        try:
            self._template = self._template or self._pages.from_string(self._source, self._names)
            text = self._template.render(messages=messages, add_generation_prompt=is_open)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            roles = ", ".join(message["role"] for message in messages[:6])[:200]
            raise InputError(
                f"The model's chat template fails on turns by {roles}: {str(error)[:200]}. "
                "Correct that conversation, or give prompts and responses."
            ) from error
        marked = self._controls.sub(lambda found: _mark(self._numbers[found[0]]), text)
        return marked.replace(_BREAK, "")

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        tokens, ends = encode_with_ends(self._tokenizer, text)
        return [self._unmarked.get(token, token) for token in tokens], ends


def encode_with_ends(tokenizer: tokenizers.Tokenizer, text: str) -> tuple[list[int], list[int]]:
    """The tokens, and where each ends in the text."""
    found = tokenizer.encode(text, add_special_tokens=False)
    return found.ids, [end for _, end in found.offsets]


def template_in(config: Mapping[str, Any]) -> str | None:
    """Of tokenizer_config.json, which may list several by name."""
    found = config.get("chat_template")
    if isinstance(found, list):
        return next((one["template"] for one in found if one["name"] == "default"), None)
    return found


def _mark(number: int) -> str:
    return f"{_OPEN}{number}{_CLOSE}"


def _as_condition(tag: re.Match[str]) -> str:
    return f"{tag[1]}{'endif' if tag[2] else 'if true'}{tag[3]}"


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
