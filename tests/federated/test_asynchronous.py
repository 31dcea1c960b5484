import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxdp
from jaxdp.federated.asynchronous import AsynchronousSimulation
from jaxdp.federated.ledgers import Ledgers
from jaxdp.federated.settings import Federation, Network
from jaxdp.plan.ledger import recompute
from jaxdp.sampling.clients import Clients
from jaxdp.transforms.keys import Secure, client_keys

X = np.random.default_rng(0).normal(size=(1200, 5)).astype(np.float32)
TRUE = np.arange(5.0) / 4
DATA = X, (X @ TRUE).astype(np.float32)


def loss(params, example):
    return (example[0] @ params - example[1]) ** 2 / 2


def simulate(network, users=None, rate=0.03, **settings):
    clients = Clients(DATA, np.arange(1200) % 6 if users is None else users)
    settings = Federation(**{"protection": "local_example", "rounds": 60} | settings)
    simulation = AsynchronousSimulation(loss, jnp.zeros(5), clients, settings, network, key=0)
    return simulation, list(simulation.moments(rate))


def test_one_client_with_no_delay_is_central_dpsgd():
    run, (key,) = (
        {"batch_size": 32, "noise_multiplier": 1.5, "max_norm": 1.0},
        client_keys(Secure(7), 1),
    )
    found = jaxdp.federate_asynchronously(
        loss, jnp.zeros(5), DATA, np.zeros(1200), 0.1, rounds=25, key=7, **run
    )
    plan = jaxdp.Plan(num_examples=1200, steps=25, sampling="fixed", key=key, **run)
    optimizer, params = (
        optax.chain(jaxdp.dp_aggregate(1.0, 1.5, 32, key), optax.sgd(0.1)),
        jnp.zeros(5),
    )
    params, _ = jaxdp.fit(
        jaxdp.make_step(loss, optimizer), (params, optimizer.init(params)), plan.batches(DATA)
    )
    np.testing.assert_allclose(found.params, params, atol=1e-6)
    assert found.guarantee.epsilon == plan.guarantee_after(25).epsilon


def test_it_converges_on_a_bad_network_and_each_ledger_counts_every_message():
    network = Network(latency=1, message_loss=0.3, duplication=0.2, stragglers=0.34, slowdown=3)
    simulation, moments = simulate(network, noise_multiplier=1, max_norm=1)
    traffic = simulation.traffic
    np.testing.assert_allclose(moments[-1].params, TRUE, atol=0.05)
    assert simulation.ledgers.sent.tolist() == [60] * 6
    assert traffic["applied"] + traffic["lost"] == 360
    assert (traffic["lost"], traffic["duplicate"]) == (
        pytest.approx(108, abs=30),
        pytest.approx(50, abs=20),
    )
    run = {
        "noise_multiplier": 1,
        "sampling_rate": 32 / 200,
        "steps": 60,
        "delta": 1e-5,
        "sampling": "fixed",
    }
    assert simulation.ledgers.guarantee(3).epsilon == jaxdp.epsilon(**run)
    np.testing.assert_array_equal(
        simulate(network, noise_multiplier=1, max_norm=1)[1][-1].params, moments[-1].params
    )


def test_a_stragglers_stale_updates_are_discarded():
    simulation, _ = simulate(
        Network(stragglers=0.17, slowdown=20, max_staleness=2), protection="none"
    )
    assert 2 <= simulation.traffic["stale"] <= 6  # those sent while the others were still at work
    assert simulation.traffic["applied"] == 360 - simulation.traffic["stale"]


def test_a_smaller_client_stops_sooner_with_its_budget_spent():
    ledgers = simulate(Network(), np.arange(1200) < 400, epsilon=2, rounds=16)[0].ledgers
    large, small = ledgers.sent
    run = {
        "noise_multiplier": ledgers.noise_multiplier,
        "sampling_rate": 32 / 400,
        "delta": 1e-5,
        "sampling": "fixed",
    }
    assert small < large == 16
    assert (
        ledgers.guarantee(1).epsilon
        == jaxdp.epsilon(steps=small, **run)
        <= 2
        < jaxdp.epsilon(steps=small + 1, **run)
    )


def test_whole_batch_clipping_bounds_the_mean_and_noises_it_undivided():
    def step(data, noise):
        run = {"rounds": 1, "max_norm": 2, "noise_multiplier": noise, "clipping": "batch", "key": 0}
        return -jaxdp.federate_asynchronously(
            jnp.dot, jnp.zeros(data.shape[1]), data, np.zeros(2), 1.0, **run
        ).params

    np.testing.assert_allclose(
        step(np.array([[60, 0], [0, 80]], np.float32), 1e-5), [1.2, 1.6], atol=1e-3
    )
    assert np.std(step(np.zeros((2, 4000), np.float32), 3)) == pytest.approx(6, rel=0.05)


@pytest.mark.slow
def test_the_published_ledger_bounds_the_attacks_on_every_client():
    sizes, rates = np.array([32, 128]), np.array([0.001, 0.01, 0.1, 0.3])
    ledgers = Ledgers(
        Federation("local_example", rounds=20, epsilon=8.42).resolve(2), sizes, seeded=False
    )
    ledgers.sent = ledgers.allowed
    stated = ledgers.guarantee()
    again, curve = recompute(ledgers.ledger(stated))
    assert again.epsilon == stated.epsilon == ledgers.planned_guarantee().epsilon
    run = {"noise_multiplier": ledgers.noise_multiplier, "sampling": "fixed"}
    small, large = (
        jaxdp.trade_off(sampling_rate=32 / size, steps=int(steps), **run).best_tpr(rates)
        for size, steps in zip(sizes, ledgers.sent, strict=True)
    )
    # The large client has the larger ε, and yet attacks do better on the small one.
    assert (stated.sampling_rate, (small > large).all()) == (32 / 128, True)
    assert (curve.best_tpr(rates) >= np.maximum(small, large)).all()
