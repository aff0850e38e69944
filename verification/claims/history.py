"""Long seeded sequences of everything that happens to a layer, against the oracle's state."""

import copy

import numpy as np

from verification.claims import running, settings, state
from verification.harness.applicability import holds
from verification.harness.checker import Checker
from verification.harness.claim import FIELD, MATHS, Topic
from verification.harness.pair import Pair
from verification.reference.cases import Case
from verification.reference.conventions import PARAMETERS
from verification.subjects.discover.features import EVAL, TORCH

topic = Topic(
    "history",
    FIELD,
    "The layer is right when new, and wrong after some sequence of steps, loads or copies.",
)
EVENTS = 50


class History:
    """Each public method is something that can happen next."""

    def __init__(self, checker: Checker, pair: Pair, rng: np.random.Generator) -> None:
        self.checker, self.pair, self.rng = checker, pair, rng
        self.checkpoint: tuple[object, Pair] | None = None
        self.events = [self.train] * 4 + [self.predict] * 3 * checker.has(EVAL) + [self.optimise]
        # What is broken by itself has its own claim; here it would only hide the rest.
        for claim, events in (
            (state.state_is_saved_and_loaded, [self.save, self.load]),
            (state.copies_are_independent, [self.duplicate]),
            (settings.changed_settings_take_effect, [self.change_setting]),
        ):
            self.events += events if holds(claim, checker) else []

    def _call(self, training: bool) -> None:
        case = running.uneven(self.pair.case, self.rng.choice([0, 2, 3]))
        grad = self.checker.has(TORCH) and self.rng.random() < 0.4
        if grad:
            self.pair.torch.clear_gradients()
        self.pair.call(training, int(self.rng.integers(4)), case=case, grad=grad).expect_all()

    def train(self) -> None:
        self._call(True)

    def predict(self) -> None:
        self._call(False)

    def optimise(self) -> None:
        values = self.checker.batch(self.pair.case, int(self.rng.integers(4))).state
        self.pair.write({role: values[role] for role in PARAMETERS})

    def save(self) -> None:
        self.checkpoint = self.pair.layer.save(), copy.copy(self.pair)

    def load(self) -> None:
        if self.checkpoint:
            self.pair.layer.restore(self.checkpoint[0])
            self.pair.state = self.checkpoint[1].state

    def duplicate(self) -> None:
        self.pair = self.pair.of(self.pair.torch.copied("deepcopy", copy.deepcopy))

    def change_setting(self) -> None:
        name, value = str(self.rng.choice(["eps", "momentum"])), int(self.rng.integers(1, 16)) / 32
        if hasattr(self.pair.torch.module, name):
            self.pair.change_setting(name, value)


@topic.claim(
    MATHS,
    [Case((3, 4, 2, 3), variant=f"history {number}", given=number) for number in range(3)],
    dtypes=("float32", "bfloat16_mixed"),
    thin=3,
    fault="The state goes wrong after some history",
    fix="Look for anything that the layer remembers besides its four vectors and its counter.",
)
def any_history_ends_in_the_right_state(checker: Checker, case: Case) -> None:
    """Through any mix of steps, evals, loads, copies and changed settings, it follows the model."""
    rng = np.random.default_rng([checker.seed, case.given])
    history = History(checker, Pair(checker, case), rng)
    for _ in range(EVENTS):
        history.events[rng.integers(len(history.events))]()
    history.train()
