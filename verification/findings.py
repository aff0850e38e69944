"""Gather a subject's failed checks into findings: each root cause once, worst first."""

from typing import Any

from verification.aspects import DOWNSTREAM
from verification.precision import ALL, HALF
from verification.request import LEVELS

Record = dict[str, Any]
FAILED = ("violated", "inherited", "known")


def findings_of(checks: list[Record], catalogue: list[Record]) -> list[Record]:
    claims = {claim["name"]: claim for claim in catalogue}
    position = {name: index for index, name in enumerate(claims)}
    failed = [check for check in checks if check["status"] in FAILED]
    # The catalogue runs from cause to effect, so a cause is met before what it explains.
    failed.sort(key=lambda c: (position[c["claim"]], ALL.index(c["dtype"]), c["smallest"]["size"]))
    groups: list[list[Record]] = []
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
    findings = [_finding(group, claims[group[0]["claim"]]) for group in groups]
    return sorted(findings, key=_severity)


def _severity(finding: Record) -> tuple[int, bool, int]:
    status, level = FAILED.index(finding["status"]), LEVELS.index(finding["level"])
    return status, finding["kind"] == "convention", level


def _names(cause: Record, effect: Record, claims: dict[str, Record]) -> bool:
    return _listed_alike(cause, effect) and effect["claim"] in claims[cause["claim"]]["explains"]


def _listed_alike(first: Record, second: Record) -> bool:
    """A known deviation must not swallow a new one, nor one with another reason."""
    return bool((first["status"], first["reason"]) == (second["status"], second["reason"]))


def _explains(group: list[Record], check: Record, claims: dict[str, Record]) -> bool:
    root, claim = group[0], claims[check["claim"]]
    if not _listed_alike(root, check):
        return False
    if any(member["claim"] == check["claim"] for member in group):
        return True
    if root["dtype"] in HALF and check["dtype"] not in HALF:
        return False
    cause, aspect = claims[root["claim"]], check["smallest"]["aspect"]
    # A convention that was measured, and so has no aspect, is a choice of its own.
    topic = claim["topic"] if aspect or claim["level"] != "convention" else None
    if {claim["name"], topic, aspect} & set(cause["explains"]):
        return True
    # A fault seen only on strided input, say, cannot explain a failure on contiguous input.
    reaches = aspect in DOWNSTREAM.get(root["smallest"]["aspect"], ())
    same_circumstances = set(root["traits"]) <= set(check["traits"])
    # Poor accuracy stays within the other levels' bounds, so it explains nothing there.
    only_rounding = cause["level"] == "accuracy" and claim["level"] != "accuracy"
    return cause["spreads"] and reaches and same_circumstances and not only_rounding


def _finding(group: list[Record], claim: Record) -> Record:
    root = group[0]
    own = [check for check in group if check["claim"] == root["claim"]]
    scripts = (check["smallest"]["script"] for check in group)
    return {
        "claim": claim["name"],
        "title": claim["fault"],
        **{key: claim[key] for key in ("kind", "level", "effect", "fix")},
        **{key: root[key] for key in ("status", "reason", "rerun")},
        **{key: root["smallest"][key] for key in ("case", "message")},
        "devices": list(dict.fromkeys(check["device"] for check in own)),
        "dtypes": list(dict.fromkeys(check["dtype"] for check in own)),
        "also_fails": list(dict.fromkeys(check["claim"] for check in group if check not in own)),
        "script": next(filter(None, scripts), None),
    }
