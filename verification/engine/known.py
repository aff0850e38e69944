"""Known-deviations files: read them, match failures against them, and add to them."""

import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from verification.common.errors import UsageError, did_you_mean
from verification.reference.precision import ALL
from verification.results.records import CheckResult

FORMAT = 1
KINDS = ("value", "not_finite", "raised")
KEYS = ("subject", "claim", "reason", "device", "dtype", "torch", "cases", "repeatable")
# Claims of release 0.1.0 that could not fail by themselves. Their entries match nothing.
RETIRED = ("differences_scale_alike", "eval_folds_into_a_convolution")


@dataclass(frozen=True)
class Entry:
    subject: str
    claim: str
    reason: str
    devices: Collection[str] | None  # None: every device
    dtypes: Collection[str]
    torch: SpecifierSet
    cases: Mapping[str, list[str]] | None  # patterns, by kind of failure; None covers all

    def applies(self, check: CheckResult, torch_version: str) -> bool:
        return (
            self.claim == check.claim
            and (self.devices is None or check.device in self.devices)
            and check.dtype in self.dtypes
            and has_version(self.torch, torch_version)
            and same_subject(self.subject, check.subject)
        )

    def concerns(self, case_names: Collection[str]) -> bool:
        """Whether it lists any of these cases. Not every dtype runs every case."""
        patterns = [pattern for listed in (self.cases or {}).values() for pattern in listed]
        cases = [pattern.partition(": ")[0] for pattern in patterns]
        return not cases or any(fnmatchcase(name, case) for name in case_names for case in cases)

    def covers(self, case: str, kind: str) -> bool:
        if self.cases is None:
            return True
        patterns = self.cases.get(kind, [])
        return case in patterns or any(fnmatchcase(case, pattern) for pattern in patterns)


def has_version(versions: SpecifierSet, version: str) -> bool:
    return Version(version).base_version in versions


def covering(entries: list[Entry], case: str, kind: str) -> Entry | None:
    return next((entry for entry in entries if entry.covers(case, kind)), None)


def same_subject(first: str, second: str) -> bool:
    """`models/bn.py:BN` on the command line is `models.bn:BN`, or `bn:BN`, to a test suite."""
    short, long = sorted((_parts(first), _parts(second)), key=len)
    return first == second or (len(short) > 1 and long[-len(short) :] == short)


def _parts(name: str) -> list[str]:
    where, _, attribute = name.rpartition(":")
    return [*filter(None, re.split(r"[./\\]", where.removesuffix(".py"))), attribute]


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error


def load(path: Path, claims: Collection[str]) -> list[Entry]:
    try:
        document = lowered(tomllib.loads(read_text(path)), ("format", "deviation"))
        if document.get("format", FORMAT) != FORMAT:
            raise ValueError(
                f"it has format {document['format']!r}; this bnverify reads the number {FORMAT}"
            )
        tables = document.get("deviation", [])
        if not isinstance(tables, list):
            raise ValueError("write each entry under [[deviation]], with double brackets")
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from error
    entries = []
    for number, table in enumerate(tables, 1):
        try:
            entries.append(_entry(lowered(table, KEYS), claims))
        except (ValueError, InvalidSpecifier) as error:
            raise UsageError(f"{path}, deviation {number}: {error}") from error
    return entries


def _entry(table: dict[str, Any], claims: Collection[str]) -> Entry:
    for key in KEYS[:3]:
        if not isinstance(table.get(key), str) or not table[key].strip():
            raise ValueError(f"it needs a {key}, as text")
    devices = [name.strip().lower() for name in _texts("device", table.get("device", []))]
    cases = lowered(table["cases"], KINDS) if "cases" in table else None
    return Entry(
        table["subject"].strip(),
        _choice("claim", table["claim"], [*claims, *RETIRED]),
        " ".join(table["reason"].split()),
        devices if "device" in table else None,
        [_choice("dtype", name, ALL) for name in _texts("dtype", table.get("dtype", ALL))],
        SpecifierSet(str(table.get("torch", ""))),
        cases and {kind: _texts("cases", patterns) for kind, patterns in cases.items()},
    )


def lowered(table: Any, keys: Collection[str]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ValueError(f"expected a table with keys among {', '.join(keys)}, not {table!r}")
    return {_choice("key", key, keys): value for key, value in table.items()}


def _texts(key: str, value: Any) -> list[str]:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str) for item in values):
        raise ValueError(f"{key} must be text, or a list of texts")
    return values


def _choice(what: str, word: str, choices: Collection[str]) -> str:
    if (clean := word.strip().lower()) not in choices:
        raise ValueError(f"there is no {what} {word!r}{did_you_mean(clean, choices, cutoff=0)}")
    return clean
