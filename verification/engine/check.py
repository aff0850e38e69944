"""A check: one claim on one subject, in one execution."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from msgspec.structs import replace

from verification.claims.identity import is_a_batch_norm
from verification.engine.judge import judge
from verification.engine.task import Task
from verification.harness.applicability import applicable
from verification.harness.claim import Claim
from verification.reference.precision import PRECISIONS
from verification.results.events import Step
from verification.results.records import CheckResult
from verification.subjects.discover.discovery import Discovery


@dataclass(frozen=True)
class Check(Task[CheckResult]):
    claim: Claim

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
        request, claim, execution = self.loaded.request, self.claim, self.execution
        if discovery.no_batch_norm and claim is not is_a_batch_norm:
            return replace(planned, reason=f"it is not a BatchNorm: {discovery.no_batch_norm}")
        if not (claim.dtypes or request.dtypes or discovery.ranks(PRECISIONS[execution.dtype])[0]):
            execution = replace(execution, dtype=discovery.probe.precision.name)
        checker = claim.checker(discovery, execution, request.seed)
        cases, why_none = applicable(claim, checker)
        cases = [c for c in cases if any(fnmatchcase(c.name, p) for p in request.cases or ["*"])]
        if not cases:
            return replace(planned, status="not_applicable", reason=why_none)
        score = claim.run(checker, cases)
        ran = replace(planned, dtype=execution.dtype, cases=len(cases))
        if score.failures and self.device.breakdown():  # the first error has the cause
            return replace(ran, reason=next(iter(score.failures.values())).message)
        return judge(claim, checker, cases, self.loaded, ran)
