"""A check: one claim on one subject, in one execution."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from msgspec.structs import replace

from verification.claims.identity import is_a_batch_norm
from verification.engine.judge import judge
from verification.engine.search import Search
from verification.engine.sweep import sweep_cases
from verification.engine.task import Task
from verification.harness.applicability import applicable
from verification.harness.claim import Claim
from verification.reference.cases import Case
from verification.reference.precision import PRECISIONS
from verification.reference.sweep.factors import Scenario
from verification.results.events import Step
from verification.results.records import CheckResult
from verification.subjects.discover.discovery import Discovery


@dataclass(frozen=True)
class Check(Task[CheckResult]):
    claim: Claim
    stands_for_all: bool = False  # the claim's other dtypes are left to the sweep

    @property
    def step(self) -> Step:
        return Step(self.loaded.target, self.execution, self.claim.name)

    def planned(self) -> CheckResult:
        return CheckResult(
            subject=self.loaded.target,
            claim=self.claim.name,
            level=self.claim.level,
            device=self.execution.device,
            dtype=self.execution.dtype,
            status="not_run",
            ratio=None,
            reason=self.why_not_yet,
            required=self.required,
        )

    def execute(self, discovery: Discovery, planned: CheckResult) -> CheckResult:
        request, claim, dtype = self.loaded.request, self.claim, self.execution.dtype
        if discovery.no_batch_norm and claim is not is_a_batch_norm:
            return replace(planned, reason=f"it is not a BatchNorm: {discovery.no_batch_norm}")
        if self.stands_for_all and not discovery.takes(PRECISIONS[dtype]):
            dtype = discovery.probe.precision.name
        lab = self.loaded.lab(self.device)
        checker = lab.checker(dtype, claim.bound)
        given = sweep_cases(checker, request) if claim.sweeps else None
        cases, why_none = applicable(claim, checker, given)
        if not (cases := list(filter(self._is_asked_for, cases))):
            return replace(planned, status="not_applicable", reason=why_none)
        search, ran = Search(lab, claim), replace(planned, dtype=dtype, cases=len(cases))
        maths_only = claim.sweeps and "accuracy" not in (request.levels or ["accuracy"])
        for case in cases:
            scenario = Scenario(case, dtype, claim.bound)
            search.run(scenario.softened() if maths_only else scenario)
        return judge(search, cases, self.loaded, ran)

    def _is_asked_for(self, case: Case) -> bool:
        return any(fnmatchcase(case.name, glob) for glob in self.loaded.request.cases or ["*"])
