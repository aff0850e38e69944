"""Gather the faults of a subject's checks into groups, one for each cause."""

from dataclasses import dataclass

from verification.reference.precision import HALF
from verification.reference.stages import (
    DOWNSTREAM,
    FOREIGN_ORIGIN,
    GRADIENTS,
    GRAPH,
    NUMBERS,
    dwarfs,
    spoils,
)
from verification.reference.sweep.factors import FACTORS, SIZES, family_of
from verification.reference.sweep.triggers import condition, holds, names_in
from verification.reference.transformations import PLAIN_CALL, PROCESSES
from verification.results.records import CheckResult, ClaimInfo, Fault

RELATED = {factor.family for factor in FACTORS.values()} | {"data", "eps", "momentum"}


@dataclass(frozen=True, eq=False)
class Sighting:
    """A fault, and the check that met it."""

    fault: Fault
    check: CheckResult
    claim: ClaimInfo


def causes(checks: list[CheckResult], catalogue: list[ClaimInfo]) -> list[list[Sighting]]:
    """The first sighting of each group is the one that tells its cause."""
    claims = {claim.name: claim for claim in catalogue}
    position = {name: index for index, name in enumerate(claims)}
    sightings = [Sighting(f, check, claims[check.claim]) for check in checks for f in check.faults]

    def telling(sighting: Sighting) -> tuple[object, ...]:
        fault = sighting.fault
        order = NUMBERS.index(fault.wrong[0]) if fault.wrong[0] in NUMBERS else -1
        listed = fault.status in ("known", "inherited")  # then its example was not shrunk
        plainest = (order < 0, len(fault.case)) if listed else ()
        evidence = plainest, fault.level != "maths", order, len(fault.trigger)
        sweeping = fault.own_steps and not DOWNSTREAM.keys().isdisjoint(sighting.claim.explains)
        return (
            not sweeping,
            fault.own_steps,
            () if fault.own_steps else evidence,
            position[sighting.claim.name],
        )

    groups: list[list[Sighting]] = []
    for sighting in sorted(sightings, key=telling):
        if (group := _group_for(sighting, groups)) is None:
            groups.append([sighting])
        else:
            group.append(sighting)
    for effect in list(groups):  # a cause can also come after its effect
        if cause := _group_for(effect[0], [group for group in groups if group is not effect]):
            cause += effect
            groups.remove(effect)
    return groups


def _group_for(sighting: Sighting, groups: list[list[Sighting]]) -> list[Sighting] | None:
    return next((group for group in groups if any(_explains(s, sighting) for s in group)), None)


def _explains(cause: Sighting, effect: Sighting) -> bool:
    first, second = cause.fault, effect.fault
    if (first.status, first.reason) != (second.status, second.reason):
        return False  # a known deviation must not swallow a new one
    if first.status in ("known", "inherited"):
        return True
    if under(first) or under(second):
        return _explains_transformed(cause, effect)
    told = {
        f.wrong[0] if f.origin == FOREIGN_ORIGIN else f.wrong[0].split()[-1]
        for f in (first, second)
    }
    if first.origin and first.origin == second.origin and len(told) == 1:  # the same exception
        return True
    if first.own_steps:
        same_claim = (
            second.own_steps and cause.claim is effect.claim and first.origin == second.origin
        )
        return same_claim or not _names(effect).isdisjoint(cause.claim.explains)
    if second.own_steps:
        if first.kind == "raised" and (second.kind == "not_finite" or _raise_apart(first, second)):
            return False
        its_subject = not set(cause.claim.about).isdisjoint(names_in(first.trigger))
        named = not {effect.claim.name, effect.claim.topic}.isdisjoint(cause.claim.explains)
        return (its_subject and named) or _shows_in_the_steps(first, effect)
    if first.wrong[0] == "input" and holds(first.trigger, second.facts):
        return True  # writing to an expanded input raises
    if "raised" in (first.kind, second.kind) and first.wrong[0] != second.wrong[0]:
        return False
    return not first.origin and _is_the_same_slip(first, second)


def under(fault: Fault) -> str:
    """The transformation that it needs, if it needs one."""
    return fault.facts.levels.get("under", (PLAIN_CALL,))[0].replace(PLAIN_CALL, "")


def _explains_transformed(cause: Sighting, effect: Sighting) -> bool:
    first, second = cause.fault, effect.fault
    if first.own_steps:
        names = {effect.claim.name, *["transformed"] * (under(second) in cause.claim.under)}
        is_same = second.own_steps and cause.claim is effect.claim
        is_alike = is_same and (under(first) == under(second) or first.wrong[0] == second.wrong[0])
        return is_alike or (not is_same and not names.isdisjoint(cause.claim.explains))
    if not (under(first) and under(second)) or first.level not in ("maths", second.level):
        return False
    if under(first) != under(second):  # two tools trip over the same thing
        return first.wrong[0] == second.wrong[0] and PROCESSES not in (under(first), under(second))
    if second.own_steps:
        return second.stage in DOWNSTREAM.get(first.stage, ()) and second.level == "maths"
    within = holds(first.trigger, second.facts) or first.wrong[0] == second.wrong[0]
    return within and spoils(first.wrong[0], second.wrong[0])


def _raise_apart(first: Fault, second: Fault) -> bool:
    return second.origin not in ("", FOREIGN_ORIGIN, first.origin)


def _names(sighting: Sighting) -> set[str]:
    """What a claim's `explains` may call this fault."""
    fault = sighting.fault
    if fault.own_steps:
        return {sighting.claim.name, sighting.claim.topic, fault.stage}
    conditions = [condition(text) for text in fault.trigger]
    data = (trait for found in conditions if found.name == "data" for trait in found.values)
    return {fault.stage, " ".join(fault.wrong[0].split()[:2]), *names_in(fault.trigger), *data}


def _shows_in_the_steps(cause: Fault, effect: Sighting) -> bool:
    """A claim's own steps include other modes and earlier calls than its case names."""
    fault = effect.fault
    if cause.wrong[0] in effect.claim.about:
        return True
    if fault.origin not in ("", FOREIGN_ORIGIN) or (cause.level != "maths" and fault.size):
        return False
    spoilt = fault.stage != GRAPH and spoils(cause.wrong[0], fault.wrong[0])
    if not (spoilt or fault.stage in DOWNSTREAM.get(cause.stage, ())):
        return False
    if effect.claim.level == "convention":  # where nothing fits, the measuring met the fault
        return cause.level == "maths"
    families = set(map(_family, cause.trigger))
    named = [text for text in cause.trigger if _family(text) not in ("history", "data", "mode")]
    return holds(named, fault.facts) and (
        "history" in families or not dwarfs(fault.reach, cause.reach)
    )


def _is_the_same_slip(first: Fault, second: Fault) -> bool:
    if first.level == second.level == "accuracy" and {first.wrong[0], second.wrong[0]} <= {
        *NUMBERS
    }:
        return _rounds_alike(first, second)
    # Which gradient goes wrong first can depend on the mode, since in training some cancel.
    special = {text for text in first.trigger if _family(text) != "mode"}
    in_backward = all(fault.wrong[0] in GRADIENTS for fault in (first, second))
    if in_backward and special and special == {t for t in second.trigger if _family(t) != "mode"}:
        return True
    if first.wrong[0] == second.wrong[0] and _differ_in_size_alone(first, second):
        return True  # one rule about sizes seldom takes in all that fails
    if first.level not in ("maths", second.level) or not spoils(first.wrong[0], second.wrong[0]):
        return False
    if refines(second, first):
        return not dwarfs(second.reach, first.reach) or _only_amplified(first, second)
    # One slip often answers to either of two related conditions, such as two layouts.
    own, other = (
        {_family(text) for text in a.trigger if not holds([text], b.facts)}
        for a, b in ((first, second), (second, first))
    )
    related = own & other and own - {"size"} == other - {"size"} and len(own - {"size"}) <= 1
    return first.wrong[0] == second.wrong[0] and bool(related) and own <= RELATED


def _differ_in_size_alone(first: Fault, second: Fault) -> bool:
    sized = [{text for text in f.trigger if condition(text).name in SIZES} for f in (first, second)]
    if not all(sized):
        return False
    if set(first.trigger) ^ set(second.trigger) <= sized[0] | sized[1]:
        return True
    # The last axis has another name in another rank.
    own, other = (
        [text for text in f.trigger if condition(text).name not in (*SIZES, "rank", "dtype")]
        for f in (first, second)
    )
    return bool(own) and names_in(own) == names_in(other) and holds(own, second.facts)


def refines(narrow: Fault, wide: Fault) -> bool:
    """Whether each condition of the wide fault holds for the other, or shares a level with its."""
    own = {found.name: found for found in map(condition, narrow.trigger) if found.operator == "="}
    return all(
        found.holds(narrow.facts)
        or (
            found.name in own.keys() - {*SIZES}
            and any(found.admits((v,)) for v in own[found.name].values)
        )
        for found in map(condition, wide.trigger)
    )


def _only_amplified(first: Fault, second: Fault) -> bool:
    """Other data, or another degree of the same condition, makes the same error larger."""
    further = {_family(text) for text in second.trigger if text not in first.trigger}
    return (
        further <= {"data", *map(_family, first.trigger)} - {"mode"} and second.kind == first.kind
    )


def _rounds_alike(first: Fault, second: Fault) -> bool:
    """Poor arithmetic shows on many kinds of data, and in every result."""
    in_half, other_in_half = (fault.facts.level("dtype") in HALF for fault in (first, second))
    loose = ("data", "mode", "size") if in_half else ("data", "mode", "size", "dtype")
    named = [text for text in first.trigger if _family(text) not in loose]
    on_hard_data = all("data" in names_in(fault.trigger) for fault in (first, second))
    return holds(named, second.facts) and (
        in_half == other_in_half or (on_hard_data and not in_half)
    )


def _family(text: str) -> str:
    name = condition(text).name
    return family_of(name) or name
