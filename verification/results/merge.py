"""Several runs as one."""

from typing import TypeVar

from msgspec.structs import replace

from verification.common.errors import UsageError
from verification.common.grouping import grouped
from verification.reference.precision import ALL
from verification.results.records import CheckResult, Results, StatementResult, SubjectResult
from verification.results.verdicts import concluded, is_missing, worst

T = TypeVar("T")


def merge(runs: list[Results]) -> Results:
    """A check that ran replaces one that did not; otherwise the worst wins."""
    conventions = {run.convention for run in runs if run.checks}
    if len(conventions) > 1:
        raise UsageError(f"the runs want different conventions: {', '.join(sorted(conventions))}")
    same_checks = grouped(
        (check for run in runs for check in run.checks), lambda c: (c.subject, c.claim, c.execution)
    )
    same_statements = grouped(
        (s for run in runs for s in run.statements), lambda s: (s.id, s.subject, s.experiment)
    )
    same_subjects = grouped((s for run in runs for s in run.subjects), lambda s: s.name)
    same_claims = grouped((claim for run in runs for claim in run.claims), lambda c: c.name)
    environments = [e for run in runs for e in (run.environment, *run.other_environments) if e]
    environment, *others = _distinct(environments) or [{}]
    checks = [_merged_check(same) for same in same_checks.values()]
    # What a run with a plan left undone shows in its checks; without a plan only its reason does.
    gaps = any(map(is_missing, checks))
    reasons = (run.unfinished for run in runs if gaps or not run.checks)
    merged = Results(
        unfinished=next(filter(None, reasons), None),
        environment=environment,
        other_environments=others,
        convention=conventions.pop() if conventions else "torch",
        strict=any(run.strict for run in runs),
        subjects=[merged_subject(same) for same in same_subjects.values()],
        statements=[_merged_statement(same) for same in same_statements.values()],
        checks=checks,
        claims=[same[0] for same in same_claims.values()],
        experiments=_distinct([record for run in runs for record in run.experiments]),
        benchmarks=_distinct([record for run in runs for record in run.benchmarks]),
    )
    return concluded(merged)


def _merged_check(same: list[CheckResult]) -> CheckResult:
    decisive = worst(sorted(same, key=lambda check: -(check.ratio or 0)))
    return replace(decisive, required=any(check.required for check in same))


def _merged_statement(same: list[StatementResult]) -> StatementResult:
    return max(same, key=lambda statement: statement.outcome != "not_measured")


def merged_subject(same: list[SubjectResult]) -> SubjectResult:
    ranks = {dtype: ranks for subject in same for dtype, ranks in subject.ranks.items()}
    telling = max(same, key=lambda subject: (bool(subject.driven), len(subject.findings)))
    return replace(telling, ranks={dtype: ranks[dtype] for dtype in ALL if dtype in ranks})


def _distinct(records: list[T]) -> list[T]:
    return [record for index, record in enumerate(records) if record not in records[:index]]


def with_experiments(results: Results) -> Results:
    """With the statements that an experiment settles in place of their blanks."""
    settled = {
        (s.id, s.subject, s.experiment): s for e in results.experiments for s in e.statements
    }
    measured = {statement.id for statement in settled.values()}
    kept = [
        s
        for s in results.statements
        if not s.experiment and not (s.id in measured and s.outcome == "not_measured")
    ]
    return replace(results, statements=sorted([*kept, *settled.values()], key=lambda s: s.id))
