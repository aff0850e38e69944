"""Conditions on a case that a plain feature of the subject does not express."""

from collections.abc import Callable
from dataclasses import dataclass

from verification.harness.checker import Checker
from verification.reference.cases import Case
from verification.reference.conventions import ROLES


@dataclass(frozen=True)
class Proviso:
    test: Callable[[Checker, Case], object]
    otherwise: str  # why the case does not apply


def has_any(roles: tuple[str, ...], otherwise: str) -> Proviso:
    return Proviso(lambda checker, _: checker.driver.roles.keys() & set(roles), otherwise)


def has_attribute(name: Callable[[Case], str], otherwise: str) -> Proviso:
    return Proviso(lambda checker, case: hasattr(checker.module(case), name(case)), otherwise)


HAS_VECTORS = has_any(ROLES, "it has no tensors")
DIFFERENTIABLE = Proviso(
    lambda checker, case: checker.differentiable(case.training), "its eval mode has no gradients"
)
