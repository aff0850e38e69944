"""Named, seeded inputs."""

from verification.cases.batch import Batch, batch_for
from verification.cases.case import (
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
