"""Floating-point formats, and the six dtype settings that pair them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Format:
    name: str
    roundoff: float
    smallest_normal: float
    largest: float

    def round(self, values: ArrayLike) -> Array:
        """The nearest values of this format, as float64."""
        if self.name == "float64":
            return np.asarray(values, np.float64)
        single = np.asarray(values, np.float32)
        if self.name == "bfloat16":  # NumPy has no such type
            fraction, exponent = np.frexp(single)
            return np.asarray(np.ldexp(np.round(fraction * 256), exponent - 8), np.float64)
        return single.astype(self.name).astype(np.float64)


FLOAT64 = Format("float64", 2.0**-53, 2.0**-1022, 1.797e308)
FLOAT32 = Format("float32", 2.0**-24, 2.0**-126, 3.402e38)
BFLOAT16 = Format("bfloat16", 2.0**-8, 2.0**-126, 3.389e38)
FLOAT16 = Format("float16", 2.0**-11, 2.0**-14, 65504.0)


@dataclass(frozen=True)
class Precision:
    """A dtype setting: the format of inputs and outputs, and that of the layer's own tensors."""

    name: str
    data: Format
    state: Format

    @property
    def is_half(self) -> bool:
        return self.data in (BFLOAT16, FLOAT16)


# In order of preference: a subject is fingerprinted in the first that it takes.
PRECISIONS = {
    precision.name: precision
    for precision in (
        Precision("float32", FLOAT32, FLOAT32),
        Precision("float64", FLOAT64, FLOAT64),
        Precision("float16_mixed", FLOAT16, FLOAT32),
        Precision("bfloat16_mixed", BFLOAT16, FLOAT32),
        Precision("float16", FLOAT16, FLOAT16),
        Precision("bfloat16", BFLOAT16, BFLOAT16),
    )
}
ALL = tuple(PRECISIONS)
WIDE, HALF = ALL[:2], ALL[2:]
