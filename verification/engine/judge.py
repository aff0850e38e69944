"""From a check's failures to a status: violated, known, inherited from torch, fixed or passed."""

import math

import torch
from msgspec.structs import replace
from packaging.specifiers import SpecifierSet

from verification.engine import known, reproduction
from verification.engine.inheritance import inherited
from verification.engine.loaded import LoadedSubject
from verification.harness.checker import Checker
from verification.harness.claim import CONVENTION, PLAIN, Claim
from verification.reference.cases import Case
from verification.results.records import (
    STATUSES,
    CheckResult,
    FailedComparison,
    Scalar,
    SmallestFailure,
    Status,
)

INFINITE_RATIO = 1e99  # strict JSON has no infinity


def judge(
    claim: Claim, checker: Checker, cases: list[Case], loaded: LoadedSubject, result: CheckResult
) -> CheckResult:
    entries = [entry for entry in loaded.known if entry.applies(result, torch.__version__)]
    ratio = min(checker.score.worst_ratio, INFINITE_RATIO)
    result = replace(result, ratio=ratio, status="passed", reason="")
    if not (failures := list(checker.score.failures.values())):
        names = [case.name for case in cases]
        fixed = [entry for entry in entries if claim.cases is PLAIN or entry.concerns(names)]
        return replace(result, status="fixed", reason=fixed[0].reason) if fixed else result

    statuses: dict[str, tuple[Status, str]] = {f.id: ("violated", "") for f in failures}
    for failure in failures:
        if entry := known.covering(entries, failure.id, failure.kind):
            statuses[failure.id] = "known", entry.reason
    unlisted = [failure for failure in failures if statuses[failure.id][0] == "violated"]
    if loaded.subject.reviewed is None:
        for key, reason in inherited(claim, checker, result, unlisted).items():
            statuses[key] = "inherited", reason
    elif not _has_baseline(loaded, result) and claim.level != CONVENTION and not claim.statements:
        reason = f"Nobody has recorded how it does on {result.device} with this torch."
        statuses |= dict.fromkeys((failure.id for failure in unlisted), ("unreviewed", reason))
    # The worst status decides. Within it, failures stand in order of size.
    smallest = min(failures, key=lambda f: STATUSES.index(statuses[f.id][0]))
    status, reason = statuses[smallest.id]
    case = None if claim.cases is PLAIN else smallest.case.name
    return replace(
        result,
        status=status,
        reason=reason,
        failures=[FailedComparison(f.id, f.kind, statuses[f.id][0]) for f in failures],
        traits=sorted(set.intersection(*(f.case.traits for f in failures))),
        smallest=SmallestFailure(
            case=smallest.case.name,
            size=smallest.case.size,
            stage=smallest.stage,
            message=smallest.message,
            expected=_plain(smallest.expected),
            actual=_plain(smallest.actual),
            bound=_plain(smallest.bound),
            script=reproduction.script(claim.fault, checker, smallest, loaded.target),
        ),
        rerun=loaded.request.rerun(loaded.target, claim.name, result.execution, case),
    )


def _has_baseline(loaded: LoadedSubject, result: CheckResult) -> bool:
    """Whether its failures on this device were recorded: by the project, or with --accept."""
    versions = (loaded.subject.reviewed or {}).get(result.device)
    if versions is not None and known.has_version(SpecifierSet(versions), torch.__version__):
        return True
    return any(
        result.device in (entry.devices or ())
        and known.has_version(entry.torch, torch.__version__)
        and known.same_subject(entry.subject, result.subject)
        for entry in loaded.known
    )


def _plain(value: Scalar) -> Scalar:
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    return value
