"""Add a run's findings to a known-deviations file, in the file's own style."""

import codecs
import math
import os
import re
import tomllib
from pathlib import Path
from typing import Any

import tomlkit
from msgspec.structs import replace

from verification.common.errors import UsageError
from verification.common.files import write_whole
from verification.common.grouping import distinct, grouped
from verification.engine.known.document import is_meant
from verification.reference.stages import CAPABILITIES
from verification.reference.sweep.triggers import united
from verification.results.causes import Sighting, causes
from verification.results.findings import finding_for
from verification.results.records import (
    INFINITE,
    CheckResult,
    Fault,
    Results,
    Status,
)
from verification.results.verdicts import concluded, worst

Table = dict[str, Any]
NEW_FILE = b"format = 1\n"


def check_writable(path: Path) -> None:
    """Before the run, so that none is wasted."""
    target = path.resolve()
    if not target.parent.is_dir():
        raise UsageError(f"cannot write {path}: there is no folder {path.parent}")
    if target.is_dir() or not all(
        os.access(p, os.W_OK) for p in (target, target.parent) if p.exists()
    ):
        raise UsageError(f"cannot write {path}: it is a folder, or is read-only")


def accept(path: Path, results: Results) -> tuple[Results, int]:
    """The results with their findings known, and how many entries that took."""
    statuses: set[Status] = {"violated", "unreviewed"}
    statuses |= {"inherited"} if results.strict else set()
    tables, reasons = [], dict[int, str]()
    for subject in results.subjects:
        for group in causes(results.checks_of(subject), results.claims):
            if group[0].fault.status in statuses:
                finding = finding_for(group, results.claims)
                when = finding.when.partition("; right ")[0]
                reason = finding.reason if finding.status == "inherited" else ""
                reason = reason or ", ".join(filter(None, (finding.title, when)))
                if finding.wrong != CAPABILITIES:  # the new pins settle that
                    tables.append(_table(subject.name, reason, group))
                reasons |= {id(sighting.fault): reason for sighting in group}
    add_entries(path, tables, results)
    checks = [_as_known(check, reasons) for check in results.checks]
    return concluded(replace(results, checks=checks)), len(tables)


def _table(subject: str, reason: str, group: list[Sighting]) -> Table:
    first, *others = _signatures(group)
    own = [s for s in group if s.fault.own_steps == group[0].fault.own_steps]
    surest = max(own, key=lambda sighting: sighting.fault.count).check
    under = surest.execution.transformation
    devices = distinct(sighting.check.device for sighting in group)
    if inherited := group[0].fault.status == "inherited":  # how wrong torch is, is not our matter
        first, *others = (
            {key: value for key, value in table.items() if key != "size"} | {"wrong": ["*"]}
            for table in (first, *others)
        )
        first["inherited"] = inherited
    return {
        "subject": subject,
        "reason": reason,
        "device": devices if devices[1:] else devices[0],
        **first,
        "found_by": f"{surest.claim} in {surest.dtype}" + f" under {under}" * bool(under),
    } | ({"also": others} if others else {})


def _signatures(group: list[Sighting]) -> list[Table]:
    """As few as hold all that was seen."""
    tables = []
    by_claim = grouped(group, lambda s: s.claim.name if s.fault.own_steps else "")
    for claim, sightings in by_claim.items():
        kept: list[Fault] = []
        for fault in (sighting.fault for sighting in sightings):
            for index, other in enumerate(kept):
                trigger = united(other.trigger, fault.trigger)
                within = trigger == other.trigger and other.level == "maths"
                if trigger is not None and (other.level == fault.level or within):
                    sizes = [f.size for f in (other, fault) if f.size is not None]
                    wrong, size = distinct(other.wrong + fault.wrong), max(sizes, default=None)
                    kept[index] = replace(other, trigger=trigger, wrong=wrong, size=size)
                    break
            else:
                kept.append(fault)
        tables += [_signature(claim, fault) for fault in kept]
    return tables


def _signature(claim: str, fault: Fault) -> Table:
    table: Table = {"claim": claim} if claim else {}
    table |= {"trigger": fault.trigger} if fault.trigger or not claim else {}
    table["wrong"] = fault.wrong
    if fault.size is not None:
        table["size"] = math.inf if fault.size >= INFINITE else float(f"{fault.size:.2g}")
    return table | ({"level": fault.level} if fault.level != "maths" and not claim else {})


def _as_known(check: CheckResult, reasons: dict[int, str]) -> CheckResult:
    if not (gone := {fault.status for fault in check.faults if id(fault) in reasons}):
        return check
    faults = [
        replace(f, status="known", reason=reasons[id(f)]) if id(f) in reasons else f
        for f in check.faults
    ]
    failures = [replace(f, status="known") if f.status in gone else f for f in check.failures]
    decisive = worst(faults)
    return replace(
        check, status=decisive.status, reason=decisive.reason, faults=faults, failures=failures
    )


def add_entries(path: Path, deviations: list[Table], results: Results) -> None:
    old = path.read_bytes() if path.exists() else NEW_FILE
    document = tomlkit.parse(old.decode("utf-8-sig"))
    added, newline = "", "\r\n" if b"\r\n" in old else "\n"
    for name, tables in (("takes", _repin(document, results)), ("deviation", deviations)):
        key = _key(document, name)
        if isinstance(inline := document.get(key), tomlkit.items.Array):
            inline.extend(map(_inline, tables))
        else:
            added += "".join(_block(key, table) for table in tables)
    text = tomlkit.dumps(document)
    text += newline * (bool(added) and not text.endswith("\n")) + added
    if newline != "\n":
        text = re.sub(r"\r?\n", newline, text)
    tomllib.loads(text)  # never replace a good file with a bad one
    new = codecs.BOM_UTF8 * old.startswith(codecs.BOM_UTF8) + text.encode()
    if new != old or not path.exists():
        write_whole(path, new)


def _key(table: Any, name: str) -> str:
    return next((key for key in table if key.lower() == name), name)


def _repin(document: Any, results: Results) -> list[Table]:
    """Bring the document's pins up to date. Returns those that it does not have yet."""
    pinned, new = document.get(_key(document, "takes"), []), []
    names = [subject.name for subject in results.subjects]
    for subject in results.subjects:
        for device, found in subject.devices.items():
            own = (
                table
                for table in pinned
                if is_meant(str(table[_key(table, "subject")]).strip(), subject.name, names)
                and str(table.get(_key(table, "device"), "cpu")).strip().lower() == device
            )
            table = next(own, None)
            if table is None:
                new.append(table := {"subject": subject.name, "device": device})
            ranks = {k.lower(): list(v) for k, v in table.get(_key(table, "ranks"), {}).items()}
            # A narrowed run has not seen every dtype.
            ranks = {dtype: taken for dtype, taken in (ranks | found.ranks).items() if taken}
            checks = [check for check in results.checks_of(subject) if check.device == device]
            pins = {"ranks": _inline(ranks), "options": found.options, **_ways(table, checks)}
            for name, value in pins.items():
                if table.get(_key(table, name)) != value:
                    table[_key(table, name)] = value
    return new


def _ways(table: Any, checks: list[CheckResult]) -> Table:
    """By transformation, the ways that it takes: as this run has seen, or else as pinned."""
    ways = {}
    for under, own in grouped(checks, lambda check: check.execution.transformation).items():
        if seen := {way: refusal for check in own for way, refusal in check.takes.items()}:
            old = dict.fromkeys(map(str, table.get(_key(table, under), [])), "")
            ways[under] = [way for way, refusal in (old | seen).items() if not refusal]
    return ways


def _inline(table: Table) -> Any:
    inline = tomlkit.inline_table()
    inline.update({k: _array(v) if k == "also" else v for k, v in table.items()})
    return inline


def _array(tables: list[Table]) -> Any:
    array = tomlkit.array()
    array.extend(map(_inline, tables))
    return array


def _block(key: str, table: Table) -> str:
    values = {k: _array(v).multiline(True) if k == "also" else v for k, v in table.items()}
    return f"\n[[{key}]]\n{tomlkit.dumps(values)}"
