import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp.data.dataset import Dataset, Split
from jaxdp.models import catalog
from jaxdp.training.evaluation import evaluate
from jaxdp.training.job import prepare
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import fit
from tests.brute_force import assert_close, flat
from tests.data.files import IMAGES, LABELS

STRIPES = Dataset.checked(
    "stripes", Split(IMAGES[:48], LABELS[:48]), Split(IMAGES[48:], LABELS[48:])
)


def test_the_step_and_loop_are_gradient_descent_with_constants_left_alone():
    def loss(params, x, target):
        return jnp.square(params["w"] * x - target) / 2

    optimizer, seen = optax.chain(jaxdp.mean_over_examples(), optax.sgd(0.1)), []
    params = {"w": jnp.float32(0), "version": jnp.int32(7)}
    batches = [(np.array([1.0, 2.0, 9.0]), np.array([True, True, False]), 3.0)] * 2
    callbacks = [
        lambda done, state, info: seen.append((done, float(state[0]["w"]), int(info.examples)))
    ]
    params, _ = jaxdp.fit(
        jaxdp.make_step(loss, optimizer), (params, optimizer.init(params)), batches, callbacks
    )
    assert seen == [(1, pytest.approx(0.45), 2), (2, pytest.approx(0.7875), 2)]
    assert params["version"] == 7


def test_evaluation_matches_numpy_across_uneven_batches():
    random = np.random.default_rng(0)
    inputs, labels, kernel = (
        random.normal(size=(300, 4)),
        random.integers(3, size=300),
        random.normal(size=(4, 3)),
    )
    params, logits = {"Dense_0": {"kernel": kernel, "bias": np.zeros(3)}}, inputs @ kernel
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(300), labels])
    found = evaluate(catalog.build("linear", (4,), 3), params, Split(inputs, labels), 3)
    assert found == pytest.approx((np.mean(logits.argmax(1) == labels), loss), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mlp", "cnn", "resnet"])
def test_each_kind_of_model_learns(model):
    settings = Settings(
        model=model,
        noise_multiplier=0.05,
        sampling="shuffle",
        epochs=15,
        optimizer="adam",
        learning_rate=0.01,
    )
    assert fit(prepare(settings, STRIPES, seed=0)).curve[-1].accuracy > 0.9


def test_a_seed_repeats_a_run_whatever_the_microbatch_size():
    whole, microbatches = (
        fit(prepare(Settings(epochs=1, microbatch_size=size), STRIPES, seed=4))
        for size in (None, 5)
    )
    assert_close(flat(microbatches.params), flat(whole.params))
    assert microbatches.private["batch_sizes"] == whole.private["batch_sizes"]
    assert microbatches.guarantee == whole.guarantee


def test_progress_never_shows_less_than_the_epsilon_spent():
    run, reports = prepare(Settings(epochs=6, noise_multiplier=2, sampling="shuffle"), STRIPES), []
    outcome = fit(run, reports.append)
    assert [report.step for report in reports] == list(range(1, 25))
    assert all(report.guarantee.steps >= report.step for report in reports)
    assert reports[0].guarantee.epsilon < reports[-1].guarantee.epsilon == outcome.guarantee.epsilon


def test_nonfinite_gradients_are_counted_and_do_not_reach_the_weights():
    inputs = STRIPES.train.inputs / np.float32(255)
    inputs[0] = 3e38
    dataset = Dataset(
        Split(inputs, STRIPES.train.labels), Split(inputs[1:], STRIPES.train.labels[1:]), 3
    )
    outcome = fit(prepare(Settings(epochs=3, sampling="shuffle"), dataset, seed=0))
    assert outcome.private["nonfinite_gradients"] == 3
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(outcome.params))


@pytest.mark.parametrize(("epochs", "rate"), [(10, 1e-2), (20, 1e-2), (320, 2.5e-3)])
def test_private_adams_default_rate_falls_as_the_root_of_a_long_run(epochs, rate):
    rows = Split(np.zeros((4096, 8, 8)), np.zeros(4096, int))
    config = Settings(model="deep_cnn", epochs=epochs).resolve(Dataset(rows, rows, 2))
    assert config.optimizer.learning_rate == pytest.approx(rate)
