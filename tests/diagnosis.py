"""Run the catalogue on a layer in this process, without pytest around it."""

from msgspec import to_builtins

from verification.claims import CATALOGUE
from verification.engine.loaded import LoadedSubject
from verification.engine.plan import checks_for, statements_for
from verification.reference.precision import ALL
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


def diagnose(layer, **request):
    """The subject's record, with its checks."""
    target = target_for(layer, **request)
    checks = [check.run() for check in checks_for([target], target.request)]
    statements = [test.run() for test in statements_for([target], target.request)]
    errors = [check.reason for check in checks + statements if check.status == "error"]
    assert not errors, errors[0]
    run = Results(
        subjects=[merged_subject([target.describe(Execution("cpu", dtype)) for dtype in ALL])],
        statements=statements,
        checks=checks,
        claims=[claim.describe() for claim in CATALOGUE.values()],
        strict=target.request.strict,
    )
    return to_builtins(concluded(run).subjects[0]) | {"checks": to_builtins(checks)}


def with_status(subject, status="violated"):
    return {check["claim"] for check in subject["checks"] if check["status"] == status}


def findings(subject, status="violated"):
    return [finding["claim"] for finding in subject["findings"] if finding["status"] == status]
