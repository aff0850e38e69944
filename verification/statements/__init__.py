"""The tutorial's statements, measured on a subject. The outcomes stand outside the gate."""

import inspect
from typing import Any

from verification.errors import describe
from verification.statements.example import NOT_MEASURED, Example, Result, shown
from verification.statements.measures import STATEMENTS, Measure
from verification.subjects.profile import Profile


def measure_all(profile: Profile) -> list[dict[str, Any]]:
    example, records = Example(profile), []
    for number, (measure, needs) in STATEMENTS.items():
        outcome, predicted, measured, note = _result(example, measure, needs)
        records.append(
            {
                "id": number,
                "statement": " ".join((inspect.getdoc(measure) or "").split()),
                "subject": profile.subject.name,
                "outcome": outcome,
                "predicted": shown(predicted),
                "measured": shown(measured),
                "note": note,
            }
        )
    return records


def _result(example: Example, measure: Measure, needs: tuple[str, ...]) -> Result:
    lacks = example.profile.lacks
    if reason := next((lacks[need] for need in needs if need in lacks), ""):
        return NOT_MEASURED, "", "", reason
    try:
        return measure(example)
    except (Exception, SystemExit) as error:  # the claims report a broken layer
        return NOT_MEASURED, "", "", describe(error)
