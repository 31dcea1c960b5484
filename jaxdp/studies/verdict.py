"""What an audit found."""

import dataclasses
from typing import Any, NamedTuple

from jaxdp.accounting.blogs import Claim
from jaxdp.accounting.guarantee import Guarantee, round_down, round_up


class Finding(NamedTuple):
    test: str
    looks_for: str
    epsilon_lower_bound: float


@dataclasses.dataclass(frozen=True)
class Verdict:
    """A claim beside the tests of it. All their bounds hold together, at `confidence`."""

    epsilon: float | None  # the claim, if there is one
    delta: float
    confidence: float
    neighbouring: str
    findings: tuple[Finding, ...]
    reach: float  # the bound that a perfect attack would have shown
    limited_by: str
    notes: tuple[str, ...] = ()
    unit: str = "example"

    @property
    def epsilon_lower_bound(self) -> float:
        return max(finding.epsilon_lower_bound for finding in self.findings)

    @property
    def refuted(self) -> bool:
        return self.epsilon is not None and self.epsilon_lower_bound > self.epsilon

    @property
    def out_of_reach(self) -> bool:
        return self.epsilon is not None and self.reach <= self.epsilon and not self.refuted

    @property
    def headline(self) -> str:
        measured = (
            f"the empirical lower bound is ε ≥ {round_down(self.epsilon_lower_bound, 3)} at δ = "
            f"{self.delta:g}, "
            f"for one {self.unit} ({self.neighbouring}), with {100 * self.confidence:g}% confidence"
        )
        if self.epsilon is None:
            return f"No ε is claimed; {measured}."
        if self.out_of_reach:
            return (
                f"The claim of ε = {round_up(self.epsilon)} is not tested: {measured}, but even "
                "a perfect attack "
                f"would show only {round_down(self.reach, 3)}. "
                f"Use more {self.limited_by}, or test a smaller ε."
            )
        outcome = "is REFUTED" if self.refuted else "is not refuted, which does not prove it"
        return f"The claim of ε = {round_up(self.epsilon)} {outcome}: {measured}."

    def __str__(self) -> str:
        lines = [
            f"  ε ≥ {round_down(bound, 3):<7}{test}, which looks for {bug}"
            for test, bug, bound in self.findings
        ]
        return "\n".join([self.headline, *lines, *self.notes])


class Audited(NamedTuple):
    """A verdict on one of the trainer's mechanisms, with what that mechanism states or claims."""

    verdict: Verdict
    guarantee: Guarantee | None
    claim: Claim | None
    details: dict[str, Any]
