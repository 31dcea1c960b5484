"""On the user's own data, a federated run publishes only what was declared or charged."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize, stats

from jaxdp.cli.main import main
from tests.cli.calls import error_of, result_of

ROWS, USERS = 6000, 1500
RUN = (
    "federate",
    "--data=a.csv",
    "--label=label",
    "--rounds=2",
    "--batch_size=4",
    "--seed=0",
    "--out=run",
)
pytestmark = pytest.mark.usefixtures("in_a_scratch_folder")


def write_table(users=None, rows=ROWS, more=""):
    x = np.random.default_rng(0).normal(size=rows)
    lines = [
        f"{f'u{n % users},' if users else ''}{x[n]:.3f},{'yes' if x[n] > 0 else 'no'}\n"
        for n in range(rows)
    ]
    Path("a.csv").write_text("user," * bool(users) + "x,label\n" + "".join(lines) + more)


def read(name):
    return json.loads(Path("run", name).read_text())


def public_text():
    return "".join(path.read_text("latin-1") for path in Path("run").iterdir() if path.is_file())


def gaussian_epsilon(mu, delta):
    def excess(epsilon):
        upper, lower = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
        return upper - math.exp(epsilon) * lower - delta

    return optimize.brentq(excess, 0, 100)


@pytest.mark.parametrize(
    ("flags", "unit", "neighbouring", "is_count_noisy"),
    [
        ("--users=user", "user", "add_or_remove", True),
        ("--protection=local_user --num_clients=3000", "example", "add_or_remove", True),
        ("--asynchronous --num_clients=2", "example", "replace_one", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("", "example", "add_or_remove", True),
                ("--sampling=shuffle --dirichlet=0.1", "example", "add_or_remove", True),
                ("--protection=distributed --num_clients=40", "example", "add_or_remove", True),
                ("--protection=local_example", "example", "replace_one", False),
                ("--users=user --sampling=shuffle", "user", "zero_out", False),
                (
                    "--users=user --protection=distributed --cohort_size=20",
                    "user",
                    "zero_out",
                    False,
                ),
                ("--users=user --protection=local_user", "user", "replace_one", False),
                ("--users=user --protection=local_example", "example", "replace_one", False),
                ("--users=user --asynchronous", "example", "replace_one", False),
            ]
        ),
    ],
)
def test_one_ledger_covers_the_facts_the_training_and_the_metrics(
    capsys, flags, unit, neighbouring, is_count_noisy
):
    has_users = "--users" in flags
    write_table(USERS * has_users, more="u1," * has_users + "1e30,SECRET\n")
    result = result_of(capsys, *RUN, *flags.split())
    privacy, exact = result["privacy"], read("private/training.json")
    assert (privacy["unit"], privacy["neighbouring"], privacy["epsilon"]) == (unit, neighbouring, 3)
    assert (privacy["delta"], result["settings"]["epsilon"], result["data"]["classes"]) == (
        1e-5,
        3,
        ["no", "yes"],
    )
    assert "secret" not in public_text().lower().replace("as secret", "")
    assert "sent_by_client" not in public_text()

    # Only the true count is called public, and then the census allows for a replaced unit.
    assert (result["data"]["is_count_noisy"], read("ledger.json")["facts"]["replaces"]) == (
        is_count_noisy,
        not is_count_noisy,
    )
    assert (
        any(item.startswith("the number of") for item in privacy["not_covered"]) != is_count_noisy
    )
    assert ("which is done in one place" in public_text()) == (
        result["settings"]["protection"] != "central"
    )

    assert "evaluation data" not in privacy["not_covered"]
    assert abs(result["test_accuracy"] - exact["test_accuracy"]) < 6 * result["metric_noise"]
    # A noisy share is cut off at 1.
    assert result["test_accuracy"] != exact["test_accuracy"] or result["test_accuracy"] == 1
    assert not {point["loss"] for point in result["curve"]} & {
        point["loss"] for point in exact["curve"]
    }
    again = result_of(capsys, "epsilon", "--verify=run")
    assert again["verification"]["agrees"]
    assert {name: again[name] for name in privacy} == privacy


def test_a_poisson_cohort_follows_the_noisy_count(capsys):
    x = np.random.default_rng(0).normal(size=(400, 2))
    np.savez(
        "a.npz", x_train=x, y_train=x[:, 0] > 0, x_test=-x, y_test=x[:, 0] < 0, owner=np.arange(400)
    )
    flags = "--data=a.npz", "--users=owner", "--num_classes=2", "--rounds=1", "--noise_multiplier=2"
    result = result_of(capsys, "federate", *flags, "--seed=0", "--out=run")
    count, cohort = result["data"]["num_users"], result["settings"]["cohort_size"]
    assert 400 != count == result["settings"]["num_clients"]
    assert (cohort, result["privacy"]["sampling_rate"]) == (math.ceil(count / 4), cohort / count)
    assert f"About {count} simulated clients" in public_text()


def test_a_row_of_a_made_up_client_is_charged_twice_the_clip_norm(capsys):
    write_table()
    flags = "--sampling=shuffle", "--noise_multiplier=4", "--num_clients=10", "--cohort_size=10"
    privacy = result_of(capsys, *RUN, *flags, "--noprivate_evaluation")["privacy"]
    spent, delta = privacy["facts"]
    assert privacy["epsilon"] - spent == pytest.approx(
        gaussian_epsilon(2 * 2**0.5 / 4, 1e-5 - delta), rel=1e-3
    )
    assert "evaluation data" in privacy["not_covered"]
    assert read("result.json")["curve"] == read("private/training.json")["curve"]


def test_public_data_gives_a_made_up_users_epsilon_and_says_so(capsys):
    assert main(["federate", "--rounds=1", "--sampling=shuffle", "--out=run"]) == 0
    assert "replacing one made-up user by a blank" in capsys.readouterr().out
    assert "- Any real person or row, since the users are made up." in Path(
        "run/privacy.md"
    ).read_text("utf-8")


def test_a_comparison_says_that_its_hold_out_is_not_covered(capsys):
    write_table(users=20, rows=100)
    flags = "--users=user", "--protection=none,local_user", "--noise_multiplier=2"
    _, private = result_of(capsys, *RUN, *flags)["runs"]
    assert {"which rows are held out", "the set of labels", "evaluation data"} < set(
        private["privacy"]["not_covered"]
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--noise_multiplier=0.02 --sampling=shuffle", "--noise_multiplier=0.02 gives no finite ε"),
        ("--noise_multiplier=0.02 --sampling=shuffle --noprivate_evaluation", "gives no finite ε"),
        ("--noise_multiplier=0.02 --protection=distributed", "gives no finite ε"),
        ("--noise_multiplier=1e9 --sampling=shuffle", "leaves nothing for the metrics"),
        ("--noise_multiplier=1e9 --asynchronous", "leaves nothing for the metrics"),
    ],
)
def test_noise_with_no_usable_epsilon_is_refused_before_training(capsys, flags, message):
    x = np.random.default_rng(0).normal(size=(400, 2))
    np.savez("a.npz", x_train=x, y_train=x[:, 0] > 0, x_test=-x, y_test=x[:, 0] < 0)
    assert message in error_of(
        capsys, "federate", "--data=a.npz", "--num_classes=2", "--rounds=2", *flags.split()
    )


def test_a_held_out_row_cannot_stop_a_run(capsys):
    x, hostile = np.random.default_rng(0).normal(size=(400, 50)), np.full((1, 50), 3e38)
    np.savez(
        "a.npz",
        x_train=x,
        y_train=x[:, 0] > 0,
        x_test=np.r_[-x, hostile, -hostile],
        y_test=np.arange(402) // 201,
    )
    flags = (
        "federate",
        "--data=a.npz",
        "--num_classes=2",
        "--rounds=1",
        "--sampling=shuffle",
        "--learning_rate=100",
    )
    result = result_of(capsys, *flags, "--seed=0", "--out=run")
    assert math.isfinite(result["curve"][-1]["loss"])
    assert not math.isfinite(read("private/training.json")["curve"][-1]["loss"])
    assert main([*flags, "--seed=0", "--noprivate_evaluation", "--out=public"]) == 2
    assert "diverged" in capsys.readouterr().err


@pytest.mark.slow
def test_an_examples_delta_follows_the_examples_and_not_their_users(capsys):
    x, owners = np.zeros((200_000, 1)), np.arange(200_000) % 4
    np.savez(
        "a.npz",
        x_train=x,
        y_train=owners % 2,
        x_test=x[:9] + 1,
        y_test=owners[:9] % 2,
        owner=owners,
    )
    flags = (
        "--data=a.npz",
        "--users=owner",
        "--num_classes=2",
        "--rounds=1",
        "--protection=local_example",
    )
    assert result_of(capsys, "federate", *flags, "--noise_multiplier=4")["privacy"][
        "delta"
    ] == pytest.approx(5e-7)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--protection=all --private_evaluation", "is for one protection"),
        ("--protection=none --private_evaluation", "is for one protection"),
        ("--num_clients=20000", "exceeds the rows, about"),
        ("--num_clients=0", "1 or more"),
        ("--dirichlet=0", "dirichlet=0"),
        ("--dirichlet=0.1 --asynchronous", "deals rows by their labels"),
    ],
)
def test_bad_input_gets_one_line(capsys, flags, message):
    write_table()
    assert message in error_of(capsys, *RUN, *flags.split())
