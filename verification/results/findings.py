"""Gather a subject's failed checks into findings: each root cause once, worst first."""

from verification.common.grouping import distinct
from verification.reference.precision import ALL, HALF
from verification.reference.stages import DOWNSTREAM
from verification.results.records import CheckResult, ClaimInfo, Finding, SmallestFailure
from verification.results.request import LEVELS

FAILED = ("violated", "unreviewed", "inherited", "known")


def findings_of(checks: list[CheckResult], catalogue: list[ClaimInfo]) -> list[Finding]:
    claims = {claim.name: claim for claim in catalogue}
    position = {name: index for index, name in enumerate(claims)}
    failed = [check for check in checks if check.status in FAILED and check.smallest]
    # The catalogue runs from cause to effect, so a cause is met before what it explains.
    failed.sort(key=lambda c: (position[c.claim], ALL.index(c.dtype), _smallest(c).size))
    groups: list[list[CheckResult]] = []
    for check in failed:
        group = next((group for group in groups if _explains(group, check, claims)), None)
        if group is None:
            groups.append([check])
        else:
            group.append(check)
    for effect in list(groups):  # a claim may also name an earlier one as its effect
        cause = next(
            (g for g in groups if g is not effect and _names(g[0], effect[0], claims)), None
        )
        if cause is not None:
            cause += effect
            groups.remove(effect)
    findings = [_finding(group, claims[group[0].claim]) for group in groups]
    return sorted(findings, key=_severity)


def _smallest(check: CheckResult) -> SmallestFailure:
    assert check.smallest is not None
    return check.smallest


def _severity(finding: Finding) -> tuple[int, bool, int]:
    return FAILED.index(finding.status), finding.kind == "convention", LEVELS.index(finding.level)


def _names(cause: CheckResult, effect: CheckResult, claims: dict[str, ClaimInfo]) -> bool:
    return _listed_alike(cause, effect) and effect.claim in claims[cause.claim].explains


def _listed_alike(first: CheckResult, second: CheckResult) -> bool:
    """A known deviation must not swallow a new one, nor one with another reason."""
    return (first.status, first.reason) == (second.status, second.reason)


def _explains(group: list[CheckResult], check: CheckResult, claims: dict[str, ClaimInfo]) -> bool:
    root, claim = group[0], claims[check.claim]
    if not _listed_alike(root, check):
        return False
    if any(member.claim == check.claim for member in group):
        return True
    if root.dtype in HALF and check.dtype not in HALF:
        return False
    cause, stage = claims[root.claim], _smallest(check).stage
    # A convention that was measured, and so has no stage, is a choice of its own.
    topic = claim.topic if stage or claim.level != "convention" else None
    if {claim.name, topic, stage} & set(cause.explains):
        return True
    # A fault seen only on strided input, say, cannot explain a failure on contiguous input.
    reaches = stage in DOWNSTREAM.get(_smallest(root).stage, ())
    same_circumstances = set(root.traits or ()) <= set(check.traits or ())
    # Poor accuracy stays within the other levels' bounds, so it explains nothing there.
    only_rounding = cause.level == "accuracy" and claim.level != "accuracy"
    return cause.spreads and reaches and same_circumstances and not only_rounding


def _finding(group: list[CheckResult], claim: ClaimInfo) -> Finding:
    root = group[0]
    own = [check for check in group if check.claim == root.claim]
    return Finding(
        claim=claim.name,
        title=claim.fault,
        kind=claim.kind,
        level=claim.level,
        status=root.status,
        reason=root.reason,
        case=_smallest(root).case,
        message=_smallest(root).message,
        effect=claim.effect,
        fix=claim.fix,
        rerun=root.rerun,
        devices=distinct(check.device for check in own),
        dtypes=distinct(check.dtype for check in own),
        also_fails=distinct(check.claim for check in group if check not in own),
        script=next(filter(None, (_smallest(check).script for check in group)), None),
    )
