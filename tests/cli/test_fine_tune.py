import csv
import json
from pathlib import Path

import numpy as np
import pytest
from scipy import special

import jaxdp
from jaxdp.cli.main import main
from tests.cli.calls import error_of, result_of
from tests.models.checkpoints import reference_logits, write_checkpoint

FLAGS = "--model=hf:base", "--data=a.jsonl", "--max_length=16", "--seed=0", "--out=run"
ODD = "<b>Zq#7</b>"


@pytest.fixture(autouse=True)
def files(in_a_scratch_folder):
    write_checkpoint(Path("base"), "gpt2")
    records = [{"prompt": f"{i % 7}", "response": "ab" * (2 + i % 3)} for i in range(398)]
    records += [
        {"prompt": "1", "response": ODD},
        {"prompt": "a prompt that is too long", "response": "ab"},
    ]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    Path("b.jsonl").write_text(json.dumps(records[0]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "--epsilon=8 --microbatch_size=32 --noprivate_evaluation",
        "--mechanism=none --lora_rank=4 --dtype=bfloat16",
    ],
)
def test_fine_tuning_lowers_perplexity_and_exports_that_model(capsys, flags):
    assert (
        main(
            [
                "train",
                *FLAGS,
                "--test_data=b.jsonl",
                "--learning_rate=0.03",
                "--epochs=4",
                *flags.split(),
            ]
        )
        == 0
    )
    assert "1 of 400 training records are truncated" in capsys.readouterr().err
    result = json.loads(Path("run/result.json").read_text())
    assert result["test_perplexity"] < result["initial_test_perplexity"] / 3
    assert "truncated" not in str(result)
    assert (result["settings"]["max_length"], result["settings"]["test_data"]) == (16, "b.jsonl")
    assert (
        json.loads(Path("run/private/training.json").read_text())["records_cut_to_their_prompt"]
        == 1
    )
    (inputs,), (labels,), _ = jaxdp.load_language_model("run/model").tokenizer.rows(
        [("0", "abab")], 16
    )
    losses = -special.log_softmax(reference_logits(Path("run/model"), inputs), axis=-1)[
        np.arange(16), labels
    ]
    assert np.exp(losses[labels >= 0].mean()) == pytest.approx(
        result["test_perplexity"], rel=0.03 if "16" in flags else 1e-4
    )


def test_blogs_claims_and_guarantees_nothing(capsys):
    result = result_of(capsys, "train", "--mechanism=blogs", "--epsilon=2", "--epochs=2")
    sizes, run = (
        {"Dense_0": {"bias": 10, "kernel": 640}},
        {"max_norm": 0.1, "steps": 24, "delta": 1e-5},
    )
    assert result["privacy"] is None
    assert "not differentially private" in result["why_no_privacy"]
    assert (
        1.5
        < result["claimed_epsilon"]
        == jaxdp.blogs_claimed_epsilon(sizes, result["block_sizes"], **run)
        <= 2
    )


@pytest.mark.slow
def test_a_shuffle_after_the_noise_keeps_dpsgds_guarantee(capsys):
    flags = "train", "--noise_multiplier=2", "--epochs=10", "--seed=0"
    plain, whole, shuffled = (
        result_of(
            capsys,
            *flags,
            f"--out=run{size}",
            *([f"--block_size={size}", "--mechanism=blogs_gaussian"] * bool(size)),
        )
        for size in (0, 640, 7)
    )
    assert plain["privacy"] == whole["privacy"] == shuffled["privacy"]
    assert plain["test_accuracy"] == whole["test_accuracy"] > shuffled["test_accuracy"] + 0.3
    assert "claimed_epsilon" not in shuffled


def test_score_ranks_text_records(capsys):
    result = result_of(
        capsys, "score", *FLAGS, "--test_data=b.jsonl", "--lora_rank=2", "--batch_size=50"
    )
    with Path("run/scores.csv").open() as file:
        assert [row["index"] for row in csv.DictReader(file) if row["rank"] == "1"] == ["398"]
    assert "1\n&lt;b&gt;Zq#7&lt;/b&gt;" in Path("run/report.html").read_text()
    assert "Loss against the untuned model" in [attack["attack"] for attack in result["attacks"]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--model=hf:base", "needs text"),
        ("--model=hf:base --data=a.jsonl", "Use --max_length=48"),
        ("--data=a.jsonl --max_length=2", "leave no response"),
        ("--data=a.jsonl --lora_rank=4", "needs a pretrained model"),
        ("--data=a.jsonl --model=hf:./no/such/folder", "is not a folder"),
        ("--data=a.jsonl --records=paragraphs", "no effect on a .jsonl"),
        ("--data=a.jsonl --test_data=a.jsonl", "holds the training records"),
        ("--max_length=8", "is for text"),
        ("--block_size=8", "no effect with --mechanism=dpsgd"),
        ("--mechanism=blogs --max_norm=1 --epsilon=8", "Use --max_norm="),
        ("--mechanism=blogs --block_size=4 --epsilon=8", "each fix the other"),
    ],
)
def test_bad_input_gets_one_line(capsys, arguments, message):
    assert message in error_of(capsys, "train", *arguments.split())
