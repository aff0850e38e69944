"""One failed comparison, with the circumstances in which it failed."""

from dataclasses import dataclass, replace

from verification.harness.claim import Claim
from verification.harness.score import Failure
from verification.reference.stages import COUNTER
from verification.reference.sweep.factors import Scenario
from verification.results.records import Level

# On any other data, how far rounding carries is a matter of chance.
STEADY_DATA = {"ordinary", "small_variance", "large_values"}


@dataclass(frozen=True, eq=False)
class Symptom:
    scenario: Scenario
    failure: Failure
    claim: Claim | None = None  # if it takes that claim's own steps, and no plain scenario shows it

    @classmethod
    def of(cls, scenario: Scenario, failure: Failure, claim: Claim | None = None) -> "Symptom":
        """Without the failure's arrays, since thousands may be kept."""
        return cls(scenario, replace(failure, reading=None, bounds=None, lines=[]), claim)

    @property
    def wrong(self) -> str:
        return self.failure.wrong

    @property
    def level(self) -> Level:
        if self.claim:
            return self.claim.level
        if self.wrong == COUNTER:
            return "convention"
        is_maths = self.scenario.bound == "maths" or self.failure.kind == "raised"
        return "maths" if is_maths else "accuracy"

    @property
    def steady_size(self) -> float | None:
        """The size of its error, unless that is mostly chance."""
        steady = self.level == "maths" or STEADY_DATA.issuperset(self.scenario.case.data.traits)
        return self.failure.size if steady else None
