"""Arrays into tensors with a chosen layout, and back."""

from dataclasses import dataclass

import numpy as np
import torch

from verification.reference.cases.layouts import strides_for
from verification.reference.precision import Array


def strided(
    values: np.ndarray, strides: list[int], offset: int, dtype: torch.dtype, device: str
) -> torch.Tensor:
    """The values as a tensor with these strides. The gaps between them hold NaN."""
    values = np.asarray(values)
    memory = np.full(offset + 1 + np.dot(np.subtract(values.shape, 1), strides), np.nan)
    view = np.lib.stride_tricks.as_strided(memory[offset:], values.shape, np.multiply(strides, 8))
    view[...] = values
    return torch.from_numpy(memory).to(dtype).to(device).as_strided(values.shape, strides, offset)


@dataclass(frozen=True)
class Placed:
    """The recipe for a tensor, which a reproduction script can spell out."""

    values: Array
    dtype: torch.dtype
    device: str
    layout: str = "contiguous"

    def tensor(self) -> torch.Tensor:
        if self.layout == "contiguous":
            copy = np.array(self.values, np.float64, order="C")
            return torch.from_numpy(copy).to(self.dtype).to(self.device)
        strides, offset = strides_for(self.values.shape, self.layout)
        return strided(self.values, strides, offset, self.dtype, self.device)


def to_array(tensor: torch.Tensor | np.ndarray) -> Array:
    """A float64 copy. It waits for an accelerator's kernel, so an error surfaces here."""
    if isinstance(tensor, np.ndarray):
        return tensor.astype(np.float64)
    return tensor.detach().cpu().to(torch.float64, copy=True).numpy()
