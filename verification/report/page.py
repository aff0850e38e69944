"""The part of the page above pytest-html's log."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from verification.common.grouping import distinct, grouped
from verification.report import tables, wording
from verification.results.records import (
    CheckResult,
    ClaimInfo,
    Results,
    Status,
)
from verification.results.verdicts import is_missing, worst

TEMPLATES = Path(__file__).parent / "templates"
# Every state has a sign and a word besides its colour.
SIGNS = {
    **dict.fromkeys(("passed", "conforms", "confirmed"), "✓"),
    **dict.fromkeys(("violated", "deviates", "refuted"), "✗"),
    **dict.fromkeys(
        ("known", "inherited", "unreviewed", "conforms_with_exceptions", "conditional"), "△"
    ),
    **dict.fromkeys(("crashed", "error", "incomplete"), "!"),
    **dict.fromkeys(("not_applicable", "not_run", "not_measured"), "·"),
    "fixed": "↑",
    "advice": "·",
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


def claim_reference(catalogue: list[ClaimInfo]) -> str:
    return compile_templates().get_template("claims.md").render(claims=catalogue).rstrip()


def fragment(results: Results) -> str:
    """The verdicts and findings, for a notebook."""
    template = compile_templates().get_template("fragment.html")
    return template.render(results=results, wording=wording, signs=SIGNS)


def _statement_columns(results: Results) -> dict[str, list[str]]:
    """For each subject its devices, with one column for those that are not here."""
    absent = results.scope.absent[:1] if results.scope else []
    own = grouped((s for s in results.statements if not s.experiment), lambda s: s.subject)
    return {name: distinct([*(s.device for s in own[name]), *absent]) for name in own}


def render(results: Results) -> str:
    plots: Any = None
    if results.experiments or results.benchmarks or results.audits:
        from verification.report import plots  # matplotlib is slow to import
    columns = list(dict.fromkeys((c.subject, c.device) for c in results.checks))
    names = [subject.name for subject in results.subjects]
    columns.sort(key=lambda column: names.index(column[0]))
    cells = _cells(results.checks)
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
            claims={claim.name: claim for claim in results.claims if claim.name in checked},
            statements=grouped(results.statements, lambda statement: statement.id),
            statement_columns=_statement_columns(results),
        )
    )


@dataclass(frozen=True)
class Cell:
    """A claim on one subject and device: the worst over dtypes, and the checks to explain."""

    anchor: str
    status: Status
    reason: str
    ratio: float | None
    problems: list[CheckResult]


def _cells(checks: list[CheckResult]) -> dict[tuple[str, str, str], Cell]:
    groups = grouped(checks, lambda check: (check.subject, check.claim, check.device))
    return {key: _cell(number, group) for number, (key, group) in enumerate(groups.items())}


def _cell(number: int, checks: list[CheckResult]) -> Cell:
    decisive = worst(checks)
    if decisive.status in ("passed", "not_applicable"):
        decisive = next(filter(is_missing, checks), decisive)
    ratio = max((check.ratio for check in checks if check.ratio is not None), default=None)
    problems = [c for c in checks if c.status not in ("passed", "not_applicable", "not_run")]
    return Cell(f"problem-{number}", decisive.status, decisive.reason, ratio, problems)


def _ratio(value: float | None) -> str:
    return (
        ""
        if value is None
        else "∞"
        if value >= 1e99
        else f"{value:.2g}".replace("e+0", "e").replace("e+", "e")
    )
