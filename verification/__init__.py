"""bnverify, the conformance suite for BatchNorm."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from verification.checks import parametrize_with_claims
    from verification.subjects.adapter import Adapter
    from verification.subjects.subject import Subject, Switch

__version__ = "0.1.0"
__all__ = ["Adapter", "Subject", "Switch", "parametrize_with_claims"]

# Imported on first use, so that the command line starts without torch.
_HOMES = {
    "Adapter": "subjects.adapter",
    "Subject": "subjects.subject",
    "Switch": "subjects.subject",
    "parametrize_with_claims": "checks",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
