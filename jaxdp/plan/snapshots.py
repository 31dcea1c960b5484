"""The formats of a plan's snapshot.

Reading one gives its counts as the present format holds them.
"""

from collections.abc import Mapping
from typing import Any

from jaxdp.errors import InputError
from jaxdp.plan.spec import Spec, checksum, name_of

VERSION = 2
_FIX = "Make the plan as it was made before."
# Format 1 knew a plan by a checksum of these fields, in print.
_DESIGN_1 = (
    *(
        "num_examples",
        "batch_size",
        "steps",
        "delta",
        "sampling",
        "noise_schedule",
        "batch_schedule",
    ),
    *("norm_schedule", "bands", "buffers", "statistics_share"),
)
_CLIPPING_1 = ("automatic", "quantile", "stability", "speed", "output_norm")
_OTHERS_1 = ("noise_multiplier", "max_norm", "unit", "groups", "epsilon", "filter_statistics_share")
_SECURE_WORDS_1 = 8


def write(spec: Spec, counts: dict[str, Any]) -> dict[str, Any]:
    return {"format_version": VERSION, "settings": spec.settings(), **counts}


def read(snapshot: Any, spec: Spec) -> dict[str, Any]:
    """The counts of a snapshot of a plan with `spec`."""
    version = snapshot.get("format_version") if isinstance(snapshot, Mapping) else None
    if version not in (1, VERSION) or not {"settings", "sampling_key", "drawn"} <= set(snapshot):
        raise InputError(
            f"This is no snapshot of format version 1 to {VERSION}. Upgrade jaxdp, or check it."
        )
    counts = {
        name: value
        for name, value in snapshot.items()
        if name not in ("format_version", "settings")
    }
    counts["sampling_key"] = tuple(map(int, counts["sampling_key"]))
    if version == 1:
        secure = len(counts["sampling_key"]) == _SECURE_WORDS_1
        if snapshot["settings"] != checksums_1(spec).get(secure):
            raise InputError(f"This snapshot is of a plan with other settings. {_FIX}")
        return counts | {"secure": secure, "restored_version": 1}
    then, now = snapshot["settings"], spec.settings()
    if differing := sorted(name for name in {*then, *now} if then.get(name) != now.get(name)):
        found = ", ".join(f"{name} was {then.get(name, 'not given')}" for name in differing)
        raise InputError(f"This snapshot is of a plan with other settings: {found}. {_FIX}")
    return counts


def checksums_1(spec: Spec) -> dict[bool, int]:
    """What format 1 called this plan, by whether it was secure.

    Empty if it has a setting that came later.
    """
    if not set(spec.settings()) <= {*_DESIGN_1, *_CLIPPING_1, *_OTHERS_1}:
        return {}
    design, groups = spec.design, spec.clipping.groups

    def printed(kind: str, part: Any, names: tuple[str, ...]) -> str:
        return f"{kind}({', '.join(f'{name}={getattr(part, name)!r}' for name in names)})"

    def text(secure: bool) -> str:
        return (
            f"Plan({'' if spec.epsilon is None else f'epsilon={spec.epsilon!r}, '}"
            f"unit={spec.unit!r}, "
            f"steps={design.steps!r}, secure={secure}, num_examples={design.num_examples!r}, "
            f"batch_size={design.batch_size!r}, noise_multiplier={spec.noise_multiplier!r}, "
            f"max_norm={spec.max_norm!r}, delta={design.delta!r}, sampling={design.sampling!r}, "
            f"sampling_rate={design.batch_size / design.num_examples!r}, "
            f"clipping={printed('Clipping', spec.clipping, _CLIPPING_1)}) "
            f"{printed('Design', design, _DESIGN_1)} "
            f"{name_of(groups) if callable(groups) else groups}"
        )

    return {secure: checksum(text(secure)) for secure in (False, True)}
