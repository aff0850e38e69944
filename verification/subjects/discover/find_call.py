"""Work out how a subject is built, which ranks it takes and where its channels are."""

import inspect
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from verification.common.errors import UsageError
from verification.reference.precision import Precision
from verification.subjects.discover.find_mode import candidate_switches
from verification.subjects.discover.probe import Probe, by_channel, output, vectors
from verification.subjects.drive.constructor import STAND_INS, Constructor
from verification.subjects.drive.driver import PROBE_CHANNELS, SWITCHED_OFF, Driver
from verification.subjects.drive.layer import BadResult, LayerError
from verification.subjects.subject import RANKS, Subject

PREFERRED_RANKS = (4, 3, 5, 2)
GHOST_FRIENDLY_BATCH = 128  # for a layer that splits its batch into equal parts

STUB = """Describe it in a Subject, and give that as the target:

    from verification import Subject
    from verification import Switch

    def build(channels, rank):
        return {name}({arguments})

    subject = Subject(
        build,
        # ranks=[4], channel_axis=1, mode_switch=Switch("keyword", "training"),
        # state=dict(weight="gamma", bias="beta", running_mean="mean", running_var="var"),
    )"""


class CannotDrive(UsageError):
    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(f"{cause}\n{advice}")
        self.cause = cause


class Response(NamedTuple):
    """How a layer answers input of one rank whose channels have very different means."""

    normalises: bool  # each channel comes out as one straight line of its input
    evens_out: bool  # the channels' means come out alike
    has_state: bool


def find_call(subject: Subject, precisions: list[Precision], device: str) -> Probe:
    """The best way to call the subject, in the first dtype that it takes."""
    errors: list[LayerError] = []
    unusable: list[Probe] = []  # these run, but return no tensor of the input's shape
    for precision in precisions:
        candidates: list[tuple[Driver, dict[int, Response]]] = []
        for batch in (6, GHOST_FRIENDLY_BATCH):
            for driver in _drivers(subject, batch):
                responses = {}
                for rank in (rank for rank in PREFERRED_RANKS if rank in (subject.ranks or RANKS)):
                    probe = Probe(driver, rank, precision, device)
                    try:
                        responses[rank] = _response(probe)
                    except BadResult:
                        unusable.append(probe)
                    except LayerError as error:
                        errors.append(error)
                candidates += [(driver, responses)] if responses else []
            if any(
                response.evens_out for _, responses in candidates for response in responses.values()
            ):
                break
        if candidates:
            driver, responses = max(candidates, key=lambda candidate: _merit(candidate[1].values()))
            driver = replace(driver, broadcast_ranks=_broadcast_ranks(driver, responses))
            best = max(responses, key=responses.__getitem__)
            return _with_forwarded_options(Probe(driver, best, precision, device))
    if unusable:
        return unusable[0]
    raise _cannot_drive(subject, errors)


def _merit(responses: Collection[Response]) -> tuple[int, ...]:
    normalises, evens_out, has_state = map(sum, zip(*responses, strict=True))
    return (normalises, has_state > 0) if normalises else (0, evens_out, has_state, len(responses))


def _broadcast_ranks(driver: Driver, responses: dict[int, Response]) -> frozenset[int]:
    """Ranks that it was not written for, yet does not refuse. One claim reports those."""
    told_its_rank = any(size not in ("C", "(C,)") for _, size in driver.plan)
    if told_its_rank or driver.subject.ranks or not any(s.normalises for s in responses.values()):
        return frozenset()
    return frozenset(rank for rank, response in responses.items() if not response.normalises)


def _drivers(subject: Subject, batch: int) -> Iterator[Driver]:
    constructor = Constructor(subject)
    options = constructor.options()
    # A layer that is not affine or tracked by default is checked with both on.
    defaults = {o: True for o in SWITCHED_OFF if constructor.default(options.get(o)) is False}
    defaults |= constructor.required_options()
    axes = [subject.channel_axis] if subject.channel_axis else [1, -1]
    for plan, axis in product(constructor.plans(), axes):
        yield Driver(subject, plan, options, defaults, axis, probe_batch=batch)


def _response(probe: Probe) -> Response:
    """The best over the switches, since a layer may not start in training."""
    x = probe.x + np.arange(PROBE_CHANNELS).reshape(-1, *[1] * (probe.rank - 2)) * 8
    errors, responses = [], []
    for switch in candidate_switches(probe):
        try:
            layer = probe.driven(switch=switch).build()
            rows = by_channel(output(layer, x, True))
        except LayerError as error:
            errors.append(error)
            continue
        evens_out = bool(np.ptp(rows.mean(axis=1)) <= rows.std(axis=1).mean())
        correlations = np.diag(np.corrcoef(rows, by_channel(x)), PROBE_CHANNELS)
        responses.append(
            Response(evens_out and min(abs(correlations)) > 0.995, evens_out, bool(vectors(layer)))
        )
        if evens_out:
            break
    if not responses:
        raise errors[0]
    return max(responses)


def _with_forwarded_options(probe: Probe) -> Probe:
    """Add torch's options where `**kwargs` hands them on to something that checks its keywords."""
    constructor = Constructor(probe.driver.subject)
    if (
        not constructor.takes(inspect.Parameter.VAR_KEYWORD)
        or probe.driver.subject.options is not None
    ):
        return probe

    def accepts(name: str, value: object) -> bool:
        with suppress(LayerError):
            probe.driven(options={**probe.driver.options, "tried": name}).build(tried=value)
            return True
        return False

    if accepts("no_such_option", True):
        return probe
    forwarded = {
        o: o for o, v in STAND_INS.items() if o not in constructor.pinned and accepts(o, v)
    }
    return replace(
        probe, driver=replace(probe.driver, options=forwarded | dict(probe.driver.options))
    )


def _cannot_drive(subject: Subject, errors: list[LayerError]) -> CannotDrive:
    required = Constructor(subject).required()
    calls = [error for error in errors if error.doing == "forward"]
    if errors:
        cause = str((calls or errors)[0])
    else:
        cause = f"cannot tell what to pass for {', '.join(required)} (--arg NAME=VALUE sets one)"
    arguments = ", ".join(f"{name}=..." for name in required) or "channels"
    name = getattr(subject.layer, "__name__", "MyLayer")
    return CannotDrive(cause, STUB.format(name=name, arguments=arguments))
