"""Keep the state of a forward and a backward function, as course assignments write them."""

from collections.abc import Callable
from typing import Any

from verification.reference.conventions import INITIAL_STATE, STATISTICS
from verification.subjects.functions.binding import (
    SHARED,
    Binding,
    call,
    meaning_of,
    meanings_in,
    mode_values,
)

STAND_INS = {"eps": 1e-5, "momentum": 0.1}


class Settings(dict[str, Any]):
    """The function's dictionary. It answers for the mode, eps and momentum under any key."""

    def __init__(self, options: dict[str, float], vector: Callable[[float], Any]) -> None:
        self.answers: dict[str, Any] = options
        self.vector, self.asked = vector, set[str]()

    def __contains__(self, key: object) -> bool:
        self.asked.add(meaning_of(key))
        return meaning_of(key) in self.answers or super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if self.__contains__(key) else default

    def __missing__(self, key: str) -> Any:
        self.asked.add(meaning := meaning_of(key))
        if meaning in INITIAL_STATE:
            return self.setdefault(key, self.vector(INITIAL_STATE[meaning]))
        return (STAND_INS | self.answers)[meaning or key]


class ArrayHolder:
    def __init__(
        self,
        forward: tuple[Any, Binding],
        backward: tuple[Any, Binding] | None,
        returns_statistics: bool,
        vector: Callable[[float], Any],
        options: dict[str, float],
        extra: dict[str, Any],
    ) -> None:
        meanings = meanings_in(forward[1])
        self.state = {
            name: vector(start) for name, start in INITIAL_STATE.items() if name in meanings
        }
        self.settings, self.returns_statistics = Settings(options, vector), returns_statistics
        self._forward = lambda values: call(*forward, values, **extra)
        if backward:
            self.backward = lambda dy: call(*backward, self._kept() | {"dy": dy})
        self.train()

    def train(self) -> None:
        self.settings.answers |= mode_values(True)

    def eval(self) -> None:
        self.settings.answers |= mode_values(False)

    def forward(self, x: Any) -> Any:
        values = {**STAND_INS, **self.settings.answers, **self.state}
        values |= {"x": x, "settings": self.settings}
        result = self._forward(values)
        y, *self.saved = result if isinstance(result, tuple | list) else [result]
        if self.returns_statistics:
            self.state["running_mean"], self.state["running_var"] = self.saved[-2:]
        for returned in (item for item in self.saved if isinstance(item, dict)):
            named = {meaning_of(key, SHARED): value for key, value in returned.items()}
            self.state |= {name: named[name] for name in {*STATISTICS} & {*named} & {*self.state}}
        mean, spread = (*self.saved, None, None)[:2]
        values |= {"saved_mean": mean, "saved_inverse": spread, "saved_spread": spread}
        values |= {"y": y, "cache": cache_in(self.saved), "mask": [True] * 3}
        self._kept = lambda: values  # out of discovery's sight, which looks for state
        return y


def cache_in(results: list[Any]) -> Any:
    """What a backward wants back, of all that its forward returned beside the output."""
    is_first = len(results) == 1 or (results and isinstance(results[0], tuple | list | dict))
    return results[0] if is_first else tuple(results)
