"""Named, seeded inputs."""

from verification.reference.cases.batch import Batch, batch_for
from verification.reference.cases.case import (
    EXAMPLE,
    SMALL,
    Case,
    Data,
    both_modes,
    each_rank,
    in_eval,
    variants,
)

__all__ = [
    "EXAMPLE",
    "SMALL",
    "Batch",
    "Case",
    "Data",
    "batch_for",
    "both_modes",
    "each_rank",
    "in_eval",
    "variants",
]
