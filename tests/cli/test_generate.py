"""From chats and instructions to `jaxdp generate`."""

import json
from pathlib import Path

import pandas as pd
import pytest

import jaxdp
from jaxdp.data import DataOptions, read_records
from tests.cli.calls import error_of, result_of
from tests.models.chats import write_chat_model

QUICK = "--mechanism=none", "--learning_rate=0.02", "--epochs=6", "--seed=0", "--out=run"
PAIRS = [(f"{n}{'ab'[n % 2]}", ["yes", "no"][n % 2]) for n in range(200)]


def write_lines(name, objects):
    Path(name).write_text("\n".join(map(json.dumps, objects)))
    return Path(name)


def chat(*contents):
    return [
        {"role": r, "content": c} for r, c in zip(["user", "assistant"], contents, strict=False)
    ]


def test_a_chat_model_learns_to_reply(capsys):
    write_chat_model(Path("base"))
    write_lines("a.jsonl", [{"messages": chat(*pair)} for pair in PAIRS])
    result_of(capsys, "train", "--model=hf:base", "--data=a.jsonl", "--max_length=32", *QUICK)
    for how in [], ["--beams=2"], ["--temperature=0.5", "--top_p=0.5"]:
        found = result_of(capsys, "generate", "--run=run", "--prompt=12a", "--prompt=13b", *how)
        assert found["text"] == ["yes", "no"]
    assert jaxdp.load_run("run").predict(chat("13b")).tolist() == ["no"]
    listed = result_of(capsys, "predict", "--run=run", "--data=a.jsonl")
    assert listed["prediction"][-2:] == ["yes", "no"]
    for flags, message in [
        ("", "Give --prompt"),
        ("--prompt=a --top_p=0.5", "Give --temperature"),
        ("--prompt=a --top_p=2 --temperature=1", "out of range"),
        ("--prompt=a --beams=2 --temperature=1", "Give one"),
        ("--prompt=a --num_tokens=999", "limit of 512"),
    ]:
        assert message in error_of(capsys, "generate", "--run=run", *flags.split())


@pytest.mark.slow
def test_a_small_model_learns_a_tables_prompts_and_responses(capsys):
    pd.DataFrame(PAIRS, columns=["Ask", "Say"]).to_csv("a.csv", sep=";", index=False)
    fields = "--prompt_field=ask", "--response_field=say", "--max_length=12", "--batch_size=8"
    result_of(capsys, "train", "--data=a.csv", *fields, *QUICK, "--learning_rate=0.003")
    assert jaxdp.load_run("run").generate(["12a", "13b"], 8) == ["yes", "no"]
    assert result_of(capsys, "predict", "--run=run", "--data=a.csv")["prediction"][-1] == "no"
    sampled = [jaxdp.load_run("run").generate("a", 8, temperature=9, seed=n) for n in (0, 0, 1)]
    assert sampled[0] == sampled[1] != sampled[2]
    assert "no messages" in error_of(capsys, "generate", "--run=run", "--prompt=a", "--system=b")


def test_an_instructions_input_is_in_its_prompt():
    objects = [
        {"instruction": "Add.", "input": "", "output": "What?"},
        {"Instruction": "Add.", "Input": "1, 2", "Output": "3"},
    ]
    Path("a.json").write_text(json.dumps(objects))
    named = DataOptions(prompt_field="instruction", response_field="output")
    for path in Path("a.json"), write_lines("a.jsonl", objects):
        for options in DataOptions(), named:
            assert read_records(path, options) == [("Add.", "What?"), ("Add.\n\n1, 2", "3")]


def test_a_whole_text_beside_an_instruction_is_the_record():
    path = write_lines("a.jsonl", [{"instruction": "a", "output": "b", "text": "a: b"}])
    assert read_records(path, DataOptions()) == ["a: b"]


def test_sharegpts_turns_are_messages():
    turns = [{"from": "human", "value": "a"}, {"from": "GPT", "value": "b"}]
    assert read_records(write_lines("a.jsonl", [{"conversations": turns}]), DataOptions()) == [
        chat("a", "b")
    ]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        (chat("a"), "line 2, has no assistant's turn"),
        ([*chat("a", "b"), {"role": "tool", "content": "c"}], "the role 'tool'"),
        (chat("a", None), "field 'content' that holds text"),
        ("a", "list of messages"),
    ],
)
def test_a_bad_conversation_is_named(second, message):
    path = write_lines("a.jsonl", [{"messages": chat("a", "b")}, {"messages": second}])
    with pytest.raises(jaxdp.InputError, match=message):
        read_records(path, DataOptions())
