import pytest

from tests.cli.calls import error_of, result_of


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (
            "--clip_rule=adaptive,per_layer --clip_quantile=0.7 --max_norm=1 --microbatch_size=400",
            {"method": "DP-SGD"},
        ),
        (
            "--clip_rule=automatic --noise_schedule=1,2",
            {"phases": [[10, 359 / 1437, 2], [10, 359 / 1437, 4]]},
        ),
        (
            "--mechanism=dpftrl --buffers=2",
            {"method": "DP-FTRL (2 buffers)", "sampling": "repeated_order"},
        ),
    ],
)
def test_train_learns_under_each_mechanism(capsys, flags, expected):
    result = result_of(
        capsys, "train", "--noise_multiplier=2", "--epochs=5", "--seed=0", *flags.split()
    )
    assert result["test_accuracy"] > 0.7
    assert result["privacy"] | expected == result["privacy"]


def test_a_stalled_run_trades_steps_for_less_noise(capsys):
    result = result_of(
        capsys,
        "train",
        "--noise_decay=0.7",
        "--validation_size=100",
        "--learning_rate=200",
        "--seed=0",
    )
    (_, _, first), *_, (_, _, last) = result["privacy"]["phases"]
    assert (last <= 0.7 * first, result["privacy"]["epsilon"]) == (True, 3)
    assert result["curve"][-1]["step"] == result["privacy"]["steps"] < 160


def test_the_audit_takes_correlated_noise(capsys):
    result = result_of(
        capsys,
        "audit",
        "--mechanism=dpftrl",
        "--steps=3",
        "--trials=500",
        "--tensor_size=4",
        "--seed=0",
    )
    assert (result["refuted"], result["privacy"]["method"]) == (False, "DP-FTRL (4 buffers)")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --bands=2", "no effect with --mechanism=dpsgd"),
        ("train --mechanism=none --clip_rule=automatic", "no effect with --mechanism=none"),
        ("train --clip_quantile=0.9", "needs --clip_rule=adaptive"),
        ("train --noise_schedule=1;2", "commas between them"),
        ("train --noise_decay=0.8", "validation_size"),
        ("train --noise_decay=0.8 --sampling=fixed", "cannot take --sampling=fixed"),
        ("train --mechanism=dpftrl --noise_multiplier=1", "Give --buffers=4"),
        (
            "audit --canaries=gradient --num_canaries=200 --test=fdp --batch_schedule=0.1",
            "only full batches",
        ),
    ],
)
def test_settings_that_do_not_fit_are_refused(capsys, arguments, message):
    assert message in error_of(capsys, *arguments.split())
