"""Experiment and benchmark results as rows of text, for the terminal and the page alike."""

from collections import defaultdict
from statistics import mean

from verification.results import Record


def _grouped(records: list[Record], *keys: str) -> list[list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[str([record[key] for key in keys])].append(record)
    return list(groups.values())


def _number(values: list[float | None]) -> str:
    finite = [value for value in values if value is not None]
    return f"{mean(finite):.3f}" if len(finite) == len(values) else "NaN"


def experiment(record: Record) -> list[list[str]]:
    """Means over the seeds; the test accuracy as its range over the last five epochs."""
    rows = [
        [
            "norm",
            "loss, epoch 1",
            f"loss, epoch {record['epochs']}",
            "training accuracy",
            "test accuracy",
        ]
    ]
    for runs in _grouped(record["runs"], "subject"):
        cells = [
            _number([run[key][at] for run in runs])
            for key, at in (("loss", 0), ("loss", -1), ("accuracy", -1))
        ]
        tests = [value for run in runs for value in run["test_accuracy"][-5:]]
        rows.append([runs[0]["subject"], *cells, f"{min(tests):.2f} to {max(tests):.2f}"])
    return rows


def learnt(record: Record) -> list[list[str]]:
    """The first norm layer's gamma and beta, for the first seed."""
    rows = [["norm", "", *(f"channel {channel}" for channel in range(6))]]
    for run, *_ in _grouped(record["runs"], "subject"):
        for role, name in (("weight", "gamma"), ("bias", "beta")):
            if role in run:
                rows.append([run["subject"], name, *(_number([value]) for value in run[role])])
    return rows


def benchmark(record: Record) -> list[list[str]]:
    """torch's time, then each other subject's as a ratio to it; memory is in brackets."""
    others = [rows[0]["subject"] for rows in _grouped(record["rows"], "subject")][1:]
    table = [["shape", "layout", "operation", "torch, ms", *others]]
    for stock, *rest in _grouped(record["rows"], "shape", "layout", "operation"):
        cells = {row["subject"]: f"{row['ratio']:.2f}{_kept(row)}" for row in rest}
        where = ["x".join(map(str, stock["shape"])), stock["layout"], stock["operation"]]
        table.append(
            [
                *where,
                f"{stock['seconds'] * 1e3:.2f}{_kept(stock)}",
                *(cells.get(name, "") for name in others),
            ]
        )
    return table


def _kept(row: Record) -> str:
    return "" if row["kept_for_backward"] is None else f" [{row['kept_for_backward']:.1f}]"


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
