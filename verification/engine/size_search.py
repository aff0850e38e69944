"""Find out which sizes a fault needs."""

import math
from collections.abc import Callable, Iterable

from verification.reference.cases.layouts import Shape
from verification.reference.sweep.factors import PLAIN_SIZES, in_rank, sizes_of
from verification.reference.sweep.size_rules import size_rule
from verification.reference.sweep.triggers import Condition

EDGES = sorted({*range(2, 10), *(2**power + step for power in range(3, 24) for step in (0, 1))})
COSTLY = 200_000  # values; beyond that, fewer shapes are tried
SEVERAL_VECTORS = 64


class SizeSearch:
    def __init__(self, shape: Shape, verdict: Callable[[Shape], bool | None], noisy: bool) -> None:
        """`verdict` says whether a shape fails. If `noisy`, it does so partly by chance."""
        self.shape, self._verdict, self.noisy = shape, verdict, noisy
        self.plain = in_rank(PLAIN_SIZES, len(shape))
        self.seen: dict[Shape, bool | None] = {shape: True}

    def _fails(self, changes: dict[int, int]) -> bool:
        shape = tuple(changes.get(axis, size) for axis, size in enumerate(self.shape))
        if shape not in self.seen:
            self.seen[shape] = self._verdict(shape)
        return bool(self.seen[shape])

    def lowered(self) -> Shape:
        """A failing shape in which each size is at its plainest, or else at its threshold."""
        for axis in sorted(range(len(self.shape)), key=self.shape.__getitem__):
            size, plain = self.shape[axis], self.plain[axis]
            edges = [plain, *(edge for edge in EDGES if plain < edge < size)]
            passing = None
            for edge in edges[:1] + _every_other(edges[1:], math.prod(self.shape) > COSTLY):
                if self._fails({axis: edge}):
                    size = edge
                    break
                passing = edge
            if passing is not None and size > passing and not self.noisy:
                size = self._boundary(axis, passing, size)
            self.shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return self.shape

    def _boundary(self, axis: int, passing: int, failing: int) -> int:
        """A failing size that lies next to a passing one, or near it if trying is costly."""
        middle = failing - 1 if failing > passing else failing + 1
        for _ in range(7 if math.prod(self.shape) > COSTLY else 24):
            if abs(failing - passing) < 2:
                break
            passing, failing = (
                (passing, middle) if self._fails({axis: middle}) else (middle, failing)
            )
            middle = (passing + failing) // 2
        return failing

    def rule(self) -> list[Condition]:
        if self.noisy:
            return self._rough_rule()
        for axis, (size, plain) in enumerate(zip(self.shape, self.plain, strict=True)):
            if size > plain:
                self._explore_large(axis, size)
            elif size < plain:
                self._try(axis, (1, 2, 3, plain, 8))
                self._try_others(axis, size, lambda other: other + 1)
            elif math.prod(self.shape) * SEVERAL_VECTORS < COSTLY * size:
                self._explore_plain(axis, size)
        failing, passing = (
            [s for s, fails in self.seen.items() if fails is v] for v in (True, False)
        )
        return size_rule(failing, passing)

    def _try(self, axis: int, sizes: Iterable[int]) -> None:
        for size in sizes:
            self._fails({axis: size})

    def _try_others(self, axis: int, size: int, change: Callable[[int], int]) -> None:
        for other in range(len(self.shape)):
            if other != axis:
                self._fails({axis: size, other: change(self.shape[other])})

    def _explore_large(self, axis: int, size: int) -> None:
        power = 2 ** size.bit_length()
        self._try(axis, (self.plain[axis], size - 1, size + 1, power))
        if math.prod(self.shape) < COSTLY:
            self._try(axis, (size // 2, size * 3 // 4, size + 2, size + 3, power + 1, 2 * size - 1))
            multiples = ((size // width + 1) * width for width in (4, 8, 16, 32, 64))
            self._try(axis, (2 * size, size * 3 // 2, *multiples))
            self._try_others(axis, size, lambda other: other + 1)
        # If another axis can make up for this one, the condition is on their product.
        self._try_others(axis, size * 3 // 4, lambda other: other * 2)
        self._try_others(axis, size - 1, lambda other: other + 1)
        self._try_others(axis, size, lambda other: max(other - 1, 2))

    def _explore_plain(self, axis: int, size: int) -> None:
        """A plain size can be a condition too: it is small, and no multiple of a vector's width."""
        if not self._fails({axis: SEVERAL_VECTORS}):
            self._try(axis, (size + 1, 4, 6, 8, 12, 16, 32))
            if not self._fails({axis: SEVERAL_VECTORS + 1}):
                self._boundary(axis, SEVERAL_VECTORS + 1, size)
                self._try_others(axis, size, lambda other: other * 2)
        if size % 2 == 0:
            self._try(axis, (size + 1, size + 2))

    def _rough_rule(self) -> list[Condition]:
        """Rounding grows with the length of a sum, and has no sharp threshold."""
        count, plain = (sizes_of(shape)["count"] for shape in (self.shape, self.plain))
        channels = self.shape[1] > 4 * self.plain[1]
        rule = [Condition("C", ">", (str(self.shape[1] // 2),))] if channels else []
        if count > 4 * plain:
            rule.append(Condition("count", ">", (str(2 ** (count.bit_length() - 2)),)))
        return rule


def _every_other(edges: list[int], costly: bool) -> list[int]:
    """Of the pairs 2^k and 2^k + 1, only the second if trying is costly."""
    return [edge for edge in edges if edge % 2 or edge <= SEVERAL_VECTORS or not costly]
