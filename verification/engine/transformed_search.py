"""The search under a transformation, where each case is too dear for the usual shrinking."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from verification.engine import transformed
from verification.engine.lab import Lab
from verification.engine.search import Lead, Search, Source
from verification.engine.symptom import Symptom
from verification.harness.claim import Claim
from verification.harness.score import Failure
from verification.reference.precision import PRECISIONS
from verification.reference.stages import CAPABILITIES, COUNTER, DTYPE, dwarfs
from verification.reference.sweep.factors import FACTORS, Scenario, in_rank
from verification.reference.sweep.triggers import Condition, in_order
from verification.reference.transformations import TRANSFORMATIONS, WAYS
from verification.results.execution import Execution
from verification.results.records import Status

MOST_SHRINKS = 6


class TransformedSearch(Search):
    def __init__(
        self,
        lab: Lab,
        claim: Claim,
        execution: Execution,
        ways: tuple[str, ...],
        pinned: Collection[str],
    ) -> None:
        super().__init__(lab, claim)
        self.execution, self.ways, self.pinned = execution, ways, pinned
        self.takes: dict[str, str] = {}  # for each way and mode: its refusal, if there was one
        self.refused: list[str] = []  # one reason for each case

    def run(self, scenario: Scenario) -> None:
        if self.claim.is_scenario:
            self._act_out(scenario)
        else:
            self._run_own_steps(scenario)
        refusal = self.lab.refusals.get((scenario, self.claim.body), "")
        self.refused += [refusal] * bool(refusal)
        if (self.claim.sweeps or "func" in self.claim.under) and not self._conditions(scenario):
            self._record(scenario, refusal)

    def _record(self, scenario: Scenario, refusal: str) -> None:
        case = scenario.case
        mode = scenario.facts.level("mode")
        self.takes[f"{case.way} {mode}"] = refusal
        if refusal and f"{case.way} {mode}" in self.pinned:
            where = f"{TRANSFORMATIONS[case.under].words} {WAYS[case.way]} in {mode}"
            failure = Failure(CAPABILITIES, "value", "", f"it no longer runs {where}: {refusal}")
            symptom = Symptom(scenario, failure)
            lead = next((old for old in self.leads if old.example.wrong == CAPABILITIES), None)
            if lead is None:
                self.leads.append(lead := Lead(symptom, [f"under={case.under}"]))
            lead.symptoms.append(symptom)
            lead.sources.append(self._source(scenario, failure))

    def _note(self, symptom: Symptom, source: Source) -> Lead:
        return super()._note(self._in_a_plain_call(symptom) or symptom, source)

    def _in_a_plain_call(self, symptom: Symptom) -> Symptom | None:
        """The same failure, if the transformation has no part in it."""
        if symptom.claim:
            return None
        scenario = replace(symptom.scenario, case=symptom.scenario.case.plain)
        if symptom.wrong in (DTYPE, COUNTER):  # a plain call has these judged with its accuracy
            scenario = replace(scenario, bound="accuracy")
        for plain in self.lab.outcome(scenario).symptoms:
            if plain.wrong == symptom.wrong and not dwarfs(
                symptom.failure.size, plain.failure.size
            ):
                return plain
        return None

    def _new(self, symptom: Symptom, status: Status) -> Lead:
        if symptom.claim or not symptom.scenario.case.under:
            return super()._new(symptom, status)
        if self.shrinks < MOST_SHRINKS:
            self.shrinks += 1
            symptom = self._shrunk(symptom)
        trigger = [*self._conditions(symptom.scenario), *self._routes(symptom)]
        self.leads.append(Lead(symptom, in_order(trigger), status, reach=symptom.failure.size))
        return self.leads[-1]

    def _plain(self, scenario: Scenario) -> Scenario:
        case, dtype = scenario.case, self.lab.dtypes[0]
        ranks = self.lab.discovery.ranks(PRECISIONS[dtype])[0]
        rank = transformed.nearest_rank(4, ranks)
        plain = Scenario(
            transformed.plain_under(self.execution, case.way, rank, case.training), dtype
        )
        return self.lab.fit(plain) or plain

    def _conditions(self, scenario: Scenario) -> list[Condition]:
        """What sets it apart from the plain case of its way and mode."""
        own, plain = scenario.facts, self._plain(scenario)
        names = [name for name in FACTORS if own.level(name) != plain.facts.level(name)]
        found = [Condition(name, "=", (own.level(name),)) for name in names]
        usual = Scenario(plain.case.but(shape=in_rank(plain.case.shape, scenario.case.rank)), "")
        for size in ("N", "C", "image"):
            if own.sizes[size] != usual.facts.sizes[size]:
                found.append(Condition(size, "=", (str(own.sizes[size]),)))
        if scenario.bound != "maths" and "ordinary" not in own.levels["data"]:
            found.append(Condition("data", "=", own.levels["data"]))
        return found

    def _shrunk(self, symptom: Symptom) -> Symptom:
        if symptom.scenario.bound != "maths":
            symptom = self._again(symptom, symptom.scenario.softened()) or symptom
        if plain := self._again(symptom, self._plain(symptom.scenario)):
            return plain
        for index in range(len(list(self._plainer(symptom.scenario)))):
            plainer = list(self._plainer(symptom.scenario))[index]
            if plainer != symptom.scenario:
                symptom = self._again(symptom, plainer) or symptom
        return symptom

    def _plainer(self, scenario: Scenario) -> Iterator[Scenario]:
        plain, shape = self._plain(scenario), scenario.case.shape
        for name, factor in FACTORS.items():
            yield factor.put(scenario, plain.facts.level(name))
        usual = in_rank(plain.case.shape, len(shape))
        for start, end in ((0, 1), (1, 2), (2, 5)):
            yield scenario.but(shape=shape[:start] + usual[start:end] + shape[end:])

    def _routes(self, symptom: Symptom) -> list[Condition]:
        """In which ways and modes it fails, unless that is all in which it can be tried."""
        scenario, case = symptom.scenario, symptom.scenario.case
        found = [Condition("under", "=", (case.under,))]
        tried = {way: self._fails(symptom, scenario.but(way=way)) for way in self.ways}
        if False in tried.values():
            failing = tuple(way for way in self.ways if tried[way] or way == case.way)
            found.append(Condition("way", "=", failing))
        if self._fails(symptom, scenario.but(training=not case.training)) is False:
            found.append(Condition("mode", "=", (scenario.facts.level("mode"),)))
        return found

    def _can_run(self, scenario: Scenario) -> bool:
        checker = self.lab.checker(scenario.dtype, scenario.bound)
        return self.lab.fit(scenario) == scenario and transformed.is_possible(
            scenario.case, checker
        )

    def _again(self, symptom: Symptom, scenario: Scenario) -> Symptom | None:
        found = self.lab.outcome(scenario).symptoms if self._can_run(scenario) else []
        same = (s for s in found if s.wrong == symptom.wrong and not self._in_a_plain_call(s))
        return next(same, None)

    def _fails(self, symptom: Symptom, scenario: Scenario) -> bool | None:
        """None if that scenario cannot tell."""
        if self._again(symptom, scenario):
            return True
        return False if self._can_run(scenario) and self.lab.outcome(scenario).compared else None
