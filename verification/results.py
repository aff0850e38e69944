"""A run's results as plain data: verdicts, the file and merging. See docs/results.md."""

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from verification.errors import UsageError
from verification.findings import findings_of

Record = dict[str, Any]
FORMAT = 1
FILE = "conformance.json"
# Worst first.
STATUSES = (
    *("violated", "error", "crashed", "inherited", "known"),
    *("fixed", "passed", "not_applicable", "not_run"),
)
EXIT_STATUS = {"deviates": 1, "incomplete": 3, "conforms_with_exceptions": 0, "conforms": 0}
CHECK_KEYS = {
    "subject",
    "claim",
    "level",
    "device",
    "dtype",
    "status",
    "ratio",
    "reason",
    "required",
}
MEASUREMENTS = ("experiments", "benchmarks")  # what other commands add to the same page


def blank() -> Record:
    return {
        "format": FORMAT,
        "verdict": "incomplete",
        "unfinished": None,
        "environment": {},
        "other_environments": [],
        "convention": "torch",
        "strict": False,
        **{key: [] for key in ("subjects", "statements", "checks", "claims", *MEASUREMENTS)},
    }


def fails_gate(check: Record, strict: bool) -> bool:
    return check["status"] == "violated" or (strict and check["status"] in ("fixed", "inherited"))


def is_missing(check: Record) -> bool:
    """It was asked for, and did not finish."""
    status = check["status"]
    return status in ("crashed", "error") or (status == "not_run" and check["required"])


def worst(checks: Iterable[Record]) -> Record:
    return min(checks, key=lambda check: STATUSES.index(check["status"]))


def verdict_of(checks: list[Record], strict: bool) -> str:
    statuses = {check["status"] for check in checks}
    if any(fails_gate(check, strict) for check in checks):
        return "deviates"
    if any(map(is_missing, checks)) or not statuses - {"not_applicable", "not_run"}:
        return "incomplete"
    return "conforms_with_exceptions" if statuses & {"known", "inherited"} else "conforms"


def concluded(results: Record) -> Record:
    """Fill in all that follows from the checks: counts, findings and verdicts."""
    for subject in results["subjects"]:
        checks = [check for check in results["checks"] if check["subject"] == subject["name"]]
        counts = Counter(check["status"] for check in checks)
        subject["counts"] = {status: counts[status] for status in STATUSES if counts[status]}
        subject["findings"] = findings_of(checks, results["claims"])
        subject["verdict"] = verdict_of(checks, results["strict"])
    verdicts = [subject["verdict"] for subject in results["subjects"]]
    if results["unfinished"] or not verdicts:
        verdicts.append("incomplete")
    results["verdict"] = min(verdicts, key=list(EXIT_STATUS).index)
    return results


def save(results: Record, path: Path) -> None:
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, allow_nan=False) + "\n")
    partial.replace(path)


def load(where: Path) -> Record:
    """The results in a folder or file. Verdicts are worked out afresh, never trusted."""
    path = where / FILE if where.is_dir() else where
    try:
        found = json.loads(path.read_bytes(), parse_constant=int)  # int refuses NaN
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise UsageError(f"{path} is cut off, or is not JSON: {error}") from error
    try:
        if type(found["format"]) is int and found["format"] > FORMAT and "checks" in found:
            raise UsageError(f"{path} has format {found['format']}; upgrade bnverify to read it")
        recorded = sum(sum(subject["counts"].values()) for subject in found["subjects"])
        if found["format"] != FORMAT or any(key not in found for key in blank()):
            raise KeyError("format")
        if not all(check.keys() >= CHECK_KEYS for check in found["checks"]):
            raise KeyError("checks")
        concluded(found)
        counted = sum(sum(subject["counts"].values()) for subject in found["subjects"])
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise UsageError(f"{path} is not a bnverify results file") from error
    if not recorded == counted == len(found["checks"]):
        raise UsageError(f"{path} is damaged: it holds {counted} of its {recorded} checks")
    return found


def merge(runs: list[Record]) -> Record:
    """One result for several runs. A check that ran replaces one that did not; the worst wins."""
    conventions = {run["convention"] for run in runs if run["checks"]}
    if len(conventions) > 1:
        raise UsageError(f"the runs want different conventions: {', '.join(sorted(conventions))}")
    merged = blank()
    merged["convention"] = conventions.pop() if conventions else "torch"
    merged["strict"] = any(run["strict"] for run in runs)

    def grouped(key: str, *fields: str) -> list[list[Record]]:
        groups: dict[Any, list[Record]] = {}
        for record in (record for run in runs for record in run[key]):
            groups.setdefault(tuple(record.get(name) for name in fields), []).append(record)
        return list(groups.values())

    for same in grouped("checks", "subject", "claim", "device", "dtype"):
        same.sort(key=lambda check: -(check["ratio"] or 0))
        merged["checks"].append(worst(same) | {"required": any(c["required"] for c in same)})
    for same in grouped("subjects", "name"):
        ranks = {dtype: ranks for subject in same for dtype, ranks in subject["ranks"].items()}
        telling = max(same, key=lambda subject: (bool(subject["driven"]), len(subject["findings"])))
        merged["subjects"].append(telling | {"ranks": ranks})
    merged["claims"] = [same[0] for same in grouped("claims", "name")]
    for same in grouped("statements", "id", "subject", "experiment"):
        merged["statements"].append(max(same, key=lambda s: s["outcome"] != "not_measured"))
    environments = [
        e for run in runs for e in (run["environment"], *run["other_environments"]) if e
    ]
    merged["environment"], *merged["other_environments"] = _distinct(environments) or [{}]
    for key in MEASUREMENTS:
        merged[key] = _distinct([record for run in runs for record in run[key]])
    # What a run with a plan left undone shows in its checks; without a plan only its reason does.
    gaps = any(map(is_missing, merged["checks"]))
    reasons = [
        run["unfinished"] for run in runs if run["unfinished"] and (gaps or not run["checks"])
    ]
    merged["unfinished"] = reasons[0] if reasons else None
    return concluded(merged)


def _distinct(records: list[Record]) -> list[Record]:
    return [record for index, record in enumerate(records) if record not in records[:index]]


def with_experiments(results: Record) -> list[Record]:
    """The statements, with those that an experiment settles in place of their blanks."""
    settled = {_statement_key(s): s for e in results["experiments"] for s in e["statements"]}
    measured = {s["id"] for s in settled.values()}
    kept = [
        s
        for s in results["statements"]
        if not s.get("experiment") and not (s["id"] in measured and s["outcome"] == "not_measured")
    ]
    return sorted([*kept, *settled.values()], key=lambda statement: statement["id"])


def _statement_key(statement: Record) -> tuple[Any, ...]:
    return statement["id"], statement["subject"], statement.get("experiment")
