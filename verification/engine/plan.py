"""Which checks and statements a request asks for."""

from fnmatch import fnmatchcase

from verification.claims import CATALOGUE
from verification.claims.tutorial import STATEMENTS
from verification.common.errors import UsageError, did_you_mean
from verification.engine.check import Check
from verification.engine.loaded import LoadedSubject
from verification.engine.statements import StatementTest
from verification.harness.claim import Claim
from verification.reference.precision import ALL
from verification.results.execution import Execution
from verification.results.request import Request
from verification.subjects.drive.device import devices_for


def selected_claims(request: Request) -> list[Claim]:
    patterns = [pattern.lower() for pattern in request.claims]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in CATALOGUE):
            raise UsageError(f"no claim matches {pattern!r}{did_you_mean(pattern, CATALOGUE, 0)}")
    return [
        claim
        for claim in CATALOGUE.values()
        if any(fnmatchcase(claim.name, pattern) for pattern in patterns or ["*"])
        and (
            not request.levels
            or claim.level in request.levels
            or (claim.sweeps and "accuracy" in request.levels)
        )
    ]


def checks_for(subjects: list[LoadedSubject], request: Request) -> list[Check]:
    devices = devices_for(request.devices)
    dtypes = [name for name in ALL if name in (request.dtypes or ALL)]
    claims = selected_claims(request)
    # What was asked for by name is never left to the sweep.
    sweeps = any(claim.sweeps for claim in claims)
    economy = sweeps and not (request.thorough or request.dtypes or request.cases)
    checks = []
    for claim in claims:
        own = [name for name in dtypes if name in (claim.dtypes or ALL)]
        once = not claim.dtypes or (claim.swept and economy)
        checks += [
            Check(subject, Execution(device.name, dtype), claim, once and not request.dtypes)
            for dtype in own[: 1 if once else None]
            for device in devices
            for subject in subjects
        ]
    if not checks:
        raise UsageError("no claim has that combination of name, level and dtype")
    return checks


def statements_for(subjects: list[LoadedSubject], request: Request) -> list[StatementTest]:
    """None in a run that is narrowed to some of the claims."""
    if request.claims or request.levels or request.cases:
        return []
    return [
        StatementTest(subject, Execution(device.name), statement)
        for statement in STATEMENTS
        for subject in subjects
        for device in devices_for(request.devices)
    ]
