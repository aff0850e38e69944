"""Under torchrun each process reads its shard, and what they find is put together."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import distributed

from verification.common.errors import UsageError

T = TypeVar("T")


def place() -> tuple[int, int]:
    """This process's number, and how many there are."""
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


def in_each(work: Callable[[], T]) -> T:
    """This process's own result, once none of the others has failed."""
    own: list[T] = []
    from_each(lambda: own.append(work()))
    return own[0]


def from_each(work: Callable[[], T]) -> list[T]:
    """Every process's result. One process's bad input stops them all, with its message."""
    if (count := place()[1]) == 1:
        return [work()]
    try:
        own: Any = work()
    except UsageError as error:
        own = UsageError(str(error))
    found: list[Any] = [None] * count
    distributed.all_gather_object(found, own)
    if failure := next((item for item in found if isinstance(item, UsageError)), None):
        raise failure
    return found
