"""Continues a prompt with a tuned language model, or gives its reply."""

import json
import secrets

from absl import flags

from jaxdp.cli.definer import Definer
from jaxdp.cli.predict import define_run_flags, newest_run
from jaxdp.errors import InputError


def define_flags(define: Definer) -> None:
    define_run_flags(define)
    define.texts("prompt", None, "The text to continue, or to reply to. It may be given again.")
    define.text("system", None, "For a run that learnt from messages, a system message.")
    define.count("num_tokens", 128, "The most tokens to add to each prompt.")
    define.number("temperature", 0, "Above 0, sample. At 1, a token comes as often as is likely.")
    define.number("top_p", 1, "Sample only from the fewest tokens whose chances add up to this.")
    define.count("beams", 1, "For hf:NAME, search this many texts at once for the likeliest.")
    define.count("seed", None, "Makes the samples repeatable. Default: a new one.")
    define.switch("json", False, "Print the prompts and their texts as JSON.")


def run(values: flags.FlagValues) -> None:
    if not values.prompt:
        raise InputError("There is nothing to continue. Give --prompt=TEXT.")
    source = newest_run() if values.run is None else values.run

    from jaxdp.serving.finished import load_run

    texts = load_run(source, values.model).generate(
        values.prompt,
        values.num_tokens,
        system=values.system,
        temperature=values.temperature,
        top_p=values.top_p,
        beams=values.beams,
        seed=secrets.randbits(31) if values.seed is None else values.seed,
    )
    if values.json:
        print(json.dumps({"format_version": 1, "prompt": values.prompt, "text": texts}))
    else:
        print(*map(_printable, texts), sep="\n\n")


def _printable(text: str) -> str:
    """So that a terminal takes none of it for a command."""
    return "".join("\ufffd" if _is_control(letter) else letter for letter in text)


def _is_control(letter: str) -> bool:
    return letter not in "\n\t" and (letter < " " or "\x7f" <= letter <= "\x9f")
