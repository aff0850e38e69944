"""A case is a recipe for one call of a layer. Channels are on axis 1."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from verification.reference.cases.layouts import EXPANDED
from verification.reference.precision import ALL, WIDE


@dataclass(frozen=True)
class Data:
    """What the values look like. Means and stds are dealt to the channels in turn."""

    name: str = ""
    means: tuple[float, ...] = (1.3, -0.6, 0.2, -2.1, 0.9)
    stds: tuple[float, ...] = (1.7, 0.6, 0.9, 2.8, 1.2, 0.5)
    outlier: float = 0.0
    dy_scale: float = 1.0
    kind: str = "gaussian"  # or skewed, summable, example, aligned (dy is x)


@dataclass(frozen=True)
class Case:
    shape: tuple[int, ...]
    data: Data = Data()
    training: bool = True
    eps: float | None = None  # None, or a layer without the option: the layer's default
    momentum: float | None = None  # likewise; the weight of the new batch
    off: tuple[str, ...] = ()  # constructor options to switch off
    x_layout: str = "contiguous"
    dy_layout: str = "contiguous"
    state_layout: str = "contiguous"
    variant: str = ""  # describes `given`, in the case's name
    given: Any = None  # means something to one claim only
    needs: tuple[str, ...] = ()  # features of the subject, beyond those that its claim needs
    dtypes: tuple[str, ...] = ALL
    fixed_rank: bool = False  # otherwise it is reshaped for a layer that lacks its rank

    def __hash__(self) -> int:
        return hash(self.name)  # far quicker than hashing every field

    @cached_property
    def name(self) -> str:
        layouts = {"x": self.x_layout, "dy": self.dy_layout, "state": self.state_layout}
        parts = [
            "x".join(map(str, self.shape)),
            "train" if self.training else "eval",
            self.data.name,
            f"eps={self.eps:g}" if self.eps is not None else "",
            f"momentum={self.momentum:g}" if self.momentum is not None else "",
            *(f"{option}=False" for option in self.off),
            *(f"{what}={layout}" for what, layout in layouts.items() if layout != "contiguous"),
            self.variant,
        ]
        return " ".join(filter(None, parts))

    @cached_property
    def numbers(self) -> "Case":
        """The case without all that has no bearing on its numbers."""
        x, dy = (a if a in EXPANDED else "contiguous" for a in (self.x_layout, self.dy_layout))
        return Case(self.shape, self.data, x_layout=x, dy_layout=dy)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def traits(self) -> set[str]:
        """What is unusual about it. Findings use these to tell one cause from two."""
        layouts = {self.x_layout, self.dy_layout, self.state_layout}
        unusual = {"strided": layouts != {"contiguous"}, "large": self.size > 500}
        return {*self.off, *(trait for trait, present in unusual.items() if present)}

    def but(self, **changes: Any) -> "Case":
        return replace(self, **changes)

    def at_rank(self, rank: int) -> "Case":
        """The same channels and number of values, in another rank."""
        batch, channels, *spatial = self.shape
        if rank == self.rank:
            return self
        if rank == 2:
            return self.but(shape=(batch * math.prod(spatial), channels))
        surplus = self.rank - rank
        if surplus < 0:
            return self.but(shape=(batch, channels, *[1] * -surplus, *spatial))
        merged = math.prod(spatial[: surplus + 1])
        return self.but(shape=(batch, channels, merged, *spatial[surplus + 1 :]))


def each_rank(
    shapes: Sequence[tuple[int, ...]] = ((7, 4), (3, 4, 5), (2, 4, 3, 5), (2, 4, 2, 3, 5)),
    **fields: Any,
) -> list[Case]:
    return [Case(shape, fixed_rank=True, **fields) for shape in shapes]


def in_eval(cases: Iterable[Case]) -> list[Case]:
    return [case.but(training=False) for case in cases]


def both_modes(cases: Sequence[Case]) -> list[Case]:
    return [*cases, *in_eval(cases)]


def variants(cases: Sequence[Case], given: Mapping[str, Any] | Iterable[str]) -> list[Case]:
    """Each case with each value, by its description. A text describes itself."""
    described = given if isinstance(given, Mapping) else {text: text for text in given}
    return [case.but(variant=text, given=described[text]) for case in cases for text in described]


def summable(shape: tuple[int, ...]) -> Case:
    """Data that sums exactly, with an eps that makes var + eps a power of four."""
    return Case(shape, Data("summable", kind="summable"), eps=3 * 2.0**-16, momentum=0.37)


# The tutorial's worked example: one 2x2 image in a fresh layer.
EXAMPLE = Case((1, 1, 2, 2), Data("example", kind="example"))
NEAR_EPS = Data("near-eps", means=(2e-3, -1e-3, 0.0), stds=(3e-3, 4e-4, 2e-2, 1e-5))

# Few values a channel, where a wrong formula stands far outside rounding.
SMALL = [
    EXAMPLE,
    *each_rank(),
    *each_rank(((5, 3), (2, 3, 7), (3, 2, 5, 2), (3, 2, 3, 2, 2)), eps=3e-3, momentum=0.37),
    *each_rank(((4, 4), (3, 3, 3), (3, 3, 3, 3), (2, 2, 2, 2, 2))),  # a wrong axis does not raise
    Case((2, 3, 1, 1), dtypes=WIDE),
    Case((6, 1, 1, 3)),
    Case((3, 5, 4, 1)),
    Case((5, 7, 3, 2)),
    Case((3, 4, 2, 3), NEAR_EPS, dtypes=WIDE),
    Case((3, 4, 2, 3), Data("wide", means=(40.0, -150.0), stds=(60.0, 300.0, 25.0)), dtypes=WIDE),
]
