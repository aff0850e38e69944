"""Is it a BatchNorm at all, or a deliberate variant of one?"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch.nn import functional

from verification import oracle
from verification.aspects import ALL_NUMBERS
from verification.cases import Case
from verification.claims.claim import MATHS, ONE, PAPER, Topic
from verification.claims.trial import Trial
from verification.conventions import STATISTICS
from verification.precision import Array
from verification.subjects.layer import LayerError
from verification.subjects.rig import differ

EVERYTHING = (*ALL_NUMBERS, "identity", "formula", "running", "mode", "bad_input", "options")
topic = Topic(
    "identity",
    PAPER,
    "A model gets different numbers from those that a plain BatchNorm gives.",
    explains=(*EVERYTHING, "gradients", "layout", "size", "accuracy", "half"),
)

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    name: getattr(functional, name)
    for name in ("relu", "relu6", "elu", "gelu", "silu", "mish", "hardswish", "tanh", "sigmoid")
}


@topic.claim(
    MATHS,
    dtypes=ONE,
    fault="This is not a BatchNorm",
    effect="No other claim was tried.",
    fix="Point bnverify at a layer that normalises each channel across the batch.",
)
def is_a_batch_norm(trial: Trial, case: Case) -> None:
    """It returns a tensor of its input's shape, normalised across the batch or by statistics."""
    reason = trial.profile.no_batch_norm
    trial.require(not reason, "kind of layer", reason)


@topic.claim(
    MATHS,
    dtypes=ONE,
    kind="variant",
    explains=["only_scale_and_shift_are_learnt"],
    fault="It is a frozen BatchNorm",
    effect="It never learns statistics; it only suits fine-tuning from loaded ones.",
    fix="If that is meant, list it as known. Otherwise use batch statistics in training.",
)
def is_not_frozen(trial: Trial, case: Case) -> None:
    """In training it uses the batch's statistics, or at least keeps track of them."""
    rig = trial.profile.rig
    layer = rig.build()
    roles = [role for role in STATISTICS if role in layer.roles]
    before = [layer.values(role) for role in roles]
    layer.run(rig.x + 3, True)
    still = np.array_equal(before, [layer.values(role) for role in roles])
    frozen = still and rig.batch_dependence(True) == 0
    trial.require(not frozen, "frozen", "training uses fixed statistics and never updates them")


@topic.claim(
    MATHS,
    dtypes=ONE,
    kind="variant",
    fault="It is fused with an activation",
    fix="If that is meant, list it as known. To check the rest, switch it off with --arg.",
)
def has_no_fused_activation(trial: Trial, case: Case) -> None:
    """Its output is not BatchNorm's followed by an activation function."""
    call = trial.twin(case.but(shape=(trial.driver.probe_batch, *case.shape[1:]))).call()
    plain = call.step.output.value.astype(np.float64)
    slope = float(np.median((call.output / plain)[plain < 0])) if plain.min() < 0 else 1.0
    candidates = dict(ACTIVATIONS)
    if 0 < slope < 0.5:
        candidates = {f"leaky_relu({slope:.2g})": lambda y: y.where(y > 0, y * slope)} | candidates
    errors = {
        name: np.abs(function(torch.tensor(plain)).numpy() - call.output).max()
        for name, function in candidates.items()
    }
    nearest = min(errors, key=errors.__getitem__)
    fused = differ(plain, call.output) and errors[nearest] < 0.02
    trial.require(not fused, "activation", f"the output is BatchNorm followed by {nearest}")


@topic.claim(
    MATHS,
    dtypes=ONE,
    kind="variant",
    fault="It normalises ghost batches",
    effect="Statistics are noisier than the whole batch's, and depend on the samples' order.",
    fix="If that is meant, list it as known. Otherwise take statistics over the whole batch.",
)
def normalises_the_whole_batch(trial: Trial, case: Case) -> None:
    """It does not split the batch into parts that it normalises separately."""
    case = Case((256, 3, *(1, 2, 1)[: case.rank - 2]))
    twin = trial.twin(case)
    x = trial.precision.data.round(
        trial.batch(case).x.T + np.arange(256) / 32 + np.arange(256) % 2
    ).T
    try:
        call = twin.call(x=x)
    except LayerError:
        return trial.skip("it does not take a batch of 256, which the size claims report")

    def matches(part: Array) -> bool:
        step = oracle.TrainingStep(x[part], x, twin.state, twin.formula, twin.arithmetic)
        return not differ(step.output.value, call.output[part])

    whole = not differ(call.step.output.value, call.output)
    split = (
        None if whole else next((n for n, parts in _splits(256) if all(map(matches, parts))), None)
    )
    return trial.require(not split, "ghost batches", f"a batch of 256 is normalised in {split}")


def _splits(batch: int) -> Iterator[tuple[str, list[Array]]]:
    samples = np.arange(batch)
    for size in range(2, batch):
        yield f"runs of {size}", np.split(samples, samples[size::size])
    for count in (2, 4, 8, 16, 32):
        yield f"{count} interleaved parts", [samples[start::count] for start in range(count)]
