"""The user's data as batches that can be gone through again and again."""

import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

from verification.auditing import nested
from verification.common.errors import UsageError, describe

BATCH = 32  # for data that comes unbatched; smaller batches are joined up to this


class Data:
    def __init__(
        self, source: Any, most_batches: int | None, shard: tuple[int, int], spool: Path
    ) -> None:
        """`shard` is this process's number, and how many there are."""
        if not isinstance(source, Iterable | Dataset) or isinstance(source, str | bytes):
            raise UsageError(f"the data is a {type(source).__name__}, not batches or a data set")
        is_sharded = isinstance(getattr(source, "sampler", None), DistributedSampler)
        self.source, self.most_batches, self.spool = source, most_batches, spool
        self.shard = (0, 1) if is_sharded else shard
        self.own_batch: int | None = None  # the size of the user's batches, if they made any
        self._spooled: int | None = None

    @property
    def count(self) -> int | None:
        """Of the samples, where that is known beforehand."""
        whole: Any = getattr(self.source, "dataset", self.source)
        is_counted = (
            isinstance(whole, Dataset | torch.Tensor | np.ndarray) and not self.most_batches
        )
        return len(whole) // self.shard[1] if is_counted and hasattr(whole, "__len__") else None

    def first(self) -> Any:
        """The same batch in every process."""
        for batch in _joined(self._read(0, 1)):
            return batch
        raise UsageError("the data is empty")

    def __iter__(self) -> Iterator[Any]:
        return _joined(self._read(*self.shard))

    def _read(self, start: int, step: int) -> Iterator[Any]:
        number = 0
        try:
            torch.default_generator.manual_seed(0)  # so that a loader shuffles alike in each pass
            for batch in self._batches(start, step):
                number += 1
                yield nested.mapped(lambda tensor: tensor, batch)
        except (Exception, SystemExit) as error:
            raise UsageError(f"after {number} batches the data raised {describe(error)}") from error

    def _batches(self, start: int, step: int) -> Iterator[Any]:
        source, order = self.source, torch.Generator().manual_seed(0)
        if arrays := _arrays_of(source):
            parts = torch.randperm(len(arrays[0]), generator=order).split(BATCH)
            chosen = (p.sort().values.numpy() for p in parts[: self.most_batches][start::step])
            return (tuple(array[part] for array in arrays) for part in chosen if part.size)
        if isinstance(source, IterableDataset):
            source = DataLoader(source, BATCH)
        elif isinstance(source, Dataset):
            indices = torch.randperm(len(source), generator=order).split(BATCH)  # type: ignore[arg-type]
            own = [part.tolist() for part in indices[: self.most_batches][start::step] if len(part)]
            return iter(DataLoader(source, batch_sampler=own))
        elif isinstance(source, Iterator):
            source = self._from_spool(source)
        return map(self._noted, islice(source, start, self.most_batches, step))

    def _noted(self, batch: Any) -> Any:
        if not isinstance(self.source, Dataset):
            size = nested.size_of(nested.mapped(lambda tensor: tensor, batch))
            self.own_batch = max(self.own_batch or 0, size)
        return batch

    def _from_spool(self, once: Iterator[Any]) -> Iterator[Any]:
        """A generator can be read only once, so its batches wait on disk."""
        if self._spooled is None:
            self._spooled = 0
            for batch in islice(once, self.most_batches):
                torch.save(batch, self.spool / str(self._spooled))
                self._spooled += 1
        files = (self.spool / str(number) for number in range(self._spooled))
        return (torch.load(file, weights_only=False) for file in files)  # our own files


def _arrays_of(source: Any) -> tuple[Any, ...]:
    """The samples, and perhaps their labels, if the data is whole arrays."""
    if isinstance(source, torch.Tensor | np.ndarray):
        return (source,)
    is_pair = isinstance(source, tuple) and len(source) == 2
    if is_pair and all(isinstance(part, torch.Tensor | np.ndarray) for part in source):
        return source if source[0].ndim > source[1].ndim else ()
    return ()


def _joined(batches: Iterator[Any]) -> Iterator[Any]:
    """A tiny batch's own statistics are too noisy to normalise with."""
    held = None
    for batch in batches:
        if (
            held is not None
            and min(map(nested.size_of, (held, batch))) < BATCH
            and _fit(held, batch)
        ):
            held = nested.mapped(lambda *parts: torch.cat(parts), held, batch)
            if nested.size_of(held) < BATCH:
                continue
            batch = None
        if held is not None:
            yield held
        held = batch
    if held is not None and nested.size_of(held):
        yield held


def _fit(first: Any, second: Any) -> bool:
    one, other = ([(p, t.shape[1:]) for p, t in nested.leaves(b)] for b in (first, second))
    return one == other and nested.is_all_tensors([first, second])


@contextmanager
def opened(source: Any, most_batches: int | None, shard: tuple[int, int]) -> Iterator[Data | None]:
    with tempfile.TemporaryDirectory() as spool:
        yield None if source is None else Data(source, most_batches, shard, Path(spool))
