"""Where any case can be run on one subject and device, and each failure is given its status."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

from verification.engine.inheritance import Inheritance
from verification.engine.known.entries import Entry
from verification.engine.symptom import Symptom
from verification.harness.checker import Body, Checker
from verification.harness.claim import Claim
from verification.harness.fitting import fitted, is_affordable
from verification.harness.scenario import expect_scenario
from verification.harness.score import Score
from verification.reference.cases import Case
from verification.reference.cases.case import LARGE_MEAN
from verification.reference.precision import PRECISIONS
from verification.reference.sweep.factors import Bound, Scenario
from verification.results.execution import Execution
from verification.subjects.discover.discovery import Discovery
from verification.subjects.drive.device import BrokenDevice, Device
from verification.subjects.processes.group import was_lost_in


@dataclass(frozen=True)
class Outcome:
    symptoms: list[Symptom]
    compared: set[str]
    worst_ratio: float


class Lab:
    def __init__(
        self,
        discovery: Discovery,
        device: str,
        seed: int,
        entries: list[Entry],
        on_case: Callable[[str], None],
    ) -> None:
        self.discovery, self.device, self.seed = discovery, device, seed
        self.entries, self.on_case = entries, on_case
        self.inheritance = Inheritance(device)
        self.refusals: dict[tuple[Scenario, Body], str] = {}  # by transformations
        self.remarks: dict[Body, str] = {}
        self._outcomes: dict[Scenario, Outcome] = {}

    @cached_property
    def dtypes(self) -> list[str]:
        return [name for name, precision in PRECISIONS.items() if self.discovery.takes(precision)]

    def checker(self, dtype: str, bound: Bound) -> Checker:
        return Checker(self.discovery, Execution(self.device, dtype), self.seed, bound)

    def fit(self, scenario: Scenario) -> Scenario | None:
        """The scenario as far as the subject can take it, if it takes its dtype and rank."""
        case, precision = scenario.case, PRECISIONS[scenario.dtype]
        if scenario.dtype not in case.dtypes or not self.discovery.takes(precision):
            return None
        if case.rank not in self.discovery.ranks(precision)[0]:
            return None
        if case.data == LARGE_MEAN and (
            precision.is_half or case.shape[1] < 3 or case.sums_exactly
        ):
            return None  # the data would be ordinary
        checker = self.checker(scenario.dtype, scenario.bound)
        case = fitted(checker, case)
        return replace(scenario, case=case) if is_affordable(checker, case) else None

    def score(self, scenario: Scenario, claim: Claim | None = None) -> Score:
        """With a claim, of its own body. Otherwise, of the scenario acted out."""
        self.on_case(f"{scenario.case.name}, {scenario.dtype}")
        body = claim.body if claim else expect_scenario
        score = self.checker(scenario.dtype, scenario.bound).run(body, scenario.case)
        self.refusals |= {(scenario, body): score.refusal} if score.refusal else {}
        self.remarks |= {body: score.remark} if score.remark else {}
        if score.failures and Device(self.device).breakdown():
            raise BrokenDevice(list(score.failures.values())[-1].message)
        return score

    def outcome(self, scenario: Scenario) -> Outcome:
        if scenario not in self._outcomes:
            score = self.score(scenario)
            symptoms = [Symptom.of(scenario, failure) for failure in score.failures.values()]
            self._outcomes[scenario] = Outcome(symptoms, score.compared, score.worst_ratio)
        return self._outcomes[scenario]

    def has_lost_processes(self, case: Case) -> bool:
        """Whether a case with such shards has left them hanging or dead."""
        return was_lost_in(self.discovery.probe.driver, case.way)

    def entry_for(self, symptom: Symptom) -> Entry | None:
        judged = symptom
        # Where a plain call makes torch misread memory, the size of an error is chance.
        if self.entries and not symptom.claim and self.inheritance.is_in_a_listed_fault(symptom):
            judged = replace(symptom, failure=replace(symptom.failure, size=None))
        covering = (entry for entry in self.entries if entry.covering(judged))
        return next((e for e in covering if not e.inherited or self.is_inherited(symptom)), None)

    def is_inherited(self, symptom: Symptom) -> bool:
        checker = self.checker(symptom.scenario.dtype, symptom.scenario.bound)
        return self.inheritance.is_torchs(symptom, checker)

    def is_new(self, symptom: Symptom) -> bool:
        """Neither listed nor, as far as it is worth asking, torch's."""
        if self.entry_for(symptom):
            return False
        return not (self.inheritance.has_met_the_kernel and self.is_inherited(symptom))
