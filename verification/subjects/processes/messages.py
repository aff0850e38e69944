"""Pickle orders and answers. torch's own way with a tensor takes longer than the layer does."""

import pickle
from typing import IO, Any

import torch
from torch import Tensor


def send(message: Any, pipe: IO[bytes]) -> None:
    _Pickler(pipe).dump(message)
    pipe.flush()


class _Pickler(pickle.Pickler):
    def reducer_override(self, thing: Any) -> Any:
        if type(thing) is not Tensor or not thing.is_cpu:
            return NotImplemented
        memory = torch.empty(0, dtype=torch.uint8).set_(thing.untyped_storage()).numpy()
        geometry = thing.storage_offset(), tuple(thing.shape), thing.stride()
        return _tensor, (memory, thing.dtype, geometry, thing.requires_grad)


def _tensor(memory: Any, dtype: torch.dtype, geometry: Any, requires_grad: bool) -> Tensor:
    storage = torch.tensor(memory).untyped_storage()
    return torch.empty(0, dtype=dtype).set_(storage, *geometry).requires_grad_(requires_grad)
