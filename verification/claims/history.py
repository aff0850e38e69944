"""Long seeded sequences of everything that happens to a layer, against the oracle's state."""

import copy
from dataclasses import replace
from functools import partial

import numpy as np

from verification.claims import running, settings, state
from verification.harness.applicability import holds
from verification.harness.checker import Checker
from verification.harness.claim import FIELD, MATHS, Topic
from verification.harness.pair import Pair
from verification.harness.score import Score
from verification.reference.cases import Case
from verification.reference.conventions import PARAMETERS
from verification.subjects.discover.features import EVAL, TORCH

topic = Topic(
    "history",
    FIELD,
    "The layer is right when new, and wrong after some sequence of steps, loads or copies.",
    rarity=2,
)
EVENTS = 50
Event = tuple[str, int]  # a method of History, and a number from which it takes its details


class History:
    """Each public method is something that can happen next."""

    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.checkpoint: tuple[object, Pair] | None = None

    def _call(self, training: bool, number: int) -> None:
        case = running.uneven(self.pair.case, (0, 2, 3)[number % 3])
        if grad := self.pair.checker.has(TORCH) and number % 5 < 2:
            self.pair.torch.clear_gradients()
        self.pair.call(training, number % 4, case=case, grad=grad).expect_all()

    def train(self, number: int) -> None:
        self._call(True, number)

    def predict(self, number: int) -> None:
        self._call(False, number)

    def optimise(self, number: int) -> None:
        values = self.pair.checker.batch(self.pair.case, number % 4).state
        self.pair.write({role: values[role] for role in PARAMETERS})

    def save(self, _: int) -> None:
        self.checkpoint = self.pair.layer.save(), copy.copy(self.pair)

    def load(self, _: int) -> None:
        if self.checkpoint:
            self.pair.layer.restore(self.checkpoint[0])
            self.pair.state = self.checkpoint[1].state

    def deepcopy(self, _: int) -> None:
        self.pair = self.pair.of(self.pair.torch.copied("deepcopy", copy.deepcopy))

    def change_setting(self, number: int) -> None:
        if hasattr(self.pair.torch.module, name := ("eps", "momentum")[number % 2]):
            self.pair.change_setting(name, (number % 15 + 1) / 32)


def _drawn(checker: Checker, case: Case) -> list[Event]:
    names = ["train"] * 4 + ["predict"] * 3 * checker.has(EVAL) + ["optimise"]
    # What is broken by itself has its own claim; here it would only hide the rest.
    for claim, more in (
        (state.state_is_saved_and_loaded, ["save", "load"]),
        (state.copies_are_independent, ["deepcopy"]),
        (settings.changed_settings_take_effect, ["change_setting"]),
    ):
        names += more if holds(claim, checker) else []
    rng = np.random.default_rng([checker.seed, case.given])
    drawn = zip(
        rng.choice(names, EVENTS).tolist(), rng.integers(60, size=EVENTS).tolist(), strict=True
    )
    return [*drawn, ("train", 0)]


def _live(events: list[Event], lived: list[Event], checker: Checker, case: Case) -> None:
    """Up to the first failure."""
    history = History(Pair(checker, case))
    for name, number in events:
        lived.append((name, number))
        getattr(history, name)(number)
        if checker.score.failures:
            return
    history.pair.expect_statistics()
    checker.score.compared.add("history")


def _outcome(events: list[Event], checker: Checker, case: Case) -> tuple[Score, list[Event]]:
    lived: list[Event] = []
    return checker.fresh().run(partial(_live, events, lived), case), lived


@topic.claim(
    MATHS,
    [Case((3, 4, 2, 3), variant=f"history {number}", given=number) for number in range(3)],
    dtypes=("float32", "bfloat16_mixed"),
    random=True,
    fault="The state goes wrong after some history",
    fix="Look for anything that the layer remembers besides its four vectors and its counter.",
)
def any_history_ends_in_the_right_state(checker: Checker, case: Case) -> None:
    """Through any mix of steps, evals, loads, copies and changed settings, it follows the model."""
    score, events = _outcome(_drawn(checker, case), checker, case)
    for index in reversed(range(len(events) if score.failures else 0)):
        shorter, lived = _outcome(events[:index] + events[index + 1 :], checker, case)
        if shorter.failures:
            score, events = shorter, lived
    steps = ", ".join(name.replace("_", " ") for name, _ in events)
    for quantity, failure in score.failures.items():
        score.failures[quantity] = replace(failure, message=f"after {steps}: {failure.message}")
    checker.score = score
