"""The [[deviation]] tables of a known-deviations file, and the failures that they cover."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from verification.common.errors import UsageError
from verification.engine.known.document import choice, is_of_a_model, lowered, tables_in
from verification.engine.symptom import Symptom
from verification.reference.precision import ALL
from verification.reference.sweep.triggers import condition, holds, names_in
from verification.reference.transformations import TRANSFORMATIONS
from verification.results.request import LEVELS

KINDS = ("value", "not_finite", "raised")
SIGNATURE_KEYS = ("claim", "trigger", "wrong", "size", "level")
KEYS = (
    *(
        "subject",
        "reason",
        "device",
        "dtype",
        "torch",
        *SIGNATURE_KEYS,
        "also",
        "found_by",
        "inherited",
    ),
    *("cases", "repeatable"),
)
# Claims of release 0.1.0 that could not fail by themselves. Their entries match nothing.
RETIRED = ("differences_scale_alike", "eval_folds_into_a_convolution")
# How many times its listed size an error may be. It varies more from seed to seed where it rests
# on a claim's few cases, or is as large as the values.
GROWTH, LOOSE_GROWTH, GROSS_SIZE = 4, 10, 0.5


@dataclass(frozen=True)
class Signature:
    """A fault, as an entry holds it."""

    claim: str  # empty if a plain scenario shows it, and so many claims may
    trigger: tuple[str, ...]
    wrong: tuple[str, ...]
    size: float | None
    level: str

    def covers(self, symptom: Symptom) -> bool:
        if self.claim != (symptom.claim.name if symptom.claim else ""):
            return False
        if symptom.scenario.case.under and "under" not in names_in(self.trigger):
            return False
        if not self.claim and self.level not in ("maths", symptom.level):
            return False
        named = (symptom.claim and symptom.claim.random) or any(
            fnmatchcase(symptom.wrong.lower(), pattern.lower()) or symptom.wrong == pattern
            for pattern in self.wrong
        )
        return named and holds(self.trigger, symptom.scenario.facts) and self._allows(symptom)

    def _allows(self, symptom: Symptom) -> bool:
        if self.size is None or symptom.steady_size is None:
            return True
        loose = self.claim or self.size >= GROSS_SIZE
        return symptom.steady_size <= self.size * (LOOSE_GROWTH if loose else GROWTH)


@dataclass(frozen=True, eq=False)
class Entry:
    subject: str
    claim: str
    reason: str
    devices: Collection[str] | None  # None: every device
    dtypes: Collection[str]
    torch: SpecifierSet
    signatures: tuple[Signature, ...]  # none in an entry that goes by claim and cases
    found_by: tuple[str, ...]  # the claim, dtype and transformation that show if it is fixed
    inherited: bool  # it covers a failure only while that is torch's
    cases: Mapping[str, list[str]] | None  # patterns, by kind of failure; None covers all

    def holds_on(self, device: str, torch_version: str) -> bool:
        return (self.devices is None or device in self.devices) and has_version(
            self.torch, torch_version
        )

    def covering(self, symptom: Symptom) -> Signature | None:
        signatures = self.signatures if symptom.scenario.dtype in self.dtypes else ()
        return next((signature for signature in signatures if signature.covers(symptom)), None)

    @property
    def patterns(self) -> list[str]:
        return [pattern for listed in (self.cases or {}).values() for pattern in listed]

    @property
    def is_exact(self) -> bool:
        """Whether it names its cases one by one, as --accept did."""
        return bool(self.patterns) and not any("*" in p or "?" in p for p in self.patterns)

    def concerns(self, case_names: Collection[str]) -> bool:
        cases = [pattern.partition(": ")[0] for pattern in self.patterns]
        return not cases or any(fnmatchcase(name, case) for name in case_names for case in cases)

    def lists(self, failure: str, kind: str) -> bool:
        if self.cases is None:
            return True
        patterns = self.cases.get(kind, [])
        # Release 0.1.0 listed a variant without its details.
        return not {failure, failure.partition("=")[0]}.isdisjoint(patterns) or any(
            fnmatchcase(failure, p) for p in patterns if "*" in p or "?" in p or "[" in p
        )


def has_version(versions: SpecifierSet, version: str) -> bool:
    return Version(version).base_version in versions


def load(path: Path, claims: Collection[str]) -> list[Entry]:
    entries = []
    for number, table in enumerate(tables_in(path, "deviation"), 1):
        try:
            if not is_of_a_model(table):
                entries.append(_entry(lowered(table, KEYS), [*claims, *RETIRED]))
        except (ValueError, InvalidSpecifier) as error:
            raise UsageError(f"{path}, deviation {number}: {error}") from error
    return entries


def _entry(table: dict[str, Any], claims: Collection[str]) -> Entry:
    by_trigger = bool(table.keys() & {"trigger", "wrong", "size", "also"})
    for key in ("subject", "reason") if by_trigger else ("subject", "claim", "reason"):
        if not isinstance(table.get(key), str) or not table[key].strip():
            raise ValueError(f"it needs a {key}, as text")
    if by_trigger and "cases" in table:
        raise ValueError("it has both a trigger and cases; keep one of them")
    also = table.get("also", [])
    tables = [
        table,
        *(lowered(t, SIGNATURE_KEYS) for t in (also if isinstance(also, list) else [also])),
    ]
    devices = [name.strip().lower() for name in _texts("device", table.get("device", []))]
    cases = lowered(table["cases"], KINDS) if "cases" in table else None
    check, _, under = _texts("found_by", table.get("found_by", ""))[0].partition(" under ")
    claim, _, dtype = check.partition(" in ")
    under = under and choice("transformation", under, TRANSFORMATIONS)
    return Entry(
        subject=table["subject"].strip(),
        claim="" if by_trigger else choice("claim", table["claim"], claims),
        reason=" ".join(table["reason"].split()),
        devices=devices if "device" in table else None,
        dtypes=[choice("dtype", name, ALL) for name in _texts("dtype", table.get("dtype", ALL))],
        torch=SpecifierSet(str(table.get("torch", ""))),
        signatures=tuple(_signature(t, claims) for t in tables) if by_trigger else (),
        found_by=(choice("claim", claim, claims), choice("dtype", dtype, ALL), under)
        if claim
        else (),
        inherited=table.get("inherited") is True,
        cases=cases and {kind: _texts("cases", patterns) for kind, patterns in cases.items()},
    )


def _signature(table: dict[str, Any], claims: Collection[str]) -> Signature:
    if "wrong" not in table:
        raise ValueError('it needs to say what is wrong, such as wrong = ["output"]')
    size = table.get("size")
    if size is not None and not (type(size) in (int, float) and size > 0):
        raise ValueError(f"size must be a positive number, not {size!r}")
    return Signature(
        claim=choice("claim", table["claim"], claims) if "claim" in table else "",
        trigger=tuple(str(condition(text)) for text in _texts("trigger", table.get("trigger", []))),
        wrong=tuple(text.strip() for text in _texts("wrong", table["wrong"])),
        size=size,
        level=choice("level", table.get("level", "maths"), LEVELS),
    )


def _texts(key: str, value: Any) -> list[str]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in values):
        raise ValueError(f"{key} must be text, or a list of texts")
    return values
