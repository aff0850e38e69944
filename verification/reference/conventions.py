"""The choices on which frameworks differ."""

from dataclasses import dataclass, field

from verification.reference.variants import Variant


@dataclass(frozen=True)
class Convention:
    eps: float
    momentum: float  # always the weight of the new batch
    momentum_weights: str  # what the constructor's argument weights: new_batch or old_value
    running_variance: str
    channel_axis: int
    mode_switches: tuple[str, ...] = ("keyword", "attribute", "train_method")
    handles_empty_batch: bool = False
    eps_placement: str = "inside_root"
    output_variance: str = "biased"


@dataclass(frozen=True)
class Fingerprint:
    """None stands for "not established"."""

    eps: float | None = None
    eps_placement: str | None = None
    output_variance: str | None = None
    momentum: float | None = None  # the weight of the new batch
    momentum_weights: str | None = None  # what its argument weights: new_batch or old_value
    running_variance: str | None = None
    channel_axis: int | None = None
    mode_switch: str | None = None
    initial: dict[str, float | None] = field(default_factory=dict)
    variant: Variant = field(default_factory=Variant)


CONVENTIONS = {
    "torch": Convention(1e-5, 0.1, "new_batch", "unbiased", 1, ("train_method",), True),
    "keras": Convention(1e-3, 0.01, "old_value", "biased", -1),
    "flax": Convention(1e-5, 0.01, "old_value", "biased", -1),
    "onnx": Convention(1e-5, 0.1, "old_value", "biased", 1),
}

INITIAL_STATE = {"weight": 1.0, "bias": 0.0, "running_mean": 0.0, "running_var": 1.0}
ROLES = tuple(INITIAL_STATE)
PARAMETERS, STATISTICS = ROLES[:2], ROLES[2:]


def momentum_argument(new_batch_weight: float, weights: str) -> float:
    """What to pass a constructor so that the new batch gets this weight."""
    return new_batch_weight if weights == "new_batch" else round(1 - new_batch_weight, 15)
