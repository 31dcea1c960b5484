"""What the benchmarks of language models and of encoders share."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from contenders import Contender
from timing import measure
from workloads import Workload

from common.tables import Row
from jaxdp.models import Model
from jaxdp.tasks import cross_entropy


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelWorkload(Workload):
    whole: Model

    def loss(self, params: Any, examples: tuple[jax.Array, jax.Array], *frozen: Any) -> jax.Array:
        return cross_entropy(self.whole.logits(params, examples[0], *frozen), examples[1]).mean()


def timed(work: Workload, found: dict[str, Contender], rounds: int) -> Iterator[Row]:
    times = measure(found, rounds, 0, slow_seconds=np.inf, warm_up=False)
    plain = min(
        (label for label in times if label.startswith("plain")),
        key=lambda label: np.median(times[label]),
    )
    for label, contender in found.items():
        peak = contender.peak_bytes
        yield {
            "workload": f"{work.name}: "
            f"{sum(leaf.size for leaf in jax.tree.leaves(work.params)) / 1e6:.1f}M trained",
            "contender": label,
            "median_ms": 1e3 * float(np.median(times[label])),
            "quartiles_ms": (1e3 * np.percentile(times[label], [25, 75])).tolist(),
            "ratio_to_plain": float(np.median(times[label]) / np.median(times[plain])),
            "peak_mib": peak and peak / 2**20,
            "memory_ratio": peak and peak / (found[plain].peak_bytes or 1),
            "compile_s": contender.compile_seconds,
            "note": contender.note,
        }
