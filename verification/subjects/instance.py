"""A layer that is already built, as a factory: each copy is resized to the wanted channels."""

import copy
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np
import torch

from verification.common.errors import UsageError, describe
from verification.subjects.drive import paths


@dataclass(frozen=True, eq=False)
class Instance:
    original: Any
    counts: tuple[str, ...] = ()  # the paths of the numbers that hold its channel count

    @property
    def __name__(self) -> str:
        return type(self.original).__name__

    @property
    def channels(self) -> int:
        shapes = (v.shape for _, v in paths.walk(self.original) if paths.is_float_array(v))
        sizes = Counter(max(shape) for shape in shapes if shape and max(shape) == np.prod(shape))
        return sizes.most_common(1)[0][0] if sizes else 0

    def ways(self, given: object) -> Iterator["Instance"]:
        """A number can equal the channel count by chance, as a rank of 4 can."""
        own = self.channels
        equal = [path for path, v in paths.walk(self.original) if type(v) is int and v == own][:4]
        for length in range(len(equal), -1, -1):
            yield from (replace(self, counts=some) for some in combinations(equal, length))

    def __call__(self, channels: int) -> Any:
        layer, own = self._copy(), self.channels
        for path, value in list(paths.walk(layer)):
            if path in self.counts:
                paths.put(layer, path, channels)
            elif isinstance(value, torch.Tensor):
                value.grad = None
                data = value.data.float() if value.is_floating_point() else value.data
                value.data = _resized(data, own, channels)
            elif isinstance(value, np.ndarray) and not path[-1].isdigit():
                paths.put(layer, path, _resized(value, own, channels))
        return layer

    def _copy(self) -> Any:
        # deepcopy refuses a tensor that is inside a graph, as statistics can be by mistake.
        values = (value for _, value in paths.walk(self.original))
        memo = {id(v): v.detach().clone() for v in values if getattr(v, "grad_fn", None)}
        try:
            return copy.deepcopy(self.original, memo)
        except Exception as error:
            raise UsageError(f"copying it raised {describe(error)}; give its class") from error


def _resized(values: Any, own: int, channels: int) -> Any:
    if own not in values.shape:
        return values
    axis = 1 if tuple(values.shape[1:2]) == (own,) else tuple(values.shape).index(own)
    return values[(slice(None),) * axis + ([index % own for index in range(channels)],)]
