"""The tutorial's statements, each measured on a subject. The outcomes stand outside the gate."""

import importlib.util
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from verification.cases import EXAMPLE
from verification.conventions import CONVENTIONS, INITIAL_STATE, STATISTICS
from verification.errors import UsageError
from verification.precision import Array
from verification.subjects import bundled, features, loader
from verification.subjects.layer import Layer, LayerError
from verification.subjects.profile import Profile, profile_of
from verification.subjects.rig import by_channel, output
from verification.subjects.torch_layer import TorchLayer

CONFIRMED, REFUTED, CONDITIONAL, NOT_MEASURED = (
    "confirmed",
    "refuted",
    "conditional",
    "not_measured",
)
Result = tuple[str, Any, Any, str]  # outcome, predicted, measured, note
STATEMENTS: dict[int, tuple[Callable[["Bench"], Result], tuple[str, ...]]] = {}
UNTRACKED = features.option("track_running_stats")
VALUES = np.arange(1.0, 5.0)


def statement(number: int, *needs: str) -> Callable[[Callable[["Bench"], Result]], None]:
    def register(measure: Callable[["Bench"], Result]) -> None:
        STATEMENTS[number] = measure, needs

    return register


def measure_all(profile: Profile) -> list[dict[str, Any]]:
    bench, records = Bench(profile), []
    for number, (measure, needs) in STATEMENTS.items():
        reason = next((profile.lacks[need] for need in needs if need in profile.lacks), "")
        try:
            outcome, predicted, measured, note = (
                (NOT_MEASURED, "", "", reason) if reason else measure(bench)
            )
        except LayerError as error:
            outcome, predicted, measured, note = NOT_MEASURED, "", "", str(error)
        records.append(
            {
                "id": number,
                "statement": " ".join((inspect.getdoc(measure) or "").split()),
                "subject": profile.subject.name,
                "outcome": outcome,
                "predicted": shown(predicted),
                "measured": shown(measured),
                "note": note,
            }
        )
    return records


def shown(value: Any) -> str:
    return value if isinstance(value, str) else ", ".join(f"{v:.6g}" for v in np.ravel(value))


def gap(first: Any, second: Any) -> float:
    """The largest difference, to five decimals."""
    return round(float(np.abs(first - second).max()), 5)


class Bench:
    """One-channel layers, by default with scale 1, shift 0 and a momentum of 0.1."""

    def __init__(self, profile: Profile) -> None:
        self.profile, self.rig = profile, profile.rig
        self.tolerance = max(1e-4, 8 * self.rig.precision.data.roundoff)
        self.rng = np.random.default_rng(0)

    def layer(self, state: dict[str, float] | None = None, **options: Any) -> Layer:
        if "momentum" in self.rig.driver.options:
            options.setdefault("momentum", 0.1)
        layer = self.rig.driver.build(
            1, self.rig.rank, self.rig.precision, self.rig.device, **options
        )
        layer.write(
            {role: np.full(1, value) for role, value in (INITIAL_STATE | (state or {})).items()}
        )
        return layer

    def run(self, layer: Layer, values: Array = VALUES, training: bool = True, **how: Any) -> Array:
        shape = (
            EXAMPLE.at_rank(self.rig.rank).shape
            if len(values) == 4
            else (-1, *[1] * (self.rig.rank - 1))
        )
        return output(
            layer, self.rig.precision.data.round(values).reshape(shape), training, **how
        ).ravel()

    def trained(self, **options: Any) -> Layer:
        self.run(layer := self.layer(**options))
        return layer

    def read(self, layer: Layer, role: str) -> float:
        return float(layer.values(role)[0])

    def normalised(self, mean: float = 2.5, var: float = 1.25) -> Array:
        return (VALUES - mean) / np.sqrt(var + self.profile.formula.eps)

    def near(self, first: Any, second: Any) -> bool:
        return bool(np.allclose(first, second, rtol=self.tolerance, atol=self.tolerance))

    def compare(self, predicted: Any, measured: Any, note: str = "", otherwise: str = "") -> Result:
        holds = self.near(predicted, measured)
        return (CONFIRMED if holds else REFUTED), predicted, measured, note if holds else otherwise


def graded(in_general: bool, under_the_condition: bool) -> str:
    return REFUTED if not under_the_condition else CONFIRMED if in_general else CONDITIONAL


@statement(1)
def _(bench: Bench) -> Result:
    """Training normalises with the batch's mean and biased variance."""
    return bench.compare(bench.normalised(), bench.run(bench.layer()))


@statement(2)
def _(bench: Bench) -> Result:
    """Statistics are per channel, over the batch and all positions."""
    rig, worst = bench.rig, 0.0
    for rank in bench.profile.ranks(rig.precision)[0]:
        x = rig.driver.probe(rank, 3) + np.arange(3).reshape(-1, *[1] * (rank - 2))
        layer = rig.driver.build(3, rank, rig.precision, rig.device)
        layer.write({"weight": np.ones(3), "bias": np.zeros(3)})
        rows = by_channel(x)
        right = (rows.T - rows.mean(1)) / np.sqrt(rows.var(1) + bench.profile.formula.eps)
        worst = max(worst, gap(by_channel(output(layer, x, True)), right.T))
    return bench.compare(0, worst, "The largest difference from that formula, over its ranks.")


@statement(3, features.AFFINE, features.MODULE)
def _(bench: Bench) -> Result:
    """The output is gamma * normalised + beta; both are learnt, and the statistics are not."""
    layer = bench.layer({"weight": 2, "bias": 3})
    assert isinstance(layer, TorchLayer)
    outcome, predicted, measured, _ = bench.compare(2 * bench.normalised() + 3, bench.run(layer))
    learnt = [
        r
        for r in INITIAL_STATE
        if r in layer.roles and getattr(layer.find(r), "requires_grad", False)
    ]
    outcome = outcome if learnt == ["weight", "bias"] else REFUTED
    return outcome, predicted, measured, f"With gamma 2 and beta 3. Learnt: {', '.join(learnt)}."


@statement(4, features.READABLE_STATS, features.OWN_STATE)
def _(bench: Bench) -> Result:
    """The running mean and variance start at 0 and 1."""
    return bench.compare([0, 1], [bench.read(bench.rig.build(), role) for role in STATISTICS])


@statement(5, features.READABLE_STATS)
def _(bench: Bench) -> Result:
    """running_mean = (1 - momentum) * running_mean + momentum * batch_mean, with momentum 0.1."""
    return bench.compare(0.25, bench.read(bench.trained(), "running_mean"))


@statement(6, features.READABLE_STATS)
def _(bench: Bench) -> Result:
    """running_var follows the same rule, with the same biased batch variance."""
    measured = bench.read(bench.trained(), "running_var")
    unbiased = bench.near(measured, 0.9 + 0.1 * 1.25 * 4 / 3)
    right = "It tracks the unbiased variance: 0.9 + 0.1 * 1.25 * 4/3." if unbiased else ""
    return bench.compare(1.025, measured, otherwise=right)


@statement(7, features.READABLE_STATS)
def _(bench: Bench) -> Result:
    """Momentum is usually 0.9, and weights the old value."""
    driver = bench.rig.driver
    as_typed = (
        {"momentum": driver.argument("momentum", 0.9)} if "momentum" in driver.options else {}
    )
    measured = bench.read(bench.trained(**as_typed), "running_mean")
    outcome = graded(
        bench.near(measured, 0.25), bench.near(bench.read(bench.trained(), "running_mean"), 0.25)
    )
    note = "Only in the other convention: here momentum weights the new batch, so pass 0.1."
    return outcome, 0.25, measured, note * (outcome == CONDITIONAL)


@statement(8, features.READABLE_STATS)
def _(bench: Bench) -> Result:
    """The running statistics have no effect on training."""
    results, grad = [], features.GRADIENTS not in bench.profile.lacks
    for state in ({}, {"running_mean": 50.0, "running_var": 9.0}):
        layer, x = bench.layer(state), VALUES.reshape(EXAMPLE.at_rank(bench.rig.rank).shape)
        run = layer.run(x, True, requires_grad=grad)
        readings = [run.output, *(layer.backward(run, x**2).values() if grad else ())]
        results.append(np.concatenate([r.values.ravel() for r in readings if r.values is not None]))
    note = "The largest change in output and gradients when the statistics are 50 and 9."
    return bench.compare(0, gap(*results), note, note)


@statement(9, features.READABLE_STATS, features.EVAL)
def _(bench: Bench) -> Result:
    """Eval normalises with the running statistics, and leaves them alone."""
    layer = bench.trained()
    before = [bench.read(layer, role) for role in STATISTICS]
    outcome, *rest = bench.compare(
        bench.normalised(*before), bench.run(layer, training=False), "After one training step."
    )
    return (
        outcome if before == [bench.read(layer, role) for role in STATISTICS] else REFUTED
    ), *rest  # type: ignore[return-value]


@statement(10, features.MODULE, features.EVAL)
def _(bench: Bench) -> Result:
    """Setting layer.training = False enters eval."""
    layer = bench.layer()
    assert isinstance(layer, TorchLayer)
    layer.set_mode(True)
    torch.nn.Sequential(layer.module).training = False
    note = "On a container it does not reach the layer." * layer.module.training
    layer.module.training = False
    return bench.compare(bench.normalised(0, 1), bench.run(layer), note)


@statement(11, features.MODULE, features.EVAL, features.READABLE_STATS)
def _(bench: Bench) -> Result:
    """Grad mode tells training from prediction."""
    means = []
    for training, grad_mode in ((False, "enable_grad"), (True, "no_grad"), (False, "no_grad")):
        bench.run(layer := bench.trained(), training=training, grad_mode=grad_mode)
        means.append(bench.read(layer, "running_mean"))
    outcome = graded(bench.near(means[:2], [0.475, 0.25]), bench.near(means[2], 0.25))
    note = "The running mean after a second batch, under .eval() with grad and .train() without."
    condition = (
        " It holds only where .eval() and no_grad are used together: the two are independent."
    )
    return outcome, [0.475, 0.25], means[:2], note + condition * (outcome == CONDITIONAL)


@statement(12, UNTRACKED, features.OWN_STATE)
def _(bench: Bench) -> Result:
    """With track_running_stats=False there are no running statistics, before or after a batch."""
    paths = [path for role, path in bench.rig.driver.roles.items() if role in STATISTICS]
    layers = bench.layer(track_running_stats=False), bench.trained(track_running_stats=False)
    held = any(layer.tensor(path) is not None for layer in layers for path in paths)
    return (REFUTED if held else CONFIRMED), "None", "tensors" if held else "None", ""


@statement(13, UNTRACKED, features.EVAL)
def _(bench: Bench) -> Result:
    """With track_running_stats=False, eval uses the batch's own statistics."""
    layer = bench.trained(track_running_stats=False)
    return bench.compare(bench.normalised(), bench.run(layer, training=False))


@statement(14, UNTRACKED, features.EVAL)
def _(bench: Bench) -> Result:
    """Do not set track_running_stats=False."""
    layer, note = bench.layer(track_running_stats=False), "A lone value raises."
    first = [bench.run(layer, x, False)[0] for x in (VALUES, np.array([1.0, 0, -1, -2]))]
    with suppress(LayerError):
        note = f"A lone value gives {bench.run(layer, VALUES[:1], False)[0]:g}."
    measured = f"the value 1 gives {first[0]:.6g} in one batch, {first[1]:.6g} in another"
    return (
        (REFUTED if bench.near(*first) else CONFIRMED),
        "a prediction depends on its batch",
        measured,
        note,
    )


@statement(15)
def _(bench: Bench) -> Result:
    """num_features is the channel count; the defaults are eps 1e-5 and momentum 0.1."""
    found = [bench.profile.fingerprint.eps, bench.profile.fingerprint.momentum]
    if None in found:
        return NOT_MEASURED, [1e-5, 0.1], "", "No convention fits its behaviour."
    return (CONFIRMED if found == [1e-5, 0.1] else REFUTED), [1e-5, 0.1], found, ""


@statement(16, features.READABLE_STATS)
def _(bench: Bench) -> Result:
    """The running statistics approximate those of the whole data set."""
    data, found = bench.rng.normal(3, 2, 60 * 64), []
    for ordered in (data, np.sort(data)):
        layer = bench.layer()
        for batch in ordered.reshape(60, 64):
            bench.run(layer, batch)
        found.append([bench.read(layer, role) for role in STATISTICS])
    truth = np.array([data.mean(), data.var()])
    standard_error = np.sqrt(0.1 / 1.9) * np.array([2 / 8, 4 * np.sqrt(2 / 63)])
    shuffled, in_order = (bool(np.all(abs(f - truth) < 5 * standard_error)) for f in found)
    note = (
        f"Mean and variance. It holds for shuffled data only: sorted, it gives {shown(found[1])}."
    )
    return graded(in_order, shuffled), truth, found[0], note * (shuffled and not in_order)


@statement(17)
def _(bench: Bench) -> Result:
    """BatchNorm maps data of any range into that of a standard normal distribution."""
    x = bench.rng.exponential(1, 4000)
    y = bench.run(bench.layer(), x)
    skew, before = (np.mean(((a - a.mean()) / a.std()) ** 3) for a in (y, x))
    outcome = graded(abs(skew) < 0.2, abs(y.mean()) < 0.01 and abs(y.var() - 1) < 0.01)
    note = (
        f"Mean, variance and skewness, for exponential input of skewness {before:.4g}. "
        "It holds for location and scale only: the shape stays."
    )
    return outcome, [0, 1, 0], [round(y.mean(), 4) + 0.0, round(y.var(), 4), round(skew, 3)], note


@statement(18, features.AFFINE)
def _(bench: Bench) -> Result:
    """The order of values is kept."""
    up, down = (np.argsort(bench.run(bench.layer({"weight": gamma}))) + 1 for gamma in (1, -1))
    note = f"It holds within a channel, for gamma > 0: gamma = -1 gives {shown(down)}."
    return graded(bench.near(down, VALUES), bench.near(up, VALUES)), VALUES, up, note


@statement(19)
def _(bench: Bench) -> Result:
    """Absolute differences between samples shrink, and relative ones stay."""
    wide, narrow = (np.diff(bench.run(bench.layer(), VALUES / divisor)) for divisor in (1, 100))
    outcome = graded(bool(narrow[0] < 0.01), bool(wide[0] < 1) and bench.near(wide, wide[0]))
    note = "Ratios stay. Differences shrink only where the std exceeds gamma."
    return outcome, "a gap of 0.01 shrinks", f"it becomes {narrow[0]:.2g}", note


@statement(20)
def _(bench: Bench) -> Result:
    """eps differs between frameworks."""
    profile, found = bench.profile, {}
    if profile.subject.layer is bundled.torch_layer:
        for name, module in (("keras", "keras"), ("flax", "flax"), ("onnx", "onnxruntime")):
            with suppress(UsageError):
                if importlib.util.find_spec(module):
                    found[name] = profile_of(
                        loader.load(name, {}), profile.wanted, "cpu"
                    ).fingerprint.eps
    elif features.TORCH in profile.lacks:
        found["this layer"] = profile.fingerprint.eps
    if not found:
        return NOT_MEASURED, "", "", "It needs Keras, Flax or ONNX Runtime beside torch."
    found["torch"] = profile_of(bundled.TORCH, CONVENTIONS["torch"], "cpu").fingerprint.eps
    measured = ", ".join(f"{name} {eps}" for name, eps in found.items())
    if len(set(found.values())) > 1:
        return CONFIRMED, "different values", measured, ""
    return CONDITIONAL, "different values", measured, "Not between these."


@statement(21, features.EVAL, features.RUNNING_STATS)
def _(bench: Bench) -> Result:
    """Put BatchNorm after a convolution."""
    plain, convolved = (bench.run(bench.layer(), x) for x in (VALUES * 8, VALUES * 24 + 5))
    at_zero, *rest = bench.run(bench.trained(), VALUES - 1, False)
    bend = gap(np.diff([at_zero, *rest], 2), 0)
    note = (
        "How much a convolution's bias and positive scale change the training output, and how far "
        "eval is from a straight line, which would fold into the convolution."
    )
    return bench.compare([0, 0], [gap(plain, convolved), bend], note, note)


@statement(22)
def _(bench: Bench) -> Result:
    """BatchNorm makes training converge faster."""
    return NOT_MEASURED, "", "", "Run bnverify experiment."


@statement(23, features.EVAL, features.MODULE)
def _(bench: Bench) -> Result:
    """The layer can stand in for torch's."""
    rig = bench.rig
    own, stock = (
        rig.build(),
        rig.driven(
            subject=bundled.TORCH,
            plan=(("", "C"), ("", "rank")),
            defaults={},
            channel_axis=1,
            warm_up="",
        ).build(),
    )
    gaps = [
        gap(output(own, rig.x, training, grad_mode="enable_grad"), output(stock, rig.x, training))
        for training in (True, False)
    ]
    note = "The largest difference from a new torch layer, in a training step and then in eval."
    return bench.compare([0, 0], gaps, note, note)
