"""Act out a case with all of the sweep's factors, and judge all that it touches."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import torch

from verification.harness.checker import Checker
from verification.harness.fitting import other_precision
from verification.harness.pair import Call, Pair
from verification.reference.cases import Case
from verification.reference.conventions import PARAMETERS, ROLES, STATISTICS
from verification.reference.oracle import Expected, TrainingStep, exactly
from verification.reference.precision import Precision
from verification.reference.stages import (
    COUNTER,
    DTYPE,
    RUNNING_STATISTICS,
    SAVED,
    TRAINING_GRADIENTS,
)
from verification.subjects.discover import features
from verification.subjects.drive.layer import LayerError, Reading
from verification.subjects.drive.placement import to_array
from verification.subjects.functions.binding import meanings_in


def expect_scenario(checker: Checker, case: Case) -> None:
    pair, earlier_gradients = _prepared(checker, case)
    steps = pair.counter()
    if case.cumulative:
        pair.formula = replace(pair.formula, momentum=1 / (steps + 1))
    call = _forward(pair, case)
    _expect_intact(call, "input", call.run.x, checker.batch(case).x)
    call.expect_output()
    pair.expect_statistics()
    if checker.has(features.SAVED) and not (checker.strict or case.under):
        _expect_saved(call)
    if (checker.strict or case.under) and checker.has(features.TORCH):
        _expect_bookkeeping(call, steps)
    if wanted := _wanted_gradients(pair, case):
        _expect_backward(call, wanted, earlier_gradients)


def _prepared(checker: Checker, case: Case) -> tuple[Pair, dict[str, Reading]]:
    """The layer as the judged call finds it, and the gradients that it already holds."""
    pair = Pair(checker, case, momentum=None) if case.cumulative else Pair(checker, case)
    if not case.deterministic:
        torch.set_deterministic_debug_mode("default")
    for roles, layout in (
        (PARAMETERS, case.parameter_layout),
        (STATISTICS, case.statistics_layout),
    ):
        for role in roles:
            if role in pair.layer.roles and layout != "contiguous":
                pair.torch.lay_out(role, layout)
            if role in case.frozen and role in pair.layer.roles:
                pair.torch.freeze(role)
    if case.before == "none":
        return pair, {}
    with suppress(LayerError):
        gradients = _call_before(pair, case)
        values = [g.values for g in gradients.values() if g.values is not None]
        if all(np.isfinite(v).all() for v in (*values, *(getattr(pair.state, r) for r in ROLES))):
            return pair, gradients
    # The earlier call is itself at fault, which the scenarios that judge it will show.
    return _prepared(checker, case.but(before="none"))


def _call_before(pair: Pair, case: Case) -> dict[str, Reading]:
    earlier, own = earlier_case(case), pair.checker.precision
    other = other_precision(pair.checker) if case.before == "other_dtype" else None
    if other:
        _take_dtype(pair, other, own)
    if case.cumulative:
        pair.formula = replace(pair.formula, momentum=1 / (pair.counter() + 1))
    call = _forward(pair, earlier.but(autocast=case.autocast and not other), judged=False)
    gradients = call.backward() if _wanted_gradients(pair, earlier) else {}
    if other:
        _take_dtype(pair, own, other)
    pair.adopt_state()
    if case.before == "other_state" or (other and other.state != own.state):
        pair.write(pair.checker.batch(case, 2).state)
    if case.backward == "accumulated":
        return {name: reading for name, reading in gradients.items() if name != "input"}
    if gradients and pair.checker.has(features.TORCH):
        pair.torch.clear_gradients()
    return {}


def earlier_case(case: Case) -> Case:
    batch, *rest = case.shape
    # A layer that rebinds its statistics in inference mode could not be written to afterwards.
    without_grad = "no_grad" if case.training else "inference_mode"
    with_grad = case.grad_mode == "enable_grad"
    changes: dict[str, dict[str, object]] = {
        "smaller_batch": {"shape": (batch - max(batch // 3, 1), *rest)},
        "larger_batch": {"shape": (batch + max(batch // 3, 1), *rest)},
        "other_image": {"shape": (*case.shape[:-1], case.shape[-1] + 1)},
        "other_layout": dict.fromkeys(
            ("x_layout", "dy_layout"),
            "contiguous"
            if case.x_layout != "contiguous"
            else "channels_last"
            if case.rank > 2
            else "transposed",
        ),
        "other_mode": {"training": not case.training},
        "other_grad_mode": {"grad_mode": without_grad if with_grad else "enable_grad"},
    }
    usual = {"grad_mode": "enable_grad" if with_grad else "no_grad"}
    return case.but(**(usual | changes.get(case.before, {})))


def _take_dtype(pair: Pair, new: Precision, old: Precision) -> None:
    pair.torch.set_precision(new)
    if new.state != old.state:
        pair.torch.cast()


def _forward(pair: Pair, case: Case, judged: bool = True) -> Call:
    checker = pair.checker
    # A layer whose mode follows grad mode must be left to the grad mode that its mode needs.
    grad_mode = case.grad_mode if checker.has(features.EVAL_WITH_GRAD) else None
    half = checker.precision.data.name if checker.precision.is_half else "bfloat16"
    return pair.call(
        case=case,
        draw=0 if judged else 1,
        judged=judged,
        grad="input" not in case.frozen,
        grad_mode=grad_mode,
        offset=case.x_offset,
        autocast=getattr(torch, half) if case.autocast else None,
    )


def _wanted_gradients(pair: Pair, case: Case) -> list[str]:
    if case.grad_mode != "enable_grad" or not pair.checker.differentiable(case.training):
        return []
    held = ("input", *(role for role in PARAMETERS if role in pair.layer.roles))
    return [
        name for name in held if name not in {*case.frozen, *pair.checker.driver.handling.constant}
    ]


def _expect_intact(call: Call, name: str, tensor: object, values: np.ndarray) -> None:
    if isinstance(tensor, torch.Tensor):
        found = call.pair.layer.from_own_axis(to_array(tensor))
        call.pair.checker.score.compared.add(name)
        if not np.array_equal(found, values):
            call.pair.checker.expect(Reading(name, found), exactly(values))


def _expect_saved(call: Call) -> None:
    step, function = getattr(call.step, "inner", call.step), call.pair.checker.driver.subject.layer
    # What its backward calls a variance may be one, or an inverse std. The gradients judge it.
    judged = 1 if "saved_spread" in meanings_in(getattr(function, "backward_binding", ())) else 2
    if isinstance(step, TrainingStep):
        saved = getattr(call.pair.torch.module, "saved", ())  # stock torch, as a witness, has none
        for name, tensor, right in zip(SAVED[:judged], saved, step.saved, strict=False):
            values = to_array(tensor) if isinstance(tensor, torch.Tensor) else None
            call.pair.checker.expect(Reading(name, values, TRAINING_GRADIENTS), right)


def _expect_bookkeeping(call: Call, steps_before: int) -> None:
    pair, got, wanted = call.pair, call.run.y.dtype, call.run.x.dtype
    pair.checker.require(got == wanted, DTYPE, f"the output is {got}, expected {wanted}")
    if pair.tracks and pair.checker.has(features.COUNTER):
        steps, right = pair.counter(), steps_before + call.case.training
        message = f"{COUNTER} is {steps}, expected {right}"
        pair.checker.require(steps == right, COUNTER, message, RUNNING_STATISTICS)


def _expect_backward(call: Call, wanted: list[str], earlier: dict[str, Reading]) -> None:
    pair, case, checker = call.pair, call.case, call.pair.checker
    expected = {name: call.step.gradients[name] for name in wanted}
    if case.backward == "after_another_forward":
        _forward(pair, case, judged=False)
    found = call.backward(
        keep_graph=case.backward == "twice", create_graph=case.backward == "with_create_graph"
    )
    if checker.has(features.TORCH):
        _expect_intact(call, "upstream gradient", pair.torch.upstream[0], call.dy)
    if case.backward == "twice":
        found, expected = call.backward(), {name: once + once for name, once in expected.items()}
    for name in wanted:
        held = earlier[name].values if name in earlier else None
        total: Expected = expected[name]
        if held is not None:  # adding to it rounds once more
            total += pair.arithmetic.stored(held, np.zeros_like(held), checker.precision.state)
        checker.expect(found[name], total, pair.layer)
