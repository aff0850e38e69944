"""Run the catalogue on a layer in this process, without pytest around it."""

from msgspec import to_builtins

from verification.claims import CATALOGUE
from verification.engine.loaded import LoadedSubject
from verification.engine.plan import checks_for
from verification.reference.precision import ALL
from verification.results.records import Results
from verification.results.request import Request
from verification.results.verdicts import concluded
from verification.subjects import loader


def target_for(layer, **request):
    request = Request(devices=["cpu"], **request)
    if isinstance(layer, str):
        return LoadedSubject(layer, request)
    subject = loader.as_subject(layer)
    return LoadedSubject(
        f"{subject.layer.__module__}:{getattr(subject.layer, '__name__', 'f')}", request, subject
    )


def diagnose(layer, **request):
    """The subject's record, with its checks."""
    target = target_for(layer, **request)
    checks = [check.run() for check in checks_for([target], target.request)]
    errors = [check.reason for check in checks if check.status == "error"]
    assert not errors, errors[0]
    run = Results(
        subjects=[target.describe(*ALL)],
        checks=checks,
        claims=[claim.describe() for claim in CATALOGUE.values()],
        strict=target.request.strict,
    )
    return to_builtins(concluded(run).subjects[0]) | {"checks": to_builtins(checks)}


def with_status(subject, status="violated"):
    return {check["claim"] for check in subject["checks"] if check["status"] == status}


def findings(subject, status="violated"):
    return [finding["claim"] for finding in subject["findings"] if finding["status"] == status]
