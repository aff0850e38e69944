"""The tutorial's statements, measured on a subject. The outcomes stand outside the gate."""

import inspect

from verification.claims.tutorial import STATEMENTS, Measure
from verification.common.errors import describe
from verification.harness.example import NOT_MEASURED, Example, Result, shown
from verification.results.records import StatementResult
from verification.subjects.discover.discovery import Discovery


def measure_all(discovery: Discovery) -> list[StatementResult]:
    example, records = Example(discovery), []
    for number, (measure, needs) in STATEMENTS.items():
        outcome, predicted, measured, note = _result(example, measure, needs)
        text = " ".join((inspect.getdoc(measure) or "").split())
        name = str(discovery.subject.name)
        records.append(
            StatementResult(number, text, name, outcome, shown(predicted), shown(measured), note)
        )
    return records


def _result(example: Example, measure: Measure, needs: tuple[str, ...]) -> Result:
    lacks = example.discovery.lacks
    if reason := next((lacks[need] for need in needs if need in lacks), ""):
        return NOT_MEASURED, "", "", reason
    try:
        return measure(example)
    except (Exception, SystemExit) as error:  # the claims report a broken layer
        return NOT_MEASURED, "", "", describe(error)
