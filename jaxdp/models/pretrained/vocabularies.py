"""Reads a pretrained model's tokenizer."""

import functools
from pathlib import Path
from typing import Any

import tokenizers

from jaxdp.errors import InputError
from jaxdp.models.pretrained import files
from jaxdp.models.pretrained.chat import ChatTemplate, encode_with_ends, template_in
from jaxdp.models.tokenizer import Tokenizer


def open_tokenizer(folder: Path) -> tokenizers.Tokenizer:
    with files.reading(folder / "tokenizer.json") as path:
        found = tokenizers.Tokenizer.from_file(str(path))
    found.no_truncation()
    found.no_padding()
    found.encode_special_tokens = True  # a record that spells out a control token stays text
    return found


def read_tokenizer(folder: Path) -> Tokenizer:
    """For a language model."""
    config, found = files.read_config(folder), open_tokenizer(folder)
    found.post_processor = tokenizers.processors.Sequence([])  # it would trim the offsets
    end, *other_ends = _listed(config.get("eos_token_id")) or [None]
    other_ends += _listed(files.read_if_there(folder, "generation_config.json").get("eos_token_id"))
    start = end if config.get("bos_token_id") is None else config["bos_token_id"]
    size, added = found.get_vocab_size(), found.get_added_tokens_decoder()
    # Gemma 3 has a control token for images, which its models of text lack.
    while size > config.get("vocab_size", size) and size - 1 in added and added[size - 1].special:
        size -= 1
    if not all(isinstance(token, int) and 0 <= token < size for token in (start, end)):
        raise InputError(
            f"{folder / 'config.json'} names no end token in the vocabulary. Set its eos_token_id."
        )
    return Tokenizer(
        lambda text: found.encode(text, add_special_tokens=False).ids,
        found.decode,
        size,
        start,
        end,
        functools.partial(encode_with_ends, found),
        _read_template(folder, found),
        tuple(token for token in other_ends if isinstance(token, int)),
    )


def token_names(folder: Path) -> dict[str, str]:
    """The spelling of each control token that has a role, such as eos_token."""
    config = files.read_if_there(folder, "special_tokens_map.json")
    config |= files.read_if_there(folder, "tokenizer_config.json")
    spellings = {
        name: value.get("content") if isinstance(value, dict) else value
        for name, value in config.items()
        if name.endswith("_token")
    }
    return {name: value for name, value in spellings.items() if isinstance(value, str)}


def _read_template(folder: Path, tokenizer: tokenizers.Tokenizer) -> Any:
    """It is built on first use, since that copies the tokenizer."""
    if (folder / "chat_template.jinja").exists():
        with files.reading(folder / "chat_template.jinja") as path:
            template: str | None = path.read_text(encoding="utf-8")
    else:
        template = template_in(files.read_if_there(folder, "tokenizer_config.json"))
    if not template:
        return None
    return functools.cache(lambda: ChatTemplate(template, tokenizer, token_names(folder)))


def _listed(tokens: Any) -> list[Any]:
    return [] if tokens is None else list(tokens) if isinstance(tokens, list) else [tokens]
