"""A tiny chat model, with templates of the kinds that published models have."""

import json

import tokenizers

from tests.models.checkpoints import write_checkpoint

CHAT = [
    {"role": "system", "content": "Be terse."},
    {"role": "user", "content": "2+2?"},
    {"role": "assistant", "content": "Four"},
    {"role": "user", "content": "Four?"},
    {"role": "assistant", "content": "Yes é"},
]
TEMPLATES = {
    "headed": (
        "{% for m in messages %}<go>{{ m.role }}\n{{ m.content | trim }}<stop>\n{% endfor %}"
        "{% if add_generation_prompt %}<go>assistant\n{% endif %}"
    ),
    # It moves the system's message into the last of the user's turns.
    "bracketed": (
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}["
        "{% if loop.revindex <= 2 %}{{ messages[0].content }} {% endif %}{{ m.content }} ]"
        "{% elif m.role == 'assistant' %}{{ '> ' + m.content }}<stop>{% endif %}{% endfor %}"
    ),
    "plain": (
        "{% for m in messages %}{{ m.role }}: {% generation %}{{ m.content }}{% endgeneration %};"
        "{% endfor %}{% if add_generation_prompt %}assistant: {% endif %}"
    ),
}


def write_chat_model(folder, template="headed"):
    write_checkpoint(folder, "llama")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<go>", "<stop>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 512}
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<end>"}))
    (folder / "chat_template.jinja").write_text(TEMPLATES.get(template, template))
    return folder
