"""The part of the page above pytest-html's log."""

from collections import defaultdict
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import jinja2

from verification.report import tables, wording
from verification.results import Record, is_missing, worst

TEMPLATES = Path(__file__).parent / "templates"
# Every state has a sign and a word besides its colour.
SIGNS = {
    **dict.fromkeys(("passed", "conforms", "confirmed"), "✓"),
    **dict.fromkeys(("violated", "deviates", "refuted"), "✗"),
    **dict.fromkeys(("known", "inherited", "conforms_with_exceptions", "conditional"), "△"),
    **dict.fromkeys(("crashed", "error", "incomplete"), "!"),
    **dict.fromkeys(("not_applicable", "not_run", "not_measured"), "·"),
    "fixed": "↑",
}


@cache
def compile_templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"words": wording.words, "ratio": _ratio}
    for name in environment.list_templates(["html"]):
        environment.get_template(name)
    return environment


def claim_reference(catalogue: list[Record]) -> str:
    return compile_templates().get_template("claims.md").render(claims=catalogue).rstrip()


def render(results: Record) -> str:
    plots: Any = None
    if results["experiments"] or results["benchmarks"]:
        from verification.report import plots  # matplotlib is slow to import
    columns = list(dict.fromkeys((c["subject"], c["device"]) for c in results["checks"]))
    names = [subject["name"] for subject in results["subjects"]]
    columns.sort(key=lambda column: names.index(column[0]))
    cells = _cells(results["checks"])
    checked = {claim for _, claim, _ in cells}
    return (
        compile_templates()
        .get_template("page.html")
        .render(
            results=results,
            wording=wording,
            tables=tables,
            signs=SIGNS,
            plots=plots,
            columns=columns,
            cells=cells,
            claims={
                claim["name"]: claim for claim in results["claims"] if claim["name"] in checked
            },
            gaps={
                name: wording.gaps([c for c in results["checks"] if c["subject"] == name])
                for name in names
            },
            statements=[
                list(group) for _, group in groupby(results["statements"], lambda s: s["id"])
            ],
        )
    )


def _cells(checks: list[Record]) -> dict[tuple[str, str, str], Record]:
    """For each subject, claim and device: the worst over dtypes, and the checks to explain."""
    groups = defaultdict(list)
    for check in checks:
        groups[check["subject"], check["claim"], check["device"]].append(check)
    cells = {}
    for number, (key, group) in enumerate(groups.items()):
        decisive = worst(group)
        if decisive["status"] in ("passed", "not_applicable"):
            decisive = next(filter(is_missing, group), decisive)
        ratios = [check["ratio"] for check in group if check["ratio"] is not None]
        cells[key] = {
            "anchor": f"problem-{number}",
            "status": decisive["status"],
            "reason": decisive["reason"],
            "ratio": max(ratios, default=None),
            "problems": [
                c for c in group if c["status"] not in ("passed", "not_applicable", "not_run")
            ],
        }
    return cells


def _ratio(value: float | None) -> str:
    return (
        ""
        if value is None
        else "∞"
        if value >= 1e99
        else f"{value:.2g}".replace("e+0", "e").replace("e+", "e")
    )
