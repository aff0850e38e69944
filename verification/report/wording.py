"""Phrases that the terminal and the page share."""

from collections import defaultdict
from typing import Any

from msgspec.structs import replace

from verification.common.grouping import distinct, grouped
from verification.reference.conventions import CONVENTIONS, INITIAL_STATE, momentum_argument
from verification.results.records import (
    CheckResult,
    StatementResult,
    SubjectResult,
)
from verification.results.verdicts import is_missing

KINDS = {"bug": "bug", "convention": "other convention", "variant": "deliberate variant"}


def words(value: Any) -> str:
    if value is None:
        return "not established"
    return f"{value:g}" if isinstance(value, float) else str(value).replace("_", " ")


def counts(subject: SubjectResult) -> str:
    return ", ".join(f"{count} {words(status)}" for status, count in subject.counts.items())


def fingerprint_rows(subject: SubjectResult, convention: str) -> list[tuple[str, str, str, bool]]:
    """Name, the layer's value, the wanted value, and whether they differ."""
    found, wanted = vars(subject.fingerprint), vars(CONVENTIONS[convention])
    rows = []
    for name, label in (
        ("eps", "eps"),
        ("eps_placement", "eps placement"),
        ("momentum", "weight of new batch"),
        ("momentum_weights", "momentum weights"),
        ("output_variance", "output variance"),
        ("running_variance", "running variance"),
        ("channel_axis", "channel axis"),
    ):
        if found[name] is not None or name != "momentum_weights":
            rows.append(
                (label, words(found[name]), words(wanted[name]), found[name] != wanted[name])
            )
    switches = wanted["mode_switches"]
    switch = words(switches[0]) if len(switches) == 1 else "any explicit one"
    rows.append(
        ("mode switch", words(found["mode_switch"]), switch, found["mode_switch"] not in switches)
    )
    initial = [subject.fingerprint.initial.get(role) for role in INITIAL_STATE]
    own, usual = (
        ", ".join("?" if v is None else f"{v:g}" for v in values)
        for values in (initial, INITIAL_STATE.values())
    )
    return [*rows, ("w, b, mean, var start", own, usual, own != usual)]


def translation(subject: SubjectResult) -> list[str]:
    """The layer's settings in torch's terms."""
    found, lines = subject.fingerprint, list[str]()
    if found.momentum is not None and found.momentum_weights == "old_value":
        own = momentum_argument(found.momentum, "old_value")
        lines.append(f"momentum {own:g} here is torch's {found.momentum:g}")
    if found.eps is not None:
        ranks = {rank for taken in subject.ranks.values() for rank in taken} or {4}
        dimensions = 2 if 4 in ranks else max(max(ranks) - 2, 1)
        eps = found.eps ** (1 if found.eps_placement == "inside_root" else 2)
        momentum = "" if found.momentum is None else f", momentum={found.momentum:g}"
        lines.append(f"nearest: torch.nn.BatchNorm{dimensions}d(C, eps={eps:g}{momentum})")
    return lines


def takes(subject: SubjectResult) -> str:
    """The ranks and dtypes that it takes, and what it lacks."""
    by_ranks = defaultdict(list)
    for dtype, ranks in subject.ranks.items():
        by_ranks[", ".join(map(str, ranks))].append(dtype)
    refused = by_ranks.pop("", [])
    parts = [
        f"rank {ranks} in {'all six dtype settings' if len(dtypes) == 6 else ', '.join(dtypes)}"
        for ranks, dtypes in by_ranks.items()
    ]
    lacks = [*refused, *subject.lacks]
    return "; ".join(parts + [f"lacks {', '.join(lacks)}"] * bool(lacks))


def gaps(checks: list[CheckResult]) -> list[tuple[bool, str]]:
    """What did not run or finish, by cause: whether it was asked for, and a phrase."""
    groups = defaultdict(list)
    for check in checks:
        if check.status in ("crashed", "error", "not_run"):
            groups[is_missing(check), check.status, check.reason.strip()].append(check)
    phrases = []
    for (missing, status, reason), group in sorted(groups.items(), reverse=True):
        claims, devices = distinct(c.claim for c in group), distinct(c.device for c in group)
        which = ", ".join(claims) if len(claims) <= 2 else f"{len(claims)} claims"
        phrases.append((missing, f"{words(status)}: {which} on {', '.join(devices)}: {reason}"))
    return phrases


def alike(statements: list[StatementResult]) -> list[StatementResult]:
    """One row for the subjects on which a statement came out the same."""
    rows = grouped(statements, lambda s: (s.outcome, s.predicted, s.measured, s.note)).values()
    return [replace(same[0], subject=", ".join(s.subject for s in same)) for same in rows]
