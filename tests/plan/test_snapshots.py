import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest

import jaxdp
from jaxdp.plan import design
from tests.plan.stored_plans import PARAMS, SETTINGS, advance, make


def stored(version, name):
    return json.loads((Path(__file__).parents[1] / f"stored/{version}/plans.json").read_text())[
        name
    ]


def resumed(plan, then):
    plan.restore(then["snapshot"])
    leaves, structure = jax.tree.flatten(plan.aggregate().init(PARAMS))
    arrays = [
        jnp.array(x, like.dtype).reshape(like.shape)
        for x, like in zip(then["state"], leaves, strict=True)
    ]
    return structure.unflatten(arrays)


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_plan_goes_on_with_the_batches_that_it_would_have_drawn(version, name):
    plan, then = make(name), stored(version, name)
    state, sums = advance(plan, resumed(plan, then), 2)
    assert sums == pytest.approx(then["next_sums"], abs=1e-5)
    assert plan.guarantee(state).epsilon == pytest.approx(then["epsilon"], rel=1e-3)
    assert plan.snapshot()["restored_version"] == version


@pytest.mark.parametrize(
    ("sampling", "released"), [("poisson", 3.1049), ("fixed", 3.6222), ("shuffle", 6.3051)]
)
def test_calibration_finds_the_multiplier_that_format_1_knew_a_plan_by(sampling, released):
    run = (32_561, 1024, 20, 1) if sampling == "poisson" else (5000, 250, 10, 2)
    settings = dict(zip(("num_examples", "batch_size", "epochs", "epsilon"), run, strict=True))
    assert (
        jaxdp.Plan.calibrate(max_norm=1, sampling=sampling, **settings).noise_multiplier == released
    )


@pytest.mark.parametrize("secure", [False, True])
def test_a_plan_of_format_1_keeps_its_generator_and_its_origin_through_later_snapshots(secure):
    first, second = make("plain", secure=secure), make("plain", secure=secure)
    state, _ = advance(first, resumed(first, stored(1, "plain")), 1)
    second.restore(json.loads(json.dumps(first.snapshot())))
    assert (
        second.secure,
        second.snapshot()["restored_version"],
        second.guarantee(state).steps,
    ) == (False, 1, 4)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "change", [{"max_norm": 2}, {"noisy_count": True}, {"bands": 2}, {"clipping": "per_layer"}]
)
def test_a_snapshot_of_other_settings_is_refused(version, change):
    with pytest.raises(
        jaxdp.InputError,
        match="other settings" + r": (max_norm|noisy_count|bands|groups) was" * (version - 1),
    ):
        make("plain", **change).restore(stored(version, "plain")["snapshot"])


def test_a_secure_plan_takes_no_weaker_key_from_a_snapshot():
    with pytest.raises(jaxdp.InputError, match="secure=False"):
        make("plain", secure=True).restore(make("plain", secure=False).snapshot())


@pytest.mark.parametrize("version", [1, 2])
def test_a_new_field_with_a_default_breaks_no_snapshot(version, monkeypatch):
    grown = dataclasses.make_dataclass(
        "Design", [("novelty", float, 0.5)], bases=(design.Design,), frozen=True
    )
    monkeypatch.setattr(design, "Design", grown)
    plan = make("plain")
    assert plan.spec.design.novelty == 0.5
    assert plan.guarantee(resumed(plan, stored(version, "plain"))).steps == 3


@pytest.mark.parametrize(
    "snapshot", [None, {}, {"format_version": 2}, {"format_version": 3, "settings": {}}]
)
def test_what_is_no_snapshot_is_refused(snapshot):
    with pytest.raises(jaxdp.InputError, match="no snapshot"):
        make("plain").restore(snapshot)
