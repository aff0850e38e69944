"""Shrink a failing scenario. The conditions that cannot be moved are its trigger."""

from dataclasses import replace

from verification.engine.lab import Lab
from verification.engine.size_search import SizeSearch
from verification.engine.symptom import Symptom
from verification.reference.cases.case import HARD
from verification.reference.cases.layouts import is_genuine, lookalikes
from verification.reference.precision import ALL, FLOAT32, PRECISIONS
from verification.reference.stages import DWARFING, GROSS, NUMBERS
from verification.reference.sweep.factors import DATA, FACTORS, PLAIN_SIZES, Scenario, in_rank
from verification.reference.sweep.triggers import Condition, among, in_order

DRAWS = 3  # a loss of accuracy does not show on every batch
# Of these, the plainest level too can be a condition.
ALWAYS_ASKED = "mode", "dtype", "rank", "x", "grad_mode"
MOST_VALUES = 200_000  # up to which a move may make the input larger


class Shrinker:
    def __init__(self, lab: Lab, symptom: Symptom) -> None:
        self.lab, self.symptom = lab, symptom
        self.is_new = lab.is_new(symptom)
        # A large fault must not be shrunk into a small one that happens to lie nearer to plain.
        size = symptom.steady_size
        self.least = 0.0 if size is None else min(size, GROSS * DWARFING) / DWARFING
        self.reach = symptom.failure.size  # the size of the error where the data shows it best

    @property
    def scenario(self) -> Scenario:
        return self.symptom.scenario

    @property
    def is_noisy(self) -> bool:
        return self.scenario.bound != "maths" and self.symptom.wrong in NUMBERS

    def trigger(self) -> list[str]:
        """Afterwards `symptom` is that of the shrunk scenario."""
        self._simplify()
        for dtype in ALL[: ALL.index(self.scenario.dtype)]:  # so that every check shrinks alike
            if self._adopt(self._moved("dtype", dtype)):
                break
        sizes = SizeSearch(self.scenario.case.shape, self._with_shape, self.is_noisy)
        self._adopt(self.scenario.but(shape=sizes.lowered()))
        self._simplify()
        self.least = 0.0
        if self.scenario.bound == "maths":
            self._adopt(self.scenario.but(data=self.scenario.revealing_data, dtypes=ALL))
        else:
            self._calm_data()
        self.reach = self.symptom.failure.size
        self.least = 0.0 if self.is_noisy else min(self.reach or 0, 1) / DWARFING
        conditions = SizeSearch(self.scenario.case.shape, self._with_shape, self.is_noisy).rule()
        found = [self._condition_on(name, conditions) for name in FACTORS]
        self.least = 0.0
        self._calm_data()
        if (data := self.scenario.case.data) != HARD and "ordinary" not in data.traits:
            conditions.append(Condition("data", "=", data.traits))
        return in_order([*conditions, *filter(None, found)])

    def _simplify(self) -> None:
        self._soften()
        self._adopt(self._plainest())  # most faults need no condition at all
        for _ in FACTORS:  # one move can open the way for another
            before = self.scenario
            for name in FACTORS:
                self._adopt(self._moved(name, self._plain_level(name)))
            self._soften()
            plain = in_rank(PLAIN_SIZES, self.scenario.case.rank)
            for start, end in ((0, 5), (2, 5), (0, 1), (1, 2)):
                shape = self.scenario.case.shape
                self._adopt(self.scenario.but(shape=shape[:start] + plain[start:end] + shape[end:]))
            if self.scenario == before:
                break
        for name, field in (("x", "x_layout"), ("dy", "dy_layout")):
            shape, layout = self.scenario.case.shape, getattr(self.scenario.case, field)
            if layout == "unsqueezed" or not is_genuine(shape, layout):
                others = FACTORS[name].levels if layout == "unsqueezed" else ()
                plainer = (n for n in (*lookalikes(shape, layout)[1:2], *others) if n != layout)
                any(self._adopt(self._moved(name, level)) for level in plainer)

    def _soften(self) -> None:
        """If it fails even the lenient bound on ordinary data, the mathematics is wrong."""
        plainer = replace(self.scenario, dtype=self.lab.dtypes[0])
        if self.scenario.bound != "maths" and not self._adopt(plainer.softened()):
            self._adopt(self.scenario.softened())

    def _plainest(self) -> Scenario:
        scenario = self.scenario.but(shape=PLAIN_SIZES)
        for name in FACTORS.keys() - {"mode"}:
            scenario = FACTORS[name].put(scenario, self._plain_level(name))
        return scenario

    def _plain_level(self, name: str) -> str:
        if name == "dtype":
            return self.lab.dtypes[0]
        ranks = self.lab.discovery.ranks(PRECISIONS[self.scenario.dtype])[0]
        return next(n for n in FACTORS[name].levels if name != "rank" or int(n) in ranks)

    def _moved(self, name: str, level: str) -> Scenario:
        moved = FACTORS[name].put(self.scenario, level)
        if self._is_too_large(moved):  # rank 2 has gained an image
            return moved.but(shape=self.scenario.case.at_rank(moved.case.rank).shape)
        return moved

    def _is_too_large(self, scenario: Scenario) -> bool:
        return scenario.case.size > max(MOST_VALUES, 2.1 * self.scenario.case.size)

    def _adopt(self, candidate: Scenario) -> bool:
        scenario = self.lab.fit(candidate)
        if scenario is None or scenario == self.scenario or self._is_too_large(scenario):
            return False
        if found := self._same_symptom(scenario):
            self.symptom = found
        return found is not None

    def _same_symptom(self, scenario: Scenario) -> Symptom | None:
        own = self.symptom.failure
        for draw in range(DRAWS if scenario.bound != "maths" and self.is_noisy else 1):
            tried = scenario.but(draw=(scenario.case.draw + draw) % DRAWS)
            for symptom in self.lab.outcome(tried).symptoms:
                failure = symptom.failure
                if (
                    (failure.wrong, failure.origin) == (own.wrong, own.origin)
                    and (failure.size is None or failure.size >= self.least)
                    and self.lab.is_new(symptom) == self.is_new
                ):
                    return symptom
        return None

    def _verdict(self, scenario: Scenario) -> bool | None:
        """Whether the fault shows there; None if that scenario cannot tell."""
        if self.lab.fit(scenario) != scenario or self._is_too_large(scenario):
            return None
        if self._same_symptom(scenario):
            return True
        case, own, failure = scenario.case, self.scenario.case, self.symptom.failure
        layouts = (case.x_layout, own.x_layout), (case.dy_layout, own.dy_layout)
        if any(
            not is_genuine(case.shape, new) and (new != old or is_genuine(own.shape, old))
            for new, old in layouts
        ):
            return None
        outcome = self.lab.outcome(scenario)
        if failure.kind == "raised":
            reached = "input" in outcome.compared or "output" in outcome.compared
            in_backward = failure.quantity == "backward"
            return (
                False
                if reached and (not in_backward or "upstream gradient" in outcome.compared)
                else None
            )
        if failure.quantity not in outcome.compared:
            return None
        if any(
            s.wrong == failure.wrong and self.lab.is_new(s) == self.is_new for s in outcome.symptoms
        ):
            return None
        # An error of the order 1 / n fades in a larger case, while the bound grows.
        count, own_count = case.size // case.shape[1], own.size // own.shape[1]
        faded = (failure.size or 1) * own_count / count
        bound = max(100 * count * FLOAT32.roundoff, 30 * PRECISIONS[scenario.dtype].data.roundoff)
        return False if count <= own_count or faded > bound else None

    def _with_shape(self, shape: tuple[int, ...]) -> bool | None:
        return self._verdict(self.scenario.but(shape=shape))

    def _calm_data(self) -> None:
        """Data only amplifies a fault, so any error of the same kind will do here."""
        own = self.scenario.case.data
        for trait, data in DATA.items():
            if trait == "ordinary" or trait in own.traits:
                candidate = self.scenario.but(data=data, dtypes=ALL)
                found = self.lab.fit(candidate) == candidate and self._same_symptom(candidate)
                if found and found.failure.kind == self.symptom.failure.kind:
                    self.symptom = found
                    if self.is_noisy and data != own:  # other data may need less
                        self._simplify()
                    return

    def _condition_on(self, name: str, others: list[Condition]) -> Condition | None:
        factor, plain = FACTORS[name], self._plain_level(name)
        own = factor.read(self.scenario)
        asked = ALWAYS_ASKED[:2] if self.is_noisy else ALWAYS_ASKED
        if own == plain and name not in asked:
            return None
        verdicts = {level: self._verdict_at(name, level, others) for level in factor.levels}
        failing = [level for level in factor.levels if verdicts[level] or level == own]
        passing = [level for level in factor.levels if verdicts[level] is False and level != own]
        if "channels_last" in failing and "unsqueezed" in failing:  # it is one of that kind
            failing.remove("unsqueezed")
        if name in ("x", "grad_mode") and own == plain and len(failing) > 1:
            return None
        if plain not in failing and plain not in passing:
            if name == "before" and not passing:  # accumulating gradients needs an earlier call
                return None
            return Condition(name, "=", tuple(failing))
        return among(name, failing, passing) if passing else None

    def _needs_small_variance(self) -> bool:
        ordinary = self.lab.outcome(self.scenario.but(data=DATA["ordinary"])).symptoms
        sizes = (s.failure.size or 1 for s in ordinary if s.wrong == self.symptom.wrong)
        return max(sizes, default=0) < self.least

    def _verdict_at(self, name: str, level: str, others: list[Condition]) -> bool | None:
        moved = self._moved(name, level)
        if not all(condition.holds(moved.facts) for condition in others):
            return None
        if name != "dtype":
            return self._verdict(moved)
        verdict, precision = self._verdict(moved), PRECISIONS[level]
        if verdict is not False or self.is_noisy or level == self._plain_level(name):
            return verdict
        if moved.revealing_data != self.scenario.revealing_data and self._needs_small_variance():
            return None  # float16 is not given so small a variance
        # The lenient bound of a coarser dtype can let the same error pass.
        size = self.symptom.failure.size
        if size is None or size > 200 * precision.data.roundoff:
            return False
        if size < 8 * precision.data.roundoff:
            return None
        return self._verdict(replace(moved, bound="accuracy"))
