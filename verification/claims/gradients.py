"""Backward. Upstream gradients are random: that of sum() alone is zero in training."""

import numpy as np

from verification.aspects import gradient_aspect
from verification.cases import SMALL, Case, both_modes, each_rank, in_eval, variants
from verification.cases.case import NEAR_EPS
from verification.claims.claim import MATHS, ONE, PAPER, Topic
from verification.claims.trial import Trial
from verification.conventions import PARAMETERS
from verification.oracle import Expected
from verification.precision import WIDE
from verification.subjects.features import (
    EVAL_WITH_GRAD,
    GRADIENTS,
    RUNNING_STATS,
    SECOND_ORDER,
    TORCH,
)
from verification.subjects.layer import BadResult, LayerError, Reading

topic = Topic(
    "gradients",
    PAPER,
    "The model follows a wrong gradient: it trains worse, and nothing raises.",
    explains=("gradients",),
    needs=[GRADIENTS],
)
CASES = [
    *SMALL,
    Case((3, 4, 2, 3), eps=0.7),
    Case((3, 4, 2, 3), NEAR_EPS, eps=2e-4, dtypes=WIDE),
]
TWO_MODES = both_modes([Case((3, 4, 2, 3))])
NO_EVAL_GRAD = "its eval mode has no gradients"


@topic.claim(
    MATHS,
    CASES,
    thin=5,
    fault="The input gradient in training is wrong",
    fix="Let the gradient flow through the batch mean and variance. With h the normalised input, "
    "dx = weight / sqrt(var + eps) * (dy - mean(dy) - h * mean(dy * h)).",
)
def input_gradient_in_training(trial: Trial, case: Case) -> None:
    """In training the input gradient includes the paths through the mean and the variance."""
    trial.twin(case).call(grad=True).expect_gradients("input")


@topic.claim(
    MATHS,
    CASES,
    statements=(3,),
    thin=5,
    explains=("only_scale_and_shift_are_learnt",),
    fault="The scale's or the shift's gradient in training is wrong",
    fix="dweight = sum(dy * h) and dbias = sum(dy), over every axis but the channels'.",
)
def parameter_gradients_in_training(trial: Trial, case: Case) -> None:
    """In training the scale gets sum(dy * normalised) and the shift sum(dy)."""
    twin = trial.twin(case)
    if not twin.layer.roles.keys() & set(PARAMETERS):
        return trial.skip("it has no scale or shift")
    return twin.call(grad=True).expect_gradients(*PARAMETERS)


@topic.claim(
    MATHS,
    in_eval(CASES),
    needs=[EVAL_WITH_GRAD],
    thin=5,
    fault="Gradients in eval are wrong",
    effect="Fine-tuning with frozen statistics, saliency maps and attacks get wrong gradients.",
    fix="In eval the statistics are constants: dx = dy * weight / sqrt(running_var + eps).",
)
def gradients_in_eval(trial: Trial, case: Case) -> None:
    """In eval all three gradients treat the running statistics as constants."""
    trial.twin(case).call(grad=True).expect_gradients()


@topic.claim(
    MATHS,
    both_modes(each_rank()),
    dtypes=("float64",),
    spreads=False,
    fault="Backward is not the derivative of forward",
    fix="Use the same statistics and eps in both directions.",
)
def gradient_matches_own_forward(trial: Trial, case: Case) -> None:
    """The input gradient predicts how the layer's own output changes along a random direction."""
    if not trial.differentiable(case.training):
        return trial.skip(NO_EVAL_GRAD)
    twin, x, along, size = trial.twin(case), trial.batch(case).x, trial.batch(case, 1).dy, 2.0**-16
    call = twin.call(grad=True)
    dx, exact = call.backward()["input"], call.step.gradients["input"]
    ahead, behind = (twin.call(x=x + sign * size * along) for sign in (1, -1))
    slope = np.sum(call.dy * (ahead.output - behind.output)) / (2 * size)
    right_slope = np.sum(call.dy * (ahead.step.output.value - behind.step.output.value)) / (
        2 * size
    )
    truncation = abs(right_slope - np.sum(exact.value * along))
    rounding = np.sum(abs(call.dy) * ahead.step.output.bound) / size + np.sum(
        exact.bound * abs(along)
    )
    predicted = None if dx.values is None else np.asarray(np.sum(dx.values * along))
    reading = Reading("directional derivative", predicted, gradient_aspect(case.training))
    return trial.expect(reading, Expected(np.asarray(slope), np.asarray(2 * truncation + rounding)))


@topic.claim(
    MATHS,
    both_modes(
        variants([Case((3, 4, 2, 3))], "input", "weight", "bias", "weight,bias", "input,weight")
    ),
    thin=5,
    needs=[TORCH],
    spreads=False,
    fault="A gradient goes wrong when another is not needed",
    effect="The first layer of a model, or one with frozen parameters, gets wrong gradients.",
    fix="Compute what dx needs whether or not the weight and bias want their own gradients.",
)
def each_gradient_stands_alone(trial: Trial, case: Case) -> None:
    """Each gradient is right when only some of input, scale and shift require one."""
    twin, wanted = trial.twin(case), case.variant.split(",")
    if not trial.differentiable(case.training) or set(wanted) - {"input", *twin.layer.roles}:
        return trial.skip("it has no such gradient")
    paths = [twin.layer.roles.get(role, "") for role in PARAMETERS]
    if any(path[-1:].isdigit() for path in paths):
        return trial.skip("its parameters are parts of one container")
    for role in PARAMETERS:
        if role not in wanted and role in twin.layer.roles:
            twin.torch.freeze(role)
    call = twin.call(grad_mode="enable_grad", requires_grad="input" in wanted)
    return call.expect_gradients(*wanted)


@topic.claim(
    MATHS,
    variants(TWO_MODES, "two steps", "one graph twice"),
    dtypes=WIDE,
    needs=[TORCH],
    spreads=False,
    fault="Gradients do not accumulate",
    effect="Gradient accumulation, and a second backward through one graph, go wrong.",
    fix="Return gradients to autograd instead of assigning .grad, and leave saved tensors intact.",
)
def gradients_accumulate(trial: Trial, case: Case) -> None:
    """A second backward pass, through a new graph or the same one, adds to the gradients."""
    if not trial.differentiable(case.training):
        return trial.skip(NO_EVAL_GRAD)
    twin = trial.twin(case)
    first = twin.call(grad=True)
    first.backward(keep_graph=True)
    second = twin.call(draw=1, grad=True) if case.variant == "two steps" else first
    for name, reading in second.backward().items():
        expected = second.step.gradients[name]
        if name != "input" or second is first:
            expected += first.step.gradients[name]
        trial.expect(reading, expected, twin.layer)
    return None


@topic.claim(
    MATHS,
    both_modes(each_rank()),
    thin=5,
    needs=[TORCH],
    spreads=False,
    fault="A layer used twice in one graph gives wrong gradients",
    effect="Siamese networks, GAN discriminators and recurrent use go wrong.",
    fix="Keep what backward needs on the call's context, not on the layer.",
)
def layer_can_be_used_twice(trial: Trial, case: Case) -> None:
    """Two forward calls before one backward each keep their own statistics."""
    if not trial.differentiable(case.training):
        return trial.skip(NO_EVAL_GRAD)
    twin = trial.twin(case)
    calls = [twin.call(draw=draw, grad=True) for draw in (0, 1)]
    twin.torch.backpropagate([(call.run, call.dy) for call in calls])
    for call in calls:
        call.expect_gradients("input", found=twin.torch.gradients(call.run))
    for name, reading in twin.torch.gradients(calls[0].run).items():
        if name != "input":
            total = calls[0].step.gradients[name] + calls[1].step.gradients[name]
            trial.expect(reading, total, twin.layer)
    return None


@topic.claim(
    MATHS,
    TWO_MODES,
    dtypes=ONE,
    needs=[TORCH, EVAL_WITH_GRAD],
    spreads=False,
    fault="Backward follows the layer's present mode",
    fix="Record the mode on the call's context in forward.",
)
def backward_keeps_the_mode_of_its_forward(trial: Trial, case: Case) -> None:
    """Switching the mode between forward and backward does not change the gradients."""
    twin = trial.twin(case)
    call = twin.call(grad=True)
    twin.torch.set_mode(not case.training)
    call.expect_gradients()


@topic.claim(
    MATHS,
    in_eval(each_rank()),
    dtypes=ONE,
    needs=[TORCH, EVAL_WITH_GRAD, RUNNING_STATS],
    spreads=False,
    fault="Eval's backward reads statistics that changed after its forward",
    effect="A training step between an eval forward and its backward spoils the gradients.",
    fix="Save a copy of the statistics for backward, or let autograd's version check raise.",
)
def backward_keeps_the_statistics_of_its_forward(trial: Trial, case: Case) -> None:
    """After a later training step, an eval call's backward uses the old statistics, or raises."""
    twin = trial.twin(case)
    call = twin.call(grad=True)
    twin.call(True, draw=1)
    try:
        call.expect_gradients()
    except LayerError as error:
        trial.require(not isinstance(error, BadResult), "backward", str(error), error.aspect)


@topic.claim(
    MATHS,
    both_modes([*each_rank(), Case((3, 4, 2, 3), eps=0.7), Case((3, 4, 2, 3), off=("affine",))]),
    dtypes=WIDE,
    needs=[SECOND_ORDER],
    spreads=False,
    fault="Second-order gradients are wrong or missing",
    effect="Gradient penalties and meta-learning go wrong.",
    fix="When backward runs with grad mode on, recompute the statistics from the saved input "
    "with differentiable operations. A Subject can declare lacks=['second_order'].",
)
def second_order_gradients(trial: Trial, case: Case) -> None:
    """The input gradient can itself be differentiated, in the input, the scale and dy."""
    if not trial.differentiable(case.training):
        return trial.skip(NO_EVAL_GRAD)
    twin, along = trial.twin(case), trial.batch(case, 1).dy
    call = twin.call(grad=True)
    found = twin.torch.second_order(call.run, call.dy, along)
    for name, expected in call.step.second_order(along).items():
        if name in found:
            trial.expect(found[name], expected, twin.layer)
    return None
