"""Batches and outputs are tensors inside any nest of dicts, lists, tuples and dataclasses."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor


def leaves(nest: Any, path: str = "") -> Iterator[tuple[str, Tensor]]:
    """Each tensor with its dotted path."""
    if isinstance(nest, Tensor):
        yield path.removeprefix("."), nest
    elif isinstance(nest, Mapping | list | tuple):
        for key, value in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            yield from leaves(value, f"{path}.{key}")
    elif is_dataclass(nest):
        yield from leaves(vars(nest), path)


def mapped(function: Callable[..., Tensor], first: Any, *others: Any) -> Any:
    """The nests must be alike. Whatever is no array stays as the first has it."""
    if isinstance(first, Tensor | np.ndarray):
        arrays = (first, *others)
        return function(*(torch.tensor(a) if isinstance(a, np.ndarray) else a for a in arrays))
    if isinstance(first, Mapping):
        return {key: mapped(function, first[key], *(o[key] for o in others)) for key in first}
    if isinstance(first, list | tuple):
        parts = [mapped(function, *group) for group in zip(first, *others, strict=True)]
        return first._make(parts) if hasattr(first, "_make") else type(first)(parts)
    return first


def size_of(batch: Any) -> int:
    return next((len(tensor) for _, tensor in leaves(batch) if tensor.dim()), 1)


def is_all_tensors(nest: Any) -> bool:
    """Only then can its samples be cut apart or joined."""
    if isinstance(nest, Mapping | list | tuple):
        return all(map(is_all_tensors, nest.values() if isinstance(nest, Mapping) else nest))
    return isinstance(nest, Tensor) and nest.dim() > 0


def samples_of(batch: Any, some: slice) -> Any:
    size = size_of(batch)
    can_cut = is_all_tensors(batch) and all(len(tensor) == size for _, tensor in leaves(batch))
    return mapped(lambda tensor: tensor[some], batch) if can_cut else batch
