"""The one place that decides which of a claim's cases a subject is given."""

from verification.harness.checker import Checker
from verification.harness.claim import Claim
from verification.reference.cases import Case
from verification.reference.precision import ALL
from verification.subjects.discover import features

LARGE = 100_000  # values; a larger case runs in the subject's first dtype only


def applicable(claim: Claim, checker: Checker) -> tuple[list[Case], str]:
    """The cases, smallest first, and what to tell a reader if there is none."""
    discovery = checker.discovery
    if discovery.no_batch_norm:
        return list(claim.cases), "it is not a BatchNorm"
    if lacking := [feature for feature in claim.needs if feature in discovery.lacks]:
        return [], discovery.lacks[lacking[0]]
    ranks, refusal = discovery.ranks(checker.precision)
    if not ranks:
        return [], f"it does not take {checker.precision.name}: {refusal}"
    reasons = {case: _why_not(claim, checker, case) for case in _taken(claim, checker, ranks)}
    why_none = next(filter(None, reasons.values()), "it takes none of the cases")
    return [case for case, reason in reasons.items() if not reason], why_none


def holds(claim: Claim, checker: Checker) -> bool:
    """Whether another claim passes, so that the running one can steer clear of its fault."""
    other = claim.checker(checker.discovery, checker.execution, checker.seed)
    score = claim.run(other, applicable(claim, other)[0][:2])
    return score.comparisons > 0 and not score.failures


def _why_not(claim: Claim, checker: Checker, case: Case) -> str:
    lacks = checker.discovery.lacks
    lacking = (lacks[feature] for feature in case.needs if feature in lacks)
    unmet = (rule.otherwise for rule in claim.provided if not rule.test(checker, case))
    return next(lacking, "") or next(unmet, "")


def _taken(claim: Claim, checker: Checker, ranks: list[int]) -> list[Case]:
    fitted = [
        _fitted(claim, checker, case, ranks)
        for case in claim.cases
        if checker.precision.name in case.dtypes
        and (case.rank in ranks or not case.fixed_rank)
        and (case.training or checker.has(features.EVAL))
        and ("strided" not in case.traits or checker.has(features.TORCH))
        and checker.has(*map(features.option, case.off))
    ]
    if checker.precision != checker.discovery.probe.precision:
        turn = ALL.index(checker.precision.name)
        fitted = [
            case
            for number, case in enumerate(fitted)
            if "float32" not in case.dtypes
            or (case.size <= LARGE and (number - turn) % claim.thin == 0)
        ] or fitted[:1]
    return sorted({case.name: case for case in fitted}.values(), key=lambda case: case.size)


def _fitted(claim: Claim, checker: Checker, case: Case, ranks: list[int]) -> Case:
    case = case.at_rank(min(ranks, key=lambda rank: abs(rank - case.rank)))
    for name in ("eps", "momentum"):
        option = features.option(name)
        # An option that the layer ignores is left to the claims about that option.
        varied = option in claim.needs or name not in checker.discovery.ignored
        if getattr(case, name) is not None and not (checker.has(option) and varied):
            case = case.but(**{name: None})
    return case
