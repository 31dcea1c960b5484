"""Mechanisms against plain DP-SGD at one ε, on an MLP.

Each gets the variant and rate that are best on validation rows.

python experiments/mechanisms/contest.py --size=cpu --contest=clipping --data=MNIST_FOLDER
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from absl import flags

from common import experiment
from common.results import over_seeds
from common.search import walk_to_least
from common.tables import Row
from jaxdp.data import Dataset, load
from jaxdp.training import Settings, fit, prepare

SEEDS = {"smoke": 1, "cpu": 3, "paper": 10}
USUAL_NORM = 0.1  # the default clip norm
RATES = tuple(2.0**power for power in range(-6, 7))
CONTEST = flags.DEFINE_enum(
    "contest", "clipping", ["clipping", "schedules", "correlated"], "What to compare."
)


class Entry(NamedTuple):
    case: str
    variant: dict[str, Any]
    settings: Settings


def tune(
    case: str, base: Settings, variants: list[dict[str, Any]], data: Dataset, start: float = 2
) -> Entry:
    """Rates are tried in units that suit the clip norm."""
    split, tried = data.with_validation(len(data.train.labels) // 6), []
    for variant in variants:

        def at(rate: float, variant: dict[str, Any] = variant) -> Settings:
            unit = USUAL_NORM / variant.get("max_norm", USUAL_NORM)
            return base | (variant | {"learning_rate": rate * unit})

        def error(rate: float, at: Any = at) -> float:
            return 1 - fit(prepare(at(rate), split, 100)).curve[-1].accuracy

        start, least = walk_to_least(error, RATES, start)
        print(case, variant, f"rate {start}, validation accuracy {1 - least:.2%}", flush=True)
        tried.append((least, Entry(case, variant, at(start))))
    return min(tried, key=lambda pair: pair[0])[1]


def clipping(data: Dataset) -> Iterator[Entry]:
    base = Settings(model="mlp", epsilon=3, epochs=20)
    yield (
        static := tune("static", base, [{"max_norm": norm} for norm in (0.01, 0.1, 1, 10)], data)
    )
    variants = [
        {"clip_rule": "adaptive", "clip_quantile": quantile} for quantile in (0.1, 0.5, 0.8)
    ]
    tuned = tune("adaptive", base, variants, data)
    for factor in 0.01, 100:
        settings = tuned.settings | {"max_norm": factor * static.settings["max_norm"]}
        yield tuned._replace(case=f"adaptive, from {factor} × the static norm", settings=settings)
    for rule in "automatic", "per_layer":
        yield tune(rule, base, [{"clip_rule": rule}], data)


def schedules(data: Dataset) -> Iterator[Entry]:
    base = Settings(model="mlp", epsilon=3, epochs=20)
    yield tune("constant", base, [{}], data)
    for name, factors in ("noise", (1.2, 0.8)), ("batch", (1.4, 0.6)), ("norm", (1.4, 0.6)):
        for case, ordered in ("falling", factors), ("rising", factors[::-1]):
            yield tune(f"{name}, {case}", base, [{f"{name}_schedule": ordered}], data)


def correlated(data: Dataset) -> Iterator[Entry]:
    for epsilon, epochs, batch_size, start in (8, 1, 256, 1), (3, 5, 1024, 2), (0.5, 20, 2048, 0.5):
        base = Settings(model="mlp", epsilon=epsilon, epochs=epochs, batch_size=batch_size)
        yield tune("independent", base, [{}], data, start)
        yield tune("banded", base, [{"mechanism": "dpftrl", "bands": 8}], data, 2 * start)
        yield tune("buffered", base, [{"mechanism": "dpftrl", "buffers": 4}], data, start)


def run(data: Dataset) -> Iterator[Row]:
    entries = {"clipping": clipping, "schedules": schedules, "correlated": correlated}[
        CONTEST.value
    ](data)
    if experiment.is_smoke():
        entries = iter(
            [
                tune(
                    "smoke",
                    Settings(noise_multiplier=1, epochs=2, sampling="shuffle"),
                    [{}],
                    data,
                    16,
                )
            ]
        )
    for case, variant, settings in entries:
        for seed in range(SEEDS[experiment.SIZE.value]):
            outcome = fit(prepare(settings, data, seed))
            yield {
                "run": f"{Path(experiment.DATA.value[-1]).name}, ε = {settings['epsilon']}, "
                f"{settings['epochs']} epochs",
                "case": case,
                "variant": " ".join(f"{name}={value}" for name, value in variant.items()),
                "rate": settings["learning_rate"],
                "neighbouring": outcome.guarantee and outcome.guarantee.neighbouring,
                "test_accuracy": 100 * outcome.curve[-1].accuracy,
            }


def main() -> None:
    rows = over_seeds(
        run(load(experiment.DATA.value[-1])), "run", "case", "variant", "rate", "neighbouring"
    )
    experiment.write(
        f"mechanisms_{CONTEST.value}", rows, panels="run", labels=["case"], bars="test_accuracy"
    )


if __name__ == "__main__":
    experiment.start(main)
