"""Each statement of the tutorial, with the measurement that settles it."""

import importlib.util
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from verification.common.errors import UsageError
from verification.harness.example import (
    CONDITIONAL,
    CONFIRMED,
    NOT_MEASURED,
    REFUTED,
    VALUES,
    Example,
    Result,
    gap,
    graded,
    shown,
)
from verification.reference.cases import EXAMPLE
from verification.reference.conventions import CONVENTIONS, INITIAL_STATE, STATISTICS
from verification.subjects import bundled, loader
from verification.subjects.discover import features
from verification.subjects.discover.discovery import discover
from verification.subjects.discover.probe import by_channel, output
from verification.subjects.drive.layer import LayerError
from verification.subjects.drive.torch_layer import TorchLayer

Measure = Callable[[Example], Result]
STATEMENTS: dict[int, tuple[Measure, tuple[str, ...]]] = {}  # with the features that each needs
UNTRACKED = features.option("track_running_stats")


def statement(number: int, *needs: str) -> Callable[[Measure], Measure]:
    def register(measure: Measure) -> Measure:
        STATEMENTS[number] = measure, needs
        return measure

    return register


@statement(1)
def batch_statistics(example: Example) -> Result:
    """Training normalises with the batch's mean and biased variance."""
    return example.compare(example.normalised(), example.run(example.layer()))


@statement(2)
def per_channel(example: Example) -> Result:
    """Statistics are per channel, over the batch and all positions."""
    probe, worst = example.probe, 0.0
    for rank in example.discovery.ranks(probe.precision)[0]:
        x = probe.driver.probe_input(rank, 3) + np.arange(3).reshape(-1, *[1] * (rank - 2))
        layer = probe.driver.build(3, rank, probe.precision, probe.device)
        layer.write({"weight": np.ones(3), "bias": np.zeros(3)})
        rows = by_channel(x)
        right = (rows.T - rows.mean(1)) / np.sqrt(rows.var(1) + example.discovery.formula.eps)
        worst = max(worst, gap(by_channel(output(layer, x, True)), right.T))
    return example.compare(0, worst, "The largest difference from that formula, over its ranks.")


@statement(3, features.AFFINE, features.MODULE)
def scale_and_shift(example: Example) -> Result:
    """The output is gamma * normalised + beta; both are learnt, and the statistics are not."""
    layer = example.layer({"weight": 2, "bias": 3})
    assert isinstance(layer, TorchLayer)
    outcome, predicted, measured, _ = example.compare(
        2 * example.normalised() + 3, example.run(layer)
    )
    learnt = [
        r
        for r in INITIAL_STATE
        if r in layer.roles and getattr(layer.find(r), "requires_grad", False)
    ]
    outcome = outcome if learnt == ["weight", "bias"] else REFUTED
    return outcome, predicted, measured, f"With gamma 2 and beta 3. Learnt: {', '.join(learnt)}."


@statement(4, features.READABLE_STATS, features.OWN_STATE)
def start_values(example: Example) -> Result:
    """The running mean and variance start at 0 and 1."""
    return example.compare(
        [0, 1], [example.read(example.probe.build(), role) for role in STATISTICS]
    )


@statement(5, features.READABLE_STATS)
def mean_update(example: Example) -> Result:
    """running_mean = (1 - momentum) * running_mean + momentum * batch_mean, with momentum 0.1."""
    return example.compare(0.25, example.read(example.trained(), "running_mean"))


@statement(6, features.READABLE_STATS)
def variance_update(example: Example) -> Result:
    """running_var follows the same rule, with the same biased batch variance."""
    measured = example.read(example.trained(), "running_var")
    unbiased = example.near(measured, 0.9 + 0.1 * 1.25 * 4 / 3)
    right = "It tracks the unbiased variance: 0.9 + 0.1 * 1.25 * 4/3." if unbiased else ""
    return example.compare(1.025, measured, otherwise=right)


@statement(7, features.READABLE_STATS)
def momentum_of_old_value(example: Example) -> Result:
    """Momentum is usually 0.9, and weights the old value."""
    driver = example.probe.driver
    as_typed = (
        {"momentum": driver.argument("momentum", 0.9)} if "momentum" in driver.options else {}
    )
    measured = example.read(example.trained(**as_typed), "running_mean")
    outcome = graded(
        example.near(measured, 0.25),
        example.near(example.read(example.trained(), "running_mean"), 0.25),
    )
    note = "Only in the other convention: here momentum weights the new batch, so pass 0.1."
    return outcome, 0.25, measured, note * (outcome == CONDITIONAL)


@statement(8, features.READABLE_STATS)
def statistics_in_training(example: Example) -> Result:
    """The running statistics have no effect on training."""
    results, grad = [], features.GRADIENTS not in example.discovery.lacks
    for state in ({}, {"running_mean": 50.0, "running_var": 9.0}):
        layer, x = example.layer(state), VALUES.reshape(EXAMPLE.at_rank(example.probe.rank).shape)
        run = layer.run(x, True, requires_grad=grad)
        readings = [run.output, *(layer.backward(run, x**2).values() if grad else ())]
        results.append(np.concatenate([r.values.ravel() for r in readings if r.values is not None]))
    note = "The largest change in output and gradients when the statistics are 50 and 9."
    return example.compare(0, gap(*results), note, note)


@statement(9, features.READABLE_STATS, features.EVAL)
def statistics_in_eval(example: Example) -> Result:
    """Eval normalises with the running statistics, and leaves them alone."""
    layer = example.trained()
    before = [example.read(layer, role) for role in STATISTICS]
    predicted, measured = example.normalised(*before), example.run(layer, training=False)
    kept = before == [example.read(layer, role) for role in STATISTICS]
    outcome = CONFIRMED if kept and example.near(predicted, measured) else REFUTED
    return outcome, predicted, measured, "After one training step."


@statement(10, features.MODULE, features.EVAL)
def training_attribute(example: Example) -> Result:
    """Setting layer.training = False enters eval."""
    layer = example.layer()
    assert isinstance(layer, TorchLayer)
    layer.set_mode(True)
    torch.nn.Sequential(layer.module).training = False
    note = "On a container it does not reach the layer." * layer.module.training
    layer.module.training = False
    return example.compare(example.normalised(0, 1), example.run(layer), note)


@statement(11, features.MODULE, features.EVAL, features.READABLE_STATS)
def grad_mode(example: Example) -> Result:
    """Grad mode tells training from prediction."""
    means = []
    for training, grad_mode in ((False, "enable_grad"), (True, "no_grad"), (False, "no_grad")):
        example.run(layer := example.trained(), training=training, grad_mode=grad_mode)
        means.append(example.read(layer, "running_mean"))
    outcome = graded(example.near(means[:2], [0.475, 0.25]), example.near(means[2], 0.25))
    note = "The running mean after a second batch, under .eval() with grad and .train() without."
    condition = (
        " It holds only where .eval() and no_grad are used together: the two are independent."
    )
    return outcome, [0.475, 0.25], means[:2], note + condition * (outcome == CONDITIONAL)


@statement(12, UNTRACKED, features.OWN_STATE)
def untracked_state(example: Example) -> Result:
    """With track_running_stats=False there are no running statistics, before or after a batch."""
    paths = [path for role, path in example.probe.driver.roles.items() if role in STATISTICS]
    layers = example.layer(track_running_stats=False), example.trained(track_running_stats=False)
    held = any(layer.tensor(path) is not None for layer in layers for path in paths)
    return (REFUTED if held else CONFIRMED), "None", "tensors" if held else "None", ""


@statement(13, UNTRACKED, features.EVAL)
def untracked_eval(example: Example) -> Result:
    """With track_running_stats=False, eval uses the batch's own statistics."""
    layer = example.trained(track_running_stats=False)
    return example.compare(example.normalised(), example.run(layer, training=False))


@statement(14, UNTRACKED, features.EVAL)
def untracked_advice(example: Example) -> Result:
    """Do not set track_running_stats=False."""
    layer, note = example.layer(track_running_stats=False), "A lone value raises."
    first = [example.run(layer, x, False)[0] for x in (VALUES, np.array([1.0, 0, -1, -2]))]
    with suppress(LayerError):
        note = f"A lone value gives {example.run(layer, VALUES[:1], False)[0]:g}."
    measured = f"the value 1 gives {first[0]:.6g} in one batch, {first[1]:.6g} in another"
    return (
        (REFUTED if example.near(*first) else CONFIRMED),
        "a prediction depends on its batch",
        measured,
        note,
    )


@statement(15)
def defaults(example: Example) -> Result:
    """num_features is the channel count; the defaults are eps 1e-5 and momentum 0.1."""
    found = [example.discovery.fingerprint.eps, example.discovery.fingerprint.momentum]
    if None in found:
        return NOT_MEASURED, [1e-5, 0.1], "", "No convention fits its behaviour."
    return (CONFIRMED if found == [1e-5, 0.1] else REFUTED), [1e-5, 0.1], found, ""


@statement(16, features.READABLE_STATS)
def whole_data_set(example: Example) -> Result:
    """The running statistics approximate those of the whole data set."""
    data, found = example.rng.normal(3, 2, 60 * 64), []
    for ordered in (data, np.sort(data)):
        layer = example.layer()
        for batch in ordered.reshape(60, 64):
            example.run(layer, batch)
        found.append([example.read(layer, role) for role in STATISTICS])
    truth = np.array([data.mean(), data.var()])
    standard_error = np.sqrt(0.1 / 1.9) * np.array([2 / 8, 4 * np.sqrt(2 / 63)])
    shuffled, in_order = (bool(np.all(abs(f - truth) < 5 * standard_error)) for f in found)
    note = (
        f"Mean and variance. It holds for shuffled data only: sorted, it gives {shown(found[1])}."
    )
    return graded(in_order, shuffled), truth, found[0], note * (shuffled and not in_order)


@statement(17)
def standard_normal(example: Example) -> Result:
    """BatchNorm maps data of any range into that of a standard normal distribution."""
    x = example.rng.exponential(1, 4000)
    y = example.run(example.layer(), x)
    skew, before = (np.mean(((a - a.mean()) / a.std()) ** 3) for a in (y, x))
    outcome = graded(abs(skew) < 0.2, abs(y.mean()) < 0.01 and abs(y.var() - 1) < 0.01)
    note = (
        f"Mean, variance and skewness, for exponential input of skewness {before:.4g}. "
        "It holds for location and scale only: the shape stays."
    )
    return outcome, [0, 1, 0], [round(y.mean(), 4) + 0.0, round(y.var(), 4), round(skew, 3)], note


@statement(18, features.AFFINE)
def order(example: Example) -> Result:
    """The order of values is kept."""
    up, down = (np.argsort(example.run(example.layer({"weight": gamma}))) + 1 for gamma in (1, -1))
    note = f"It holds within a channel, for gamma > 0: gamma = -1 gives {shown(down)}."
    return graded(example.near(down, VALUES), example.near(up, VALUES)), VALUES, up, note


@statement(19)
def differences(example: Example) -> Result:
    """Absolute differences between samples shrink, and relative ones stay."""
    wide, narrow = (np.diff(example.run(example.layer(), VALUES / divisor)) for divisor in (1, 100))
    outcome = graded(bool(narrow[0] < 0.01), bool(wide[0] < 1) and example.near(wide, wide[0]))
    note = "Ratios stay. Differences shrink only where the std exceeds gamma."
    return outcome, "a gap of 0.01 shrinks", f"it becomes {narrow[0]:.2g}", note


@statement(20)
def eps_across_frameworks(example: Example) -> Result:
    """eps differs between frameworks."""
    discovery, found = example.discovery, {}
    if discovery.subject.layer is bundled.torch_layer:
        for name, module in (("keras", "keras"), ("flax", "flax"), ("onnx", "onnxruntime")):
            with suppress(UsageError):
                if importlib.util.find_spec(module):
                    found[name] = discover(
                        loader.load(name, {}), discovery.wanted, "cpu"
                    ).fingerprint.eps
    elif features.TORCH in discovery.lacks:
        found["this layer"] = discovery.fingerprint.eps
    if not found:
        return NOT_MEASURED, "", "", "It needs Keras, Flax or ONNX Runtime beside torch."
    found["torch"] = discover(bundled.TORCH, CONVENTIONS["torch"], "cpu").fingerprint.eps
    measured = ", ".join(f"{name} {eps}" for name, eps in found.items())
    if len(set(found.values())) > 1:
        return CONFIRMED, "different values", measured, ""
    return CONDITIONAL, "different values", measured, "Not between these."


@statement(21, features.EVAL, features.RUNNING_STATS)
def after_a_convolution(example: Example) -> Result:
    """Put BatchNorm after a convolution."""
    plain, convolved = (example.run(example.layer(), x) for x in (VALUES * 8, VALUES * 24 + 5))
    at_zero, *rest = example.run(example.trained(), VALUES - 1, False)
    bend = gap(np.diff([at_zero, *rest], 2), 0)
    note = (
        "How much a convolution's bias and positive scale change the training output, and how far "
        "eval is from a straight line, which would fold into the convolution."
    )
    return example.compare([0, 0], [gap(plain, convolved), bend], note, note)


@statement(22)
def faster_convergence(example: Example) -> Result:
    """BatchNorm makes training converge faster."""
    return NOT_MEASURED, "", "", "Run bnverify experiment."


@statement(23, features.EVAL, features.MODULE)
def stand_in(example: Example) -> Result:
    """The layer can stand in for torch's."""
    probe = example.probe
    own, stock = (
        probe.build(),
        probe.driven(
            subject=bundled.TORCH,
            plan=(("", "C"), ("", "rank")),
            defaults={},
            channel_axis=1,
            warm_up="",
        ).build(),
    )
    gaps = [
        gap(
            output(own, probe.x, training, grad_mode="enable_grad"),
            output(stock, probe.x, training),
        )
        for training in (True, False)
    ]
    note = "The largest difference from a new torch layer, in a training step and then in eval."
    return example.compare([0, 0], gaps, note, note)
