"""From statuses to verdicts."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TypeVar

from msgspec.structs import replace

from verification.results.findings import findings_of
from verification.results.records import STATUSES, Judged, Results, SubjectResult, Verdict

EXIT_STATUS: dict[Verdict, int] = {
    "deviates": 1,
    "incomplete": 3,
    "conforms_with_exceptions": 0,
    "conforms": 0,
}
EXCEPTIONS = {"known", "inherited", "unreviewed"}
J = TypeVar("J", bound=Judged)


def fails_gate(result: Judged, strict: bool) -> bool:
    only_if_strict = result.status in ("fixed", "inherited", "unreviewed")
    return result.status == "violated" or (strict and only_if_strict)


def is_missing(result: Judged) -> bool:
    """It was asked for, and did not finish."""
    return result.status in ("crashed", "error") or (result.status == "not_run" and result.required)


def worst(results: Iterable[J]) -> J:
    return min(results, key=lambda result: STATUSES.index(result.status))


def is_idle(results: Sequence[Judged]) -> bool:
    """Nothing was compared, and nothing is missing either."""
    return all(r.status in ("not_applicable", "not_run") and not is_missing(r) for r in results)


def verdict_of(results: Sequence[Judged], strict: bool) -> Verdict:
    if any(fails_gate(result, strict) for result in results):
        return "deviates"
    if any(map(is_missing, results)) or is_idle(results):
        return "incomplete"
    excepted = any(result.status in EXCEPTIONS for result in results)
    return "conforms_with_exceptions" if excepted else "conforms"


def without_idle_subjects(results: Results) -> Results:
    """A selection of tests need not apply to every subject, as long as it applies to some."""
    busy = [subject for subject in results.subjects if not is_idle(results.judged(subject))]
    if not busy:
        return results
    names = {subject.name for subject in busy}
    checks = [check for check in results.checks if check.subject in names]
    statements = [statement for statement in results.statements if statement.subject in names]
    return concluded(replace(results, subjects=busy, checks=checks, statements=statements))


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
        verdict=verdict_of(results.judged(subject), results.strict),
    )
