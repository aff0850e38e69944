"""A check: one claim on one subject, in one execution."""

import traceback
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from msgspec.structs import replace

from verification.claims.identity import is_a_batch_norm
from verification.common.errors import UsageError, describe
from verification.engine.judge import judge
from verification.engine.loaded import LoadedSubject, controlled, is_available
from verification.harness.applicability import applicable
from verification.harness.claim import Claim
from verification.reference.precision import PRECISIONS
from verification.results.events import Step
from verification.results.execution import Execution
from verification.results.records import CheckResult
from verification.subjects.discover import features


@dataclass(frozen=True)
class Check:
    loaded: LoadedSubject
    claim: Claim
    execution: Execution

    @property
    def step(self) -> Step:
        return Step(self.loaded.target, self.execution, self.claim.name)

    def planned(self) -> CheckResult:
        """Its result until it has run."""
        here = is_available(self.execution.device)
        return CheckResult(
            subject=self.loaded.target,
            claim=self.claim.name,
            level=self.claim.level,
            device=self.execution.device,
            dtype=self.execution.dtype,
            status="not_run",
            ratio=None,
            reason="the run ended early" if here else "there is no GPU here",
            required=here or bool(self.loaded.request.devices),
        )

    def run(self) -> CheckResult:
        """Only a UsageError, or Ctrl-C, gets past it."""
        result = self.planned()
        try:
            result = replace(result, subject=self.loaded.name)
            with controlled(self.loaded.request.threads, self.execution.device):
                return self._execute(result)
        except (UsageError, KeyboardInterrupt):
            raise
        except Exception:
            return replace(result, status="error", reason=traceback.format_exc(limit=-4))
        except BaseException as error:
            reason = f"it tried to end the process: {describe(error)}"
            return replace(result, status="crashed", reason=reason)

    def _execute(self, planned: CheckResult) -> CheckResult:
        request, claim, execution = self.loaded.request, self.claim, self.execution
        kind = execution.device.partition("-")[0]
        if kind not in self.loaded.subject.devices:
            return _not_applicable(planned, f"it is declared not to run on {kind}")
        if not is_available(kind) or (discovery := self.loaded.discovery) is None:
            return planned
        if kind != "cpu" and features.TORCH in discovery.lacks:
            return _not_applicable(planned, "an adapter runs on the CPU")
        if discovery.no_batch_norm and claim is not is_a_batch_norm:
            return replace(planned, reason=f"it is not a BatchNorm: {discovery.no_batch_norm}")
        if not (claim.dtypes or request.dtypes or discovery.ranks(PRECISIONS[execution.dtype])[0]):
            execution = replace(execution, dtype=discovery.probe.precision.name)
        checker = claim.checker(discovery, execution, request.seed)
        cases, why_none = applicable(claim, checker)
        cases = [c for c in cases if any(fnmatchcase(c.name, p) for p in request.cases or ["*"])]
        if not cases:
            return _not_applicable(planned, why_none)
        claim.run(checker, cases)
        ran = replace(planned, dtype=execution.dtype, cases=len(cases))
        return judge(claim, checker, cases, self.loaded, ran)


def _not_applicable(planned: CheckResult, reason: str) -> CheckResult:
    return replace(planned, status="not_applicable", reason=reason)


def cuda_is_spoilt() -> bool:
    """An illegal access fails every later CUDA call of the process."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
