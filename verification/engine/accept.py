"""Add a run's violations to a known-deviations file."""

from collections import defaultdict
from pathlib import Path

import tomlkit
from msgspec.structs import replace

from verification.common.errors import UsageError
from verification.engine.known import FORMAT, KEYS, KINDS, lowered, read_text, same_subject
from verification.results.records import CheckResult, Results
from verification.results.verdicts import concluded

ACCEPTED = ("violated", "unreviewed")


def accept(path: Path, results: Results) -> Results:
    """The results, with their violations known.

    What the file already holds stays as it is. A claim that it lists keeps its reason; another
    gets the title of its finding.
    """
    titles = {
        (subject.name, claim): finding.title
        for subject in results.subjects
        for finding in subject.findings[::-1]
        for claim in (finding.claim, *finding.also_fails)
    }
    document = tomlkit.parse(read_text(path) if path.exists() else f"format = {FORMAT}\n")
    key = next((key for key in document if key.lower() == "deviation"), "deviation")
    tables = document.setdefault(key, tomlkit.aot())
    listed = [lowered(dict(table), KEYS) for table in tables]
    dtypes, checks = defaultdict(list), list(results.checks)
    for index, check in enumerate(checks):
        if check.status not in ACCEPTED:
            continue
        cases = tuple((f.kind, f.case) for f in check.failures if f.status in ACCEPTED)
        reasons = (
            str(table["reason"])
            for table in listed
            if table["claim"].lower() == check.claim
            and same_subject(table["subject"], check.subject)
        )
        reason = next(reasons, titles[check.subject, check.claim])
        dtypes[check.subject, check.claim, reason, check.device, cases].append(check.dtype)
        checks[index] = _as_known(check, reason)
    for (subject, claim, reason, device, cases), names in dtypes.items():
        table = tomlkit.table()
        table.update(subject=subject, claim=claim, reason=reason, device=device, dtype=names)
        for kind in KINDS:
            if of_kind := [case for failure_kind, case in cases if failure_kind == kind]:
                table.add(tomlkit.key(["cases", kind]), tomlkit.item(of_kind).multiline(True))
        table.trivia.indent = "\n"
        tables.append(table)
    try:
        path.write_text(tomlkit.dumps(document), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error
    return concluded(replace(results, checks=checks))


def _as_known(check: CheckResult, reason: str) -> CheckResult:
    failures = [replace(f, status="known") if f.status in ACCEPTED else f for f in check.failures]
    return replace(check, status="known", reason=reason, failures=failures)
