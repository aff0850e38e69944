"""Saving, loading, copying, casting and resetting."""

import copy
import io
import pickle
from contextlib import suppress

import torch

from verification.cases import Case, each_rank, variants
from verification.claims.claim import CONVENTION, MATHS, ONE, TORCH_DOCS, Topic
from verification.claims.options import SETS
from verification.claims.trial import Trial
from verification.claims.twin import Twin
from verification.conventions import INITIAL_STATE, PARAMETERS, ROLES, STATISTICS
from verification.subjects import bundled, paths
from verification.subjects.features import (
    CHECKPOINTS,
    COUNTER,
    CUMULATIVE,
    DROP_IN,
    EVAL,
    MODULE,
    OWN_STATE,
    counter_of,
    option,
)

topic = Topic(
    "state",
    TORCH_DOCS,
    "A model that was saved, copied or moved is not the one that was trained.",
    explains=("state",),
    needs=[OWN_STATE],
    spreads=False,
)
CASE = Case((3, 4, 2, 3))


def used(trial: Trial, case: Case, draw: int = 0) -> Twin:
    """A layer with a state of its own, that has trained and then predicted."""
    twin = trial.twin(case)
    twin.write(trial.batch(case, draw).state)
    twin.call(True, draw)
    if trial.has(EVAL):
        twin.call(False)
    return twin


def expect_same_layer(twin: Twin) -> None:
    """It holds the model's state, predicts with it, and trains on from it."""
    twin.expect_state()
    for training in (False, True, False) if twin.trial.has(EVAL) else (True,):
        twin.call(training, draw=3).expect_all()


@topic.claim(
    MATHS,
    variants([CASE], "", "after loading from the other"),
    dtypes=ONE,
    fault="Instances share state",
    effect="Every such layer in a model overwrites the others' statistics or parameters.",
    fix="Create each tensor in __init__, and copy values when loading.",
    spreads=True,
)
def instances_share_nothing(trial: Trial, case: Case) -> None:
    """Building, training and changing one layer leaves another alone."""
    first, second = used(trial, case), used(trial, case, draw=1)
    if case.variant and not (trial.has(MODULE) and trial.holds(state_is_saved_and_loaded)):
        return trial.skip("it does not load checkpoints")
    if case.variant:
        with second.layer.calling("load_state_dict()"):
            second.torch.module.load_state_dict(first.torch.module.state_dict())
        second.state = first.state
    for twin in (first, second):
        if trial.has(MODULE):
            twin.torch.unscriptable()
        expect_same_layer(twin)
    return None


@topic.claim(
    MATHS,
    variants([CASE], "in place", "through .data"),
    dtypes=ONE,
    needs=[EVAL],
    fault="Eval does not see a changed state",
    effect="After an optimiser step or a weight swap, eval goes on with the old values.",
    fix="Derive the scale and shift from the state on every call; keep no cache.",
)
def changed_state_takes_effect(trial: Trial, case: Case) -> None:
    """Each of the four vectors, changed between two eval calls, changes the second."""
    twin, state = used(trial, case), trial.batch(case, 1).state
    through_data = case.variant == "through .data"
    if through_data and not trial.has(MODULE):
        return trial.skip("it is no nn.Module")
    for role in ROLES:
        if through_data:
            twin.torch.through_data = True
        twin.write({role: state[role]})
        twin.call(False).expect_output()
    return None


@topic.claim(
    MATHS,
    variants(each_rank(), "into a new layer", "into a layer in use"),
    thin=5,
    needs=[CHECKPOINTS],
    explains=["checkpoints_are_exchanged_with_torch"],
    fault="Saving and loading loses state",
    effect="A reloaded model predicts with other statistics or parameters than it was saved with.",
    fix="Hold the statistics with register_buffer and the parameters as nn.Parameter.",
)
def state_is_saved_and_loaded(trial: Trial, case: Case) -> None:
    """A checkpoint carries the parameters and the running statistics into another layer."""
    source = used(trial, case)
    saved = source.layer.save()
    target = trial.layer(case) if case.variant == "into a new layer" else used(trial, case, 1).layer
    target.restore(saved)
    expect_same_layer(source.of(target))


@topic.claim(
    MATHS,
    variants([CASE], "after 3 steps", "after 20000 steps"),
    dtypes=ONE,
    needs=[CHECKPOINTS, CUMULATIVE, COUNTER],
    fault="momentum=None does not go on from a checkpoint's batch count",
    effect="With momentum=None, resumed training weights its batches wrongly.",
    fix="Keep num_batches_tracked as a persistent buffer, and use 1 / its value.",
)
def average_resumes_from_a_checkpoint(trial: Trial, case: Case) -> None:
    """With momentum=None, a reloaded layer goes on averaging from the saved batch count."""
    source, target = trial.twin(case, momentum=None), trial.twin(case, momentum=None)
    source.average_in(1, draw=0)
    steps = int(case.variant.split()[1])
    paths.get(source.torch.module, counter_of(source.torch) or "").fill_(steps)
    target.layer.restore(source.layer.save())
    resumed = source.of(target.layer)
    resumed.average_in(steps + 1, draw=1)
    resumed.expect_statistics()


@topic.claim(
    CONVENTION,
    [CASE, *(CASE.but(off=off) for off in SETS if "bias" not in off)],
    dtypes=ONE,
    needs=[DROP_IN],
    statements=(23,),
    fault="Checkpoints cannot be exchanged with torch's layer",
    effect="Pretrained weights do not load, or load into the wrong place.",
    fix="Use torch's keys and shapes: weight, bias, running_mean and running_var of shape (C,), "
    "and num_batches_tracked.",
)
def checkpoints_are_exchanged_with_torch(trial: Trial, case: Case) -> None:
    """A layer with torch's interface loads torch's checkpoints, and torch loads its own."""
    source, target = used(trial, case), trial.layer(case)
    stock = bundled.torch_layer(case.shape[1], case.rank, **dict.fromkeys(case.off, False))
    file = io.BytesIO()
    with source.layer.calling("loading its checkpoint into torch's layer"):
        stock.double().load_state_dict(source.torch.module.state_dict())
    for role in source.layer.roles:
        held = source.layer.read(role)
        same = torch.equal(getattr(stock, role).detach(), torch.tensor(held.values))
        trial.require(same, role, f"torch's layer reads another {role} from its checkpoint")
    torch.save(stock.state_dict(), file)
    target.restore(file.getvalue())
    expect_same_layer(source.of(target))


@topic.claim(
    MATHS,
    variants([CASE], "deepcopy", "pickle"),
    dtypes=ONE,
    needs=[MODULE],
    fault="A copy is not an independent equal",
    effect="EMA and teacher copies, and models sent to other processes, go wrong.",
    fix="Keep all state in plain attributes, parameters and buffers; hold no closure over self.",
)
def copies_are_independent(trial: Trial, case: Case) -> None:
    """A deep or pickled copy behaves as the original did, and then goes its own way."""
    original = used(trial, case)
    if any(isinstance(part, torch.jit.ScriptModule) for part in original.torch.module.modules()):
        return trial.skip("it is scripted, so copying it is up to TorchScript")
    if case.variant == "pickle" and not _picklable(original.torch.module):
        return trial.skip("its class is local, so nothing can pickle it")
    duplicate = (
        copy.deepcopy if case.variant == "deepcopy" else lambda m: pickle.loads(pickle.dumps(m))
    )
    twin = original.of(original.torch.copied(case.variant, duplicate))
    original.torch.unscriptable()
    original.write(trial.batch(case, 1).state)
    expect_same_layer(twin)
    return expect_same_layer(original)


def _picklable(module: torch.nn.Module) -> bool:
    with suppress(pickle.PicklingError, AttributeError):
        return bool(pickle.dumps([type(part) for part in module.modules()]))
    return False


@topic.claim(
    MATHS,
    variants([CASE], "float64", "another device"),
    dtypes=ONE,
    needs=[MODULE],
    explains=("half",),
    fault="Casts and device moves miss part of the state",
    effect="After model.to(...) part of the layer keeps its old dtype or device.",
    fix="Hold the statistics with register_buffer and the parameters as nn.Parameter.",
)
def casts_and_moves_reach_all_state(trial: Trial, case: Case) -> None:
    """.to() takes all four vectors along, keeps their values, and leaves the counter an integer."""
    twin, to_device = used(trial, case), case.variant == "another device"
    with twin.layer.calling("to()"):
        twin.torch.module.to("meta" if to_device else torch.float64)
    for role in twin.layer.roles:
        tensor = twin.torch.find(role)
        if isinstance(tensor, torch.Tensor):
            moved = tensor.is_meta if to_device else tensor.dtype == torch.float64
            trial.require(moved, role, f"{role} is still {tensor.dtype} on {tensor.device}")
    if not twin.layer.roles:
        trial.skip("it has no tensors")
    if not to_device:
        twin.expect_state()
        if counter := counter_of(twin.torch):
            whole = not paths.get(twin.torch.module, counter).is_floating_point()
            trial.require(whole, "counter", "num_batches_tracked is a floating-point tensor")


@topic.claim(
    MATHS,
    dtypes=("float64",),
    needs=[MODULE, option("dtype")],
    fault="The dtype argument misses part of the state",
    fix="Pass dtype to every floating-point tensor that __init__ creates.",
)
def dtype_argument_is_honoured(trial: Trial, case: Case) -> None:
    """A layer built with dtype=torch.float64 holds all four vectors in it."""
    twin = trial.twin(case, fresh=True, dtype=torch.float64)
    for role in twin.layer.roles:
        dtype = twin.torch.find(role).dtype
        trial.require(dtype == torch.float64, role, f"{role} is {dtype}")
    twin.call().expect_all()


@topic.claim(
    MATHS,
    dtypes=ONE,
    needs=[MODULE],
    statements=(3,),
    fault="The wrong tensors are learnt",
    effect="The optimiser misses the scale or shift, or decays the running statistics.",
    fix="Make the weight and bias nn.Parameter, and the statistics buffers.",
)
def only_scale_and_shift_are_learnt(trial: Trial, case: Case) -> None:
    """An optimiser gets the scale and shift that the layer uses, and not the statistics."""
    twin = trial.twin(case)
    learnt = [p for p in twin.torch.module.parameters() if p.requires_grad]
    twin.call()
    for role in ROLES:
        tensor = twin.torch.find(role) if role in twin.layer.roles else None
        found = any(p is tensor or p is getattr(tensor, "_base", None) for p in learnt)
        if tensor is None:
            trial.skip("it has no tensors")
        else:
            message = f"{role} is {'among' if found else 'not among'} the trainable parameters"
            trial.require(found == (role in PARAMETERS), role, message)


@topic.claim(
    CONVENTION,
    variants([CASE], "reset_running_stats", "reset_parameters"),
    dtypes=ONE,
    needs=[DROP_IN],
    statements=(4,),
    fault="A reset does not restore the start",
    effect="Recomputing statistics, or training afresh, begins from stale values.",
    fix="reset_running_stats sets mean, variance and counter to 0, 1 and 0; reset_parameters "
    "does that and sets weight and bias to 1 and 0.",
)
def reset_restores_the_start(trial: Trial, case: Case) -> None:
    """The reset methods restore what they cover, the counter included, and nothing else."""
    twin = used(trial, case)
    if not hasattr(twin.torch.module, case.variant):
        return trial.skip("it has no reset methods")
    twin.torch.invoke(case.variant)
    roles = STATISTICS if case.variant == "reset_running_stats" else ROLES
    twin.assume({role: trial.batch(case).state[role] * 0 + INITIAL_STATE[role] for role in roles})
    if counter := counter_of(twin.torch):
        count = int(paths.get(twin.torch.module, counter))
        trial.require(count == 0, "counter", f"the counter is {count} after the reset")
    return expect_same_layer(twin)
