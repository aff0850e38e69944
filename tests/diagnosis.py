"""Run the catalogue on a layer in this process, without pytest around it."""

from verification import results
from verification.checks import checks_for
from verification.claims import CATALOGUE
from verification.precision import ALL
from verification.request import Request
from verification.subjects import loader
from verification.target import Target


def target_for(layer, **request):
    request = Request(devices=["cpu"], **request)
    if isinstance(layer, str):
        return Target(layer, request)
    subject = loader.as_subject(layer)
    return Target(
        f"{subject.layer.__module__}:{getattr(subject.layer, '__name__', 'f')}", request, subject
    )


def diagnose(layer, **request):
    """The subject's record, with its checks."""
    target = target_for(layer, **request)
    subject = target.describe() | {"ranks": {dtype: target.ranks(dtype) or [] for dtype in ALL}}
    checks = [check.run() for check in checks_for([target], target.request)]
    errors = [check["reason"] for check in checks if check["status"] == "error"]
    assert not errors, errors[0]
    catalogue = [claim.describe() for claim in CATALOGUE.values()]
    run = {"subjects": [subject], "checks": checks, "claims": catalogue}
    results.concluded(results.blank() | run | {"strict": target.request.strict})
    return subject | {"checks": checks}


def with_status(subject, status="violated"):
    return {check["claim"] for check in subject["checks"] if check["status"] == status}


def findings(subject, status="violated"):
    return [finding["claim"] for finding in subject["findings"] if finding["status"] == status]
