"""Keep one layer's changes to torch's global settings from reaching any other check."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch


def _default_device() -> torch.device | None:
    """Asking is slow, and only a torch function mode can have changed the answer."""
    return torch.get_default_device() if torch.overrides.has_torch_function_unary(0) else None


SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default device": (_default_device, torch.set_default_device),
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "thread count": (torch.get_num_threads, torch.set_num_threads),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "autocast": (
        partial(torch.is_autocast_enabled, "cpu"),
        partial(torch.set_autocast_enabled, "cpu"),
    ),
    "deterministic algorithms": (
        torch.get_deterministic_debug_mode,
        torch.set_deterministic_debug_mode,
    ),
    "cuDNN": (
        lambda: torch.backends.cudnn.enabled,
        partial(setattr, torch.backends.cudnn, "enabled"),
    ),
}


@contextmanager
def kept(changed: set[str]) -> Iterator[None]:
    """Restore the settings afterwards, and add the names of those that moved to `changed`."""
    before = [get() for get, _ in SETTINGS.values()]
    try:
        yield
    finally:
        for (name, (get, set_to)), value in zip(SETTINGS.items(), before, strict=True):
            if get() != value:
                changed.add(name)
                set_to(value)
