"""Entries that list cases by name, as release 0.1.0 wrote them, against today's faults.

Where a claim still has its cases, a failure is known if it is listed. The sweep and the claims
that took the place of hand-written lists have other cases. A fault that they find is known if
one of the listed cases is an instance of it.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

from verification.claims import CATALOGUE
from verification.engine.known.entries import Entry
from verification.engine.lab import Lab
from verification.engine.search import Lead, Source
from verification.harness.applicability import applicable
from verification.harness.claim import PLAIN, Claim
from verification.reference.cases import Case
from verification.reference.precision import HALF
from verification.reference.stages import DTYPE, NUMBERS, spoils
from verification.reference.sweep.factors import SIZES, Facts, Scenario, family_of
from verification.reference.sweep.names import case_named
from verification.reference.sweep.triggers import holds, names_in

# Words in the names of 0.1.0's cases, for what are factors now.
OLD_WORDS: dict[str, dict[str, Any]] = {
    "x=offset": {"x_offset": True},
    "dy=offset": {"dy_offset": True},
    **{f"x={name}": {"x_offset": True} for name in ("sliced", "cropped", "channel_slice")},
    **{f"dy={name}": {"dy_offset": True} for name in ("sliced", "cropped", "channel_slice")},
    **{
        f"state={layout} {vectors}": {field: layout}
        for layout in ("sliced", "offset")
        for vectors, field in (
            ("parameters", "parameter_layout"),
            ("statistics", "statistics_layout"),
        )
    },
    "two steps": {"backward": "accumulated"},
    "one graph twice": {"backward": "twice"},
    **{
        ",".join(needed): {"frozen": tuple({"input", "weight", "bias"} - set(needed))}
        for needed in (["input"], ["weight"], ["bias"], ["weight", "bias"], ["input", "weight"])
    },
}
OLD_LAYOUTS = (
    *("channels_last", "reversed", "transposed", "channels_first", "sliced", "cropped"),
    *("channel_slice", "expanded_batch", "expanded_last"),
)
UNSEEN_THEN = "history", "data", "autocast"  # the names did not tell of these


def covering(lab: Lab, claim: Claim, lead: Lead) -> Entry | None:
    entries = [entry for entry in lab.entries if not entry.signatures]
    listed = [_listing(entries, claim, source) for source in lead.sources] if entries else [None]
    if all(listed):
        return listed[0]
    unlisted = (
        [source for source, entry in zip(lead.sources, listed, strict=True) if not entry]
        if entries
        else []
    )
    missing = [source for source in unlisted if _was_checked_then(lab, claim, source)]
    if not entries or (missing and not _are_further_sizes(claim, lead, missing)):
        return None
    if lead.example.claim:
        own = (entry for entry in entries if entry.claim == claim.name)
        return next((entry for entry in own if entry.is_exact), None)
    instances = [
        (entry, facts)
        for entry in entries
        if entry.is_exact or all(s.scenario.dtype in entry.dtypes for s in unlisted)
        for facts in _instances(lab, entry, lead)
    ]
    return instances[0][0] if instances and not _has_spread(lead, instances) else None


def expecting(lab: Lab, claim: Claim, dtype: str, cases: Sequence[Case]) -> list[Entry]:
    """The entries by which one of these cases should have failed."""
    names = [case.name for case in cases]
    return [
        entry
        for entry in lab.entries
        if not entry.signatures
        and entry.claim == claim.name
        and dtype in entry.dtypes
        and (claim.cases is PLAIN or entry.concerns(names))
    ]


def _listing(entries: list[Entry], claim: Claim, source: Source) -> Entry | None:
    own = (e for e in entries if e.claim == claim.name and source.scenario.dtype in e.dtypes)
    return next((entry for entry in own if entry.lists(source.id, source.failure.kind)), None)


def _was_checked_then(lab: Lab, claim: Claim, source: Source) -> bool:
    """Then the file would list it, had it failed."""
    case, dtype = source.scenario.case, source.scenario.dtype
    # In any other dtype, only some of the cases were run.
    same_dtype = dtype == lab.dtypes[0] or (claim.level == "accuracy" and dtype in HALF)
    same_quantity = not claim.is_scenario or source.failure.quantity in (*NUMBERS, "forward")
    return case.data.kind != "tame" and same_dtype and same_quantity and not claim.random


def _are_further_sizes(claim: Claim, lead: Lead, missing: list[Source]) -> bool:
    """Since then the ladders of sizes have got tighter bounds, and the usual images."""
    if any(source.scenario.case.data.kind != "summable" for source in missing):
        return False
    is_about_size = not set(SIZES).isdisjoint(names_in(lead.trigger))
    are_few = 2 * len(missing) < len(lead.sources)
    return are_few and (claim.name == "any_image_size" or not is_about_size)


def _instances(lab: Lab, entry: Entry, lead: Lead) -> Iterator[Facts]:
    """The circumstances of those listed failures that the fault accounts for."""
    example, claim = lead.example, CATALOGUE.get(entry.claim)
    if claim is None or (
        claim.level == "accuracy" and example.level == "maths" and example.failure.kind != "raised"
    ):
        return
    trigger = [text for text in lead.trigger if family_of(names_in([text])[0]) not in UNSEEN_THEN]
    dtypes = [dtype for dtype in entry.dtypes if dtype in lab.dtypes]
    for case, quantity, kind in _listed(lab, entry, claim):
        if kind and (kind == "raised") != (example.failure.kind == "raised"):
            continue
        own = example.failure.quantity
        related = spoils(own, quantity) or fnmatchcase(own, quantity) or kind == "raised"
        # On hard data, a slip too small to show in the output can show in what follows from it.
        related |= "data" in names_in(lead.trigger) and spoils(quantity, own)
        if related or (
            own not in NUMBERS and (own != DTYPE or "dtype" in quantity) and own in claim.about
        ):
            scenarios = (Scenario(case, dtype).facts for dtype in dtypes)
            yield from (facts for facts in scenarios if holds(trigger, facts))


def _listed(lab: Lab, entry: Entry, claim: Claim) -> Iterator[tuple[Case, str, str]]:
    """Each case, the pattern of its quantity, and the kind of its failure."""
    today = list(claim.cases)
    if not entry.is_exact and not claim.sweeps:
        today += applicable(claim, lab.checker(lab.dtypes[0], claim.bound))[0]
    for kind, patterns in (entry.cases if entry.cases is not None else {"": ["*"]}).items():
        for pattern in patterns:
            name, _, quantity = (
                ("*", "", pattern) if claim.cases is PLAIN else pattern.partition(": ")
            )
            if "*" in name or "?" in name:
                matching = (
                    c
                    for c in today
                    if fnmatchcase(_as_named_then(c), name) or fnmatchcase(c.name, name)
                )
                yield from ((case, quantity or "*", kind) for case in matching)
            elif case := case_named(name):
                for words, changes in OLD_WORDS.items():
                    case = case.but(**changes) if f" {words} " in f"{name} " else case
                if claim.name == "input_layout_in_forward":  # which ran under no_grad then
                    yield case.but(grad_mode="no_grad"), quantity, kind
                needs_none = claim.name.startswith(("mode_", "untracked")) and "needs" not in name
                yield case.but(frozen=(*case.frozen, *["input"] * needs_none)), quantity, kind


def _as_named_then(case: Case) -> str:
    return case.but(frozen=()).name.replace("x_offset", "x=offset")


def _has_spread(lead: Lead, instances: list[tuple[Entry, Facts]]) -> bool:
    """Whether a fault of layout alone now strikes a layout that the file does not list."""
    names = set(names_in(lead.trigger)) - {"mode", "rank"}
    if names not in ({"x"}, {"dy"}):
        return False
    (name,) = names
    listed = {level for _, facts in instances for level in facts.levels[name]}
    plain = (
        s.scenario
        for s in lead.symptoms
        if min(s.scenario.case.shape) > 1 and s.scenario.case.rank == 4
    )
    failing = {scenario.facts.level(name) for scenario in plain}
    return bool(failing & set(OLD_LAYOUTS) - listed)
