"""Run a check's cases, and gather what fails into faults."""

from dataclasses import dataclass, field

from verification.engine.known.entries import Entry
from verification.engine.lab import Lab
from verification.engine.shrink import Shrinker
from verification.engine.symptom import Symptom
from verification.harness.claim import PLAIN, Claim
from verification.harness.score import Failure, Score
from verification.reference.cases import Case
from verification.reference.precision import ALL
from verification.reference.stages import DOWNSTREAM, NUMBERS, dwarfs, spoils
from verification.reference.sweep.factors import FACTORS, SIZES, Scenario
from verification.reference.sweep.triggers import Condition, condition, holds, in_order
from verification.results.records import Status

MOST_SHRINKS = 16  # in one check; a layer that fails at random would have no end of triggers


@dataclass(frozen=True)
class Source:
    """The comparison of the check itself that a symptom stands for."""

    scenario: Scenario
    failure: Failure
    id: str  # the case and the quantity


@dataclass(eq=False)
class Lead:
    """A fault, while the evidence for it is gathered."""

    example: Symptom
    trigger: list[str]
    status: Status = "violated"
    reason: str = ""
    entry: Entry | None = None
    reach: float | None = None
    symptoms: list[Symptom] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)

    def could_cause(self, symptom: Symptom) -> bool:
        own = self.example
        if own.scenario.case.under != symptom.scenario.case.under:
            return False
        if own.claim or symptom.claim:
            return own.claim is symptom.claim and own.failure.origin == symptom.failure.origin
        return (
            spoils(own.wrong, symptom.wrong)
            and own.failure.origin == symptom.failure.origin
            and own.level in ("maths", symptom.level)
            and (own.level != "maths" or not dwarfs(symptom.steady_size, self.reach))
        )

    def accounts_for(self, symptom: Symptom) -> bool:
        in_reach = symptom.claim is not None or holds(self.trigger, symptom.scenario.facts)
        return in_reach and self.could_cause(symptom)


class Search:
    def __init__(self, lab: Lab, claim: Claim) -> None:
        self.lab, self.claim = lab, claim
        self.leads: list[Lead] = []
        self.worst_ratio, self.shrinks = 0.0, 0

    def run(self, scenario: Scenario) -> None:
        if not self.claim.is_scenario:
            self._run_own_steps(scenario)
            return
        if self.claim.sweeps and self._is_lost_to_rounding(scenario):
            scenario = scenario.softened()
        leads = self._act_out(scenario)
        if not self.claim.sweeps:
            return
        # What failed may hide another fault, so go on, away from what is known of it.
        if any(lead.example.level != "maths" for lead in leads):
            leads = self._act_out(scenario := scenario.softened())
        hiding = [lead for lead in leads if lead.status != "inherited"]
        if hiding and (away := self._away_from(hiding, scenario)):
            self._act_out(away)

    def _is_lost_to_rounding(self, scenario: Scenario) -> bool:
        return any(
            lead.example.level == "accuracy"
            and lead.example.wrong in NUMBERS
            and len(lead.symptoms) > 40
            and holds(lead.trigger, scenario.facts)
            for lead in self.leads
        )

    def _away_from(self, leads: list[Lead], scenario: Scenario) -> Scenario | None:
        """The scenario with one condition of each trigger taken away, if that can be done."""
        start = scenario
        for lead in leads:
            for found in map(condition, reversed(lead.trigger)):
                if found.name in FACTORS.keys() - {"mode", "dtype", "rank", *SIZES}:
                    moved = FACTORS[found.name].put(scenario, FACTORS[found.name].levels[0])
                    if not found.holds(moved.facts):
                        scenario = moved
                        break
        return None if scenario is start else self.lab.fit(scenario)

    def _act_out(self, scenario: Scenario) -> list[Lead]:
        outcome = self.lab.outcome(scenario)
        self.worst_ratio = max(self.worst_ratio, outcome.worst_ratio)
        return [self._note(s, self._source(scenario, s.failure)) for s in outcome.symptoms]

    def _run_own_steps(self, scenario: Scenario) -> None:
        score = self.lab.score(scenario, self.claim)
        self.worst_ratio = max(self.worst_ratio, score.worst_ratio)
        for failure in score.failures.values():
            own = Symptom.of(scenario, failure, self.claim)
            self._note(self._plain_cause(own, score) or own, self._source(scenario, own.failure))

    def _source(self, scenario: Scenario, failure: Failure) -> Source:
        case = "" if self.claim.cases is PLAIN else f"{scenario.case.name}: "
        return Source(scenario, failure, case + failure.quantity)

    def _plain_cause(self, own: Symptom, score: Score) -> Symptom | None:
        """The same failure, or its cause, in one of the claim's calls made by itself."""
        failure = own.failure
        if self.lab.discovery.no_batch_norm:
            return None
        calls = [*reversed(score.calls[: failure.calls]), own.scenario.case]
        if self.claim.under:  # what it adds to a transformation is all in its own steps
            calls = [case.plain for case in calls]
        for case in list(dict.fromkeys(map(self._as_scenario, calls)))[:6]:
            scenario = self.lab.fit(Scenario(case, own.scenario.dtype, self.claim.bound))
            symptoms = self.lab.outcome(scenario).symptoms if scenario else []
            symptoms = sorted(symptoms, key=lambda symptom: symptom.wrong != own.wrong)
            if cause := next((s for s in symptoms if _leads_to(s.failure, failure)), None):
                return cause
        return None

    def _as_scenario(self, case: Case) -> Case:
        dtypes = tuple(name for name in case.dtypes if name in (self.claim.dtypes or case.dtypes))
        special = case.data.traits != ("ordinary",)
        return case.but(
            variant="",
            given=None,
            needs=(),
            fixed_rank=False,
            dtypes=dtypes if special else FACTORS["dtype"].levels,
        )

    def _note(self, symptom: Symptom, source: Source) -> Lead:
        lead = self._lead_for(symptom)
        if lead.entry and len(symptom.scenario.case.name) < len(lead.example.scenario.case.name):
            lead.example = symptom  # what is listed is not shrunk, so show its plainest case
        lead.symptoms.append(symptom)
        lead.sources.append(source)
        return lead

    def _lead_for(self, symptom: Symptom) -> Lead:
        if entry := self.lab.entry_for(symptom):
            return self._listed(symptom, entry, "known")
        if lead := self._unlisted(symptom, "violated"):
            return lead
        if not self.lab.is_inherited(symptom):
            return self._new(symptom, "violated")
        if entry := self.lab.inheritance.entry_for(symptom):
            return self._listed(symptom, entry, "inherited")
        return self._unlisted(symptom, "inherited") or self._new(symptom, "inherited")

    def _listed(self, symptom: Symptom, entry: Entry, status: Status) -> Lead:
        signature = entry.covering(symptom)
        trigger = list(signature.trigger) if signature else []
        for lead in self.leads:
            if (lead.entry, lead.status, lead.trigger) == (entry, status, trigger):
                return lead
        self.leads.append(Lead(symptom, trigger, status, entry.reason, entry))
        return self.leads[-1]

    def _unlisted(self, symptom: Symptom, status: Status) -> Lead | None:
        leads = (lead for lead in self.leads if lead.status == status and not lead.entry)
        return next((lead for lead in leads if lead.accounts_for(symptom)), None)

    def _new(self, symptom: Symptom, status: Status) -> Lead:
        lead = Lead(symptom, [], status, reach=symptom.failure.size)
        alike = [old for old in self.leads if old.status == status and not old.entry]
        if not symptom.claim and self.shrinks >= MOST_SHRINKS:
            lead = next((old for old in reversed(alike) if old.could_cause(symptom)), lead)
        elif not symptom.claim:
            self.shrinks += 1
            shrinker = Shrinker(self.lab, symptom)
            trigger = shrinker.trigger()
            lead = Lead(shrinker.symptom, trigger, status, reach=shrinker.reach)
            same = (
                old for old in alike if old.trigger == trigger and old.could_cause(lead.example)
            )
            if old := next(same, None):  # the data or the size had only made it look larger
                old.reach = max(old.reach or 0, symptom.failure.size or 0)
                lead = old
        if not symptom.claim and not holds(lead.trigger, symptom.scenario.facts):
            lead = self._widened(lead, symptom)
        if lead not in self.leads:
            self.leads.append(lead)
        return lead

    def _widened(self, lead: Lead, symptom: Symptom) -> Lead:
        """A trigger must hold wherever its fault was seen."""
        dtypes = next((c for c in map(condition, lead.trigger) if c.name == "dtype"), None)
        kept = [condition(text) for text in lead.trigger if holds([text], symptom.scenario.facts)]
        if dtypes and dtypes not in kept and dtypes.operator == "=":
            seen = {*dtypes.values, symptom.scenario.dtype}  # or it would excuse float32 too
            kept.append(Condition("dtype", "=", tuple(name for name in ALL if name in seen)))
        lead.trigger = in_order(kept)
        return lead


def _leads_to(cause: Failure, effect: Failure) -> bool:
    if "raised" in (cause.kind, effect.kind):
        return (cause.wrong, cause.origin) == (effect.wrong, effect.origin)
    downstream = effect.stage in DOWNSTREAM.get(cause.stage, ()) or spoils(
        cause.wrong, effect.wrong
    )
    return downstream and not dwarfs(effect.size, cause.size)
