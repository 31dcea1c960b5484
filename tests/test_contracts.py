"""What every task, mechanism, protection and model in the registries must do."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp.data.dataset import Dataset, Split
from jaxdp.errors import InputError
from jaxdp.federated import Clients, Federation, Simulation
from jaxdp.federated.protections.registry import PROTECTIONS
from jaxdp.federated.settings import OF_PROTECTIONS
from jaxdp.mechanisms.flags import MechanismFlags
from jaxdp.mechanisms.registry import MECHANISMS
from jaxdp.models import catalog
from jaxdp.models.registry import MODELS
from jaxdp.options import fields_by_flag, type_of
from jaxdp.tasks.registry import TASKS
from jaxdp.training.evaluation import NoisyEvaluation
from jaxdp.training.job import prepare
from jaxdp.training.settings import Settings
from jaxdp.training.trainer import fit
from tests.brute_force import flat

ROWS, CLASSES = 40, 3


def labelled(task):
    """Labels, outputs that are sure of them, and outputs at random."""
    random = np.random.default_rng(0)
    if task.label_kind == "number":
        labels = random.normal(size=ROWS).astype(np.float32)
        return labels, labels[:, None], random.normal(size=(ROWS, 1))
    labels = random.integers(CLASSES, size=(ROWS, 5) if task.label_kind == "tokens" else ROWS)
    return labels, 20 * np.eye(CLASSES)[labels], random.normal(size=(*labels.shape, CLASSES))


@pytest.fixture(params=TASKS)
def task(request):
    return TASKS[request.param]()


def test_a_blank_costs_nothing_and_has_no_gradient(task):
    labels, _, outputs = labelled(task)
    loss, gradient = jax.value_and_grad(task.loss)(outputs[0], jnp.full_like(labels[0], task.blank))
    assert loss == 0
    assert not gradient.any()


def test_better_outputs_have_a_lower_loss_a_higher_score_and_more_confidence(task):
    labels, sure, guessed = labelled(task)
    assert jax.vmap(task.loss)(sure, labels).mean() < jax.vmap(task.loss)(guessed, labels).mean()
    good, bad = (
        task.score(np.asarray(task.tally(jnp.asarray(x), labels)), labels) for x in (sure, guessed)
    )
    assert good[0] > bad[0]
    assert good[1] < bad[1]
    assert np.all(
        jax.vmap(task.fit)(sure, labels).log_odds > jax.vmap(task.fit)(guessed, labels).log_odds
    )


def test_the_noisy_score_is_the_exact_one_without_noise_and_reads_no_row_itself(task):
    labels, sure, guessed = labelled(task)
    tally = np.asarray(
        task.tally(
            jnp.asarray(0.02 * sure + guessed / 4 if sure.shape[-1] > 1 else sure / 2), labels
        )
    )
    exact = task.noisy_score(
        tally, labels, CLASSES, lambda *columns: ([x.clip(0, 1).mean() for x in columns], 0.0)
    )
    np.testing.assert_allclose(exact[:2], task.score(tally, labels), rtol=1e-4)

    def constant(*columns):
        return [0.5] * len(columns), 0.1

    other = np.asarray(task.tally(jnp.asarray(guessed[:9]), labels[-9:]))
    assert task.noisy_score(tally, labels, CLASSES, constant) == task.noisy_score(
        other, labels[-9:], CLASSES, constant
    )


def test_a_task_cannot_draw_noisy_means_twice():
    class Greedy(TASKS["classification"]):
        def noisy_score(self, tally, labels, num_classes, means):
            return means(tally[0]), means(tally[1])

    split = Split(np.zeros((4, 1)), np.zeros(4, int))
    with pytest.raises(InputError, match="twice"):
        NoisyEvaluation(1, 1, 0, Dataset(split, split, 2))(np.ones((3, 4)), Greedy(), None)


def test_wrong_labels_and_predictions_have_a_row_for_each_example(task):
    labels, sure, _ = labelled(task)
    wrong = task.wrong_labels(labels, CLASSES, np.random.default_rng(0))
    assert wrong.shape == labels.shape
    assert (wrong != labels).mean() > 0.9
    assert {len(column) for column in task.predictions(sure, None).values()} == {ROWS}


def settings_for(mechanism):
    fields, given = (
        fields_by_flag(MECHANISMS[mechanism]),
        {"noise_multiplier": 1, "block_size": 2, "buffers": 2},
    )
    given = {
        name: value for name, value in (given | {"sampling": "shuffle"}).items() if name in fields
    }
    return Settings(model="linear", mechanism=mechanism, epochs=2, batch_size=20, **given)


@pytest.mark.parametrize("name", MECHANISMS)
def test_a_mechanism_reads_only_flags_and_refuses_the_others(name):
    own, every = (set(fields_by_flag(kind)) for kind in (MECHANISMS[name], MechanismFlags))
    assert own <= every
    values = {int: 2, float: 2, bool: True, tuple: (2,), str: "shuffle"}
    for flag in every - own - {"mechanism"}:
        value = values[type_of(fields_by_flag(MechanismFlags)[flag])]
        with pytest.raises(InputError, match=f"{flag}=.* has no effect"):
            Settings(mechanism=name, **{flag: value})


@pytest.mark.slow
@pytest.mark.parametrize("name", MECHANISMS)
def test_a_mechanism_repeats_under_a_seed_and_states_an_epsilon_only_with_noise(name):
    split = Split(
        np.random.default_rng(0).normal(size=(ROWS, 4)).astype(np.float32), np.arange(ROWS) % 2
    )
    jobs = [
        prepare(settings_for(name), Dataset(split, split, 2), seed, evaluations=1)
        for seed in (1, 1, 2)
    ]
    first, again, other = map(fit, jobs)
    np.testing.assert_array_equal(flat(first.params), flat(again.params))
    assert not np.array_equal(flat(first.params), flat(other.params))
    assert not np.array_equal(flat(first.params), flat(jobs[0].initial))
    assert (
        (first.guarantee is not None) == (first.ledger is not None) == MECHANISMS[name].adds_noise
    )
    assert not (first.guarantee and first.claim)


@pytest.mark.parametrize("name", [name for name in MECHANISMS if MECHANISMS[name].adds_noise])
def test_one_example_moves_a_noisy_mechanisms_first_update_by_at_most_the_clip_norm(name):
    mechanism = (settings_for(name) | {"delta": 1e-5, "max_norm": 2.0}).mechanism
    aggregate, guarantee = mechanism.audited_aggregate(steps=2, sampling_rate=1, batch_size=1)
    state = aggregate.init(jnp.zeros(3))
    with_it, without = (aggregate.update(jnp.full((1, 3), size), state)[0] for size in (1e6, 0.0))
    # But for the noise's grid.
    assert optax.tree.norm(with_it - without) == pytest.approx(2, rel=0.01)
    assert guarantee.epsilon >= jaxdp.epsilon(
        noise_multiplier=1, sampling_rate=1, steps=1, delta=1e-5
    )


@pytest.mark.parametrize("name", [name for name in MODELS if not MODELS[name].generates])
def test_a_model_takes_what_its_spec_says_and_gives_a_logit_for_each_class(name):
    spec = MODELS[name]
    shape = {"images": (spec.least_side,) * 2, "tokens": (6,)}.get(spec.takes, (7,))
    own, other = (
        TASKS[task]()
        for task in ("next_token", "classification")[:: 1 if spec.takes == "tokens" else -1]
    )
    model, inputs = catalog.build(name, shape, CLASSES, own), np.zeros((2, *shape), np.int32)
    inputs = inputs if spec.takes == "tokens" else inputs.astype(np.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), inputs)
    logits = jax.eval_shape(model.logits, params, inputs, *model.frozen)
    assert logits.shape == ((2, 6, CLASSES) if spec.takes == "tokens" else (2, CLASSES))
    rows = Split(inputs, np.zeros(2, int))
    assert (
        Settings(model=name).resolve(Dataset(rows, rows, CLASSES, task=own)).optimizer.epochs
        == spec.private.epochs
    )
    with pytest.raises(InputError, match="Use --model="):
        catalog.build(name, shape, CLASSES, other)


@pytest.mark.parametrize("name", PROTECTIONS)
def test_a_protection_reads_only_flags_and_refuses_the_others(name):
    own = fields_by_flag(PROTECTIONS[name]).keys() - {"secure"}
    assert own <= set(OF_PROTECTIONS)
    for flag in set(OF_PROTECTIONS) - own:
        with pytest.raises(InputError, match=f"{flag}=.* has no effect"):
            Federation(name, **{flag: 2})


@pytest.mark.parametrize("name", PROTECTIONS)
def test_a_protection_states_an_epsilon_only_with_noise_and_then_bounds_what_one_client_can_do(
    name,
):
    def after_a_round(first_row):
        data = np.array([first_row, *[[0.0, 0.0]] * 7], np.float32)
        settings = Federation(
            name, 1, 8, **({"noise_multiplier": 1, "max_norm": 2} if is_private else {})
        )
        simulation = Simulation(jnp.dot, jnp.zeros(2), Clients(data, np.arange(8)), settings, 0)
        (found,) = simulation.rounds(optax.sgd(8.0))
        return found.params, simulation.plan.guarantee_after(1)

    is_private = PROTECTIONS[name].adds_noise
    (with_it, guarantee), (without, _) = after_a_round([1e3, 0]), after_a_round([0, 0])
    assert (guarantee is not None) == is_private
    assert np.linalg.norm(with_it - without) > 0.09
    if is_private:
        assert np.linalg.norm(with_it - without) == pytest.approx(2, rel=0.02)
        assert np.linalg.norm(without) > 0.1
        assert guarantee.holds_against
        assert guarantee.epsilon >= 0.999 * jaxdp.epsilon(
            noise_multiplier=1, sampling_rate=1, steps=1, delta=1e-5
        )
