"""Run the catalogue on a layer in this process, without pytest around it."""

from functools import cache
from unittest.mock import patch

from msgspec import to_builtins

from verification.claims import CATALOGUE
from verification.engine.loaded import LoadedSubject
from verification.engine.plan import checks_for, statements_for
from verification.reference.precision import ALL
from verification.reference.sweep import rows
from verification.results.execution import Execution
from verification.results.merge import merged_subject
from verification.results.records import Results
from verification.results.request import Request
from verification.results.verdicts import concluded
from verification.subjects import loader
from verification.subjects.drive.device import CPU


def target_for(layer, **request):
    request = Request(devices=["cpu"], **request)
    if isinstance(layer, str):
        return LoadedSubject(layer, request)
    subject = loader.as_subject(layer)
    return LoadedSubject(
        f"{subject.layer.__module__}:{getattr(subject.layer, '__name__', 'f')}", request, subject
    )


def discovery_of(layer):
    return target_for(layer).discovery(CPU)


def run_of(layer, sample=1, **request):
    """The results. To save time, the sweep can run only every `sample`-th of its smaller rows."""
    target, all_rows = target_for(layer, **request), rows.covering_rows()
    some = _small_rows()[::sample] if sample > 1 else all_rows
    with patch.object(rows, "covering_rows", lambda: some):
        checks = [check.run() for check in checks_for([target], target.request)]
    statements = [test.run() for test in statements_for([target], target.request)]
    errors = [check.reason for check in checks + statements if check.status == "error"]
    assert not errors, errors[0]
    run = Results(
        subjects=[merged_subject([target.describe(Execution("cpu", dtype)) for dtype in ALL])],
        checks=checks,
        statements=statements,
        claims=[claim.describe() for claim in CATALOGUE.values()],
        strict=target.request.strict,
    )
    return concluded(run)


@cache
def _small_rows():
    return [row for row in rows.covering_rows() if rows.case_of(row, 4).size < 50_000]


def diagnose(layer, **request):
    """The subject's record as the JSON has it, with its checks."""
    results = run_of(layer, **request)
    return to_builtins(results.subjects[0]) | {"checks": to_builtins(results.checks)}


def with_status(subject, status="violated"):
    return {check["claim"] for check in subject["checks"] if check["status"] == status}


def findings(subject, status="violated"):
    return [finding["claim"] for finding in subject["findings"] if finding["status"] == status]
