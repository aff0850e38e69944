"""Train LeNet with each layer, and settle the tutorial's statements 16 and 22."""

import math
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verification.conventions import PARAMETERS, STATISTICS
from verification.environment import describe_environment
from verification.errors import UsageError, describe
from verification.experiment.lenet import batches, lenet, train
from verification.progress import progress_bar
from verification.subjects.in_model import InModel
from verification.subjects.profile import Profile

Record = dict[str, Any]
CLOSE = 0.1  # of a std for the mean, and of its size for the variance


def run(
    layers: dict[str, Profile],
    arrays: list[np.ndarray],
    device: str,
    epochs: int,
    batch_size: int,
    seeds: int,
) -> Record:
    data = [torch.from_numpy(array).to(device) for array in arrays]
    runs = []
    total = (len(layers) + 1) * seeds * epochs * len(data[0])
    with progress_bar("training", "images", total) as bar:
        for name, profile in {**layers, "none": None}.items():
            for seed in range(seeds):
                bar.set_description(f"{name}, seed {seed}", refresh=False)
                try:
                    model = lenet(profile, seed, device)
                    history = list(islice(train(model, data, batch_size, seed, bar.update), epochs))
                    first = _first_norm(model, data[0], batch_size)
                except Exception as error:
                    raise UsageError(f"training with {name} raised {describe(error)}") from error
                curves = {key: [epoch[key] for epoch in history] for key in history[0]}
                runs.append({"subject": name, "seed": seed, **curves, **first})
    label = f"LeNet on {device}, batch size {batch_size}"
    return _finite(
        {
            "label": label,
            "environment": describe_environment(torch.get_num_threads(), 0),
            "epochs": epochs,
            "seeds": seeds,
            "runs": runs,
            "statements": [
                s | {"experiment": label} for name in layers for s in _statements(name, runs)
            ],
        }
    )


def _first_norm(model: nn.Sequential, images: Tensor, batch_size: int) -> Record:
    """Its learnt vectors, and how far its running statistics are from the whole data set's."""
    convolution, norm = model[0], model[1]
    if not isinstance(norm, InModel):
        return {}
    layer = norm.layer
    found: Record = {
        role: layer.values(role).tolist() for role in PARAMETERS if role in layer.roles
    }
    if not set(STATISTICS) <= set(layer.roles):
        return found
    with torch.no_grad():
        parts = [
            torch.var_mean(convolution(part), (0, 2, 3), correction=0)
            for part in images.split(1000)
        ]
    variances, means = (torch.stack(part).cpu().numpy() for part in zip(*parts, strict=True))
    mean, var = means.mean(0), variances.mean(0) + means.var(0)

    def gaps() -> list[float]:
        running_mean, running_var = map(layer.values, STATISTICS)
        return [
            float(np.max(abs(running_mean - mean) / np.sqrt(var))),
            float(np.max(abs(running_var / var - 1))),
        ]

    found["gaps"] = gaps()
    model.train()
    for batch in batches(len(images), batch_size, torch.Generator().manual_seed(0)):
        norm(convolution(images[batch]))  # an epoch with the weights held still
    return found | {"settled_gaps": gaps()}


def _statements(name: str, runs: list[Record]) -> list[Record]:
    own = [run for run in runs if run["subject"] == name]
    loss, without = (
        np.mean([run["loss"] for run in runs if run["subject"] == n], 0) for n in (name, "none")
    )
    reached = next((epoch for epoch, value in enumerate(loss, 1) if value < without[-1]), None)
    statements = [
        {
            "id": 22,
            "statement": "BatchNorm makes training converge faster.",
            "outcome": "confirmed" if loss[-1] < without[-1] else "refuted",
            "predicted": f"a last training loss below no norm's, {without[-1]:.3f}",
            "measured": f"{loss[-1]:.3f}",
            "note": f"It is below that from epoch {reached} on." if reached else "",
        }
    ]
    if "gaps" in own[0]:
        moving, settled = (np.max([run[key] for run in own], 0) for key in ("gaps", "settled_gaps"))
        outcome = (
            "confirmed"
            if max(moving) < CLOSE
            else "conditional"
            if max(settled) < CLOSE
            else "refuted"
        )
        statements.append(
            {
                "id": 16,
                "statement": "The running statistics approximate those of the whole data set.",
                "outcome": outcome,
                "predicted": f"within {CLOSE:g} std and {CLOSE:.0%} of LeNet's first activations",
                "measured": "mean off by {:.2g} std, variance by {:.1%}".format(*moving),
                "note": "After one more epoch with the weights held still: "
                "{:.2g} std and {:.1%}.".format(*settled),
            }
        )
    return [statement | {"subject": name} for statement in statements]


def _finite(value: Any) -> Any:
    """Strict JSON has no NaN, which a diverged run gives."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
