"""From statuses to verdicts."""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from verification.results.findings import findings_of
from verification.results.records import STATUSES, CheckResult, Results, SubjectResult, Verdict

EXIT_STATUS: dict[Verdict, int] = {
    "deviates": 1,
    "incomplete": 3,
    "conforms_with_exceptions": 0,
    "conforms": 0,
}


def fails_gate(check: CheckResult, strict: bool) -> bool:
    return check.status == "violated" or (strict and check.status in ("fixed", "inherited"))


def is_missing(check: CheckResult) -> bool:
    """It was asked for, and did not finish."""
    return check.status in ("crashed", "error") or (check.status == "not_run" and check.required)


def worst(checks: Iterable[CheckResult]) -> CheckResult:
    return min(checks, key=lambda check: STATUSES.index(check.status))


def verdict_of(checks: list[CheckResult], strict: bool) -> Verdict:
    statuses = {check.status for check in checks}
    if any(fails_gate(check, strict) for check in checks):
        return "deviates"
    if any(map(is_missing, checks)) or not statuses - {"not_applicable", "not_run"}:
        return "incomplete"
    return "conforms_with_exceptions" if statuses & {"known", "inherited"} else "conforms"


def concluded(results: Results) -> Results:
    """With all that follows from the checks: counts, findings and verdicts."""
    subjects = [_concluded(subject, results) for subject in results.subjects]
    verdicts = [subject.verdict for subject in subjects]
    if results.unfinished or not verdicts:
        verdicts.append("incomplete")
    return replace(results, subjects=subjects, verdict=min(verdicts, key=list(EXIT_STATUS).index))


def _concluded(subject: SubjectResult, results: Results) -> SubjectResult:
    checks = results.checks_of(subject)
    counts = Counter(check.status for check in checks)
    return replace(
        subject,
        counts={status: counts[status] for status in STATUSES if counts[status]},
        findings=findings_of(checks, results.claims),
        verdict=verdict_of(checks, results.strict),
    )
