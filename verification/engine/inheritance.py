"""Decide whether a failure is a fault of stock torch's, which the layer has by calling torch."""

import os
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from verification.claims import CATALOGUE
from verification.engine import nested_jvp
from verification.engine.known.entries import Entry, load
from verification.engine.sound_kernel import SoundKernel
from verification.engine.symptom import Symptom
from verification.harness.applicability import applicable
from verification.harness.checker import Body, Checker
from verification.harness.scenario import expect_scenario
from verification.harness.score import Failure
from verification.reference.cases.layouts import LAYOUTS, strides_for
from verification.reference.conventions import CONVENTIONS
from verification.reference.sweep.factors import Scenario
from verification.reference.transformations import OWN
from verification.subjects import bundled
from verification.subjects.discover.discovery import Discovery, discover
from verification.subjects.drive.device import Device


class Inheritance:
    def __init__(self, device: str) -> None:
        self.device = device
        self.has_met_the_kernel = False  # the subject was seen to call it
        self._cures: dict[tuple[Scenario, Body], tuple[set[str], SoundKernel]] = {}

    def is_torchs(self, symptom: Symptom, checker: Checker) -> bool:
        """A right kernel in torch's place cures it; or, if none can be put, torch fails alike."""
        if symptom.level == "convention":  # torch's own convention is no fault
            return False
        body = symptom.claim.body if symptom.claim else expect_scenario
        if symptom.scenario.case.under:
            return _is_the_tools(symptom, body, checker, self.device)
        if (key := (symptom.scenario, body)) not in self._cures:
            with SoundKernel() as kernel:
                self._cures[key] = set(checker.run(body, symptom.scenario.case).failures), kernel
        still_wrong, kernel = self._cures[key]
        self.has_met_the_kernel |= bool(kernel.given)
        if kernel.given and symptom.failure.kind != "raised":
            return not still_wrong & {symptom.failure.quantity, "forward", "backward"}
        alike = self._stock_fails_alike(symptom, body, checker)
        self.has_met_the_kernel |= alike
        return alike

    def entry_for(self, symptom: Symptom) -> Entry | None:
        """Which of torch's listed faults it is."""
        body = symptom.claim.body if symptom.claim else expect_scenario
        candidates = [symptom]
        cure = self._cures.get((symptom.scenario, body))
        if given := cure and cure[1].given:  # a wrapper may reshape first
            shape, strides = given
            layout = next((n for n in LAYOUTS if strides_for(shape, n) == strides), "sliced")
            inner = symptom.scenario.but(shape=shape, x_layout=layout)
            candidates.insert(0, replace(symptom, scenario=inner))
        entries = _stock_entries(self.device, torch.__version__)
        return next((e for s in candidates for e in entries if e.covering(s)), None)

    def is_in_a_listed_fault(self, symptom: Symptom) -> bool:
        """Torch's misreadings of memory give other numbers each time, at times right ones."""
        entries = _stock_entries(self.device, torch.__version__)
        return any((s := e.covering(symptom)) and s.level == "maths" for e in entries)

    def _stock_fails_alike(self, symptom: Symptom, body: Body, checker: Checker) -> bool:
        case, quantity = symptom.scenario.case, symptom.failure.quantity
        stock = Checker(_stock(self.device), checker.execution, checker.seed, checker.bound)
        if symptom.claim and not applicable(symptom.claim, stock, [case])[0]:
            return False
        is_listed = self.is_in_a_listed_fault(symptom)
        if not is_listed and quantity not in stock.run(body, case).failures:
            return False
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
        with torch.autograd.profiler.profile() as profile:
            own = checker.run(body, case).failures.get(quantity)
        # A layer that makes torch's mistake in its own code is itself to blame.
        names = (event.name() for event in profile.kineto_results.events())
        if not any(name.startswith("aten::") and "batch_norm" in name for name in names):
            return False
        if is_listed:
            return True
        stock = _stock_in_place_of(checker, self.device)
        theirs = stock.run(body, case).failures.get(quantity)
        if own is None or theirs is None or _agree(own, theirs):
            return own is None or theirs is not None
        # Where torch reads stray memory, not even it gives the same numbers twice.
        again = stock.run(body, case).failures.get(quantity)
        return again is None or not _agree(theirs, again)


def _is_the_tools(symptom: Symptom, body: Body, checker: Checker, device: str) -> bool:
    """The transformation does the same to torch's own layer, whichever kernel this one calls."""
    case, quantity = symptom.scenario.case, symptom.failure.quantity
    if case.processes > 1 or case.way == OWN:
        return False
    if case.way == "jvp_of_jvp" and nested_jvp.is_lost_by_torch(lambda: checker.run(body, case)):
        return True
    stock = _stock_in_place_of(checker, device)
    if symptom.claim and not applicable(symptom.claim, stock, [case])[0]:
        return False
    theirs = stock.run(body, case).failures.get(quantity)
    own = theirs and checker.run(body, case).failures.get(quantity)
    return bool(own and theirs and _agree(own, theirs))


def _stock_in_place_of(checker: Checker, device: str) -> Checker:
    """torch's layer with the subject's settings, judged as the subject is."""
    stock, formula, roles = checker.fresh(), checker.discovery.formula, checker.driver.roles
    driver = _stock(device).probe.driver
    stock.driver = replace(
        driver,
        defaults={"eps": formula.eps, "momentum": formula.momentum},
        roles={role: path for role, path in driver.roles.items() if role in roles},
    )
    return stock


@cache
def _stock_entries(device: str, version: str) -> list[Entry]:
    return [
        entry for entry in load(bundled.TORCH_KNOWN, CATALOGUE) if entry.holds_on(device, version)
    ]


@cache
def _stock(device: str) -> Discovery:
    return discover(bundled.TORCH, CONVENTIONS["torch"], Device(device).type)


def _agree(own: Failure, stock: Failure) -> bool:
    if own.reading is None or stock.reading is None:
        return own.message == stock.message
    ours, theirs = own.reading.values, stock.reading.values
    assert ours is not None and theirs is not None
    both_lost = ~np.isfinite(ours) & ~np.isfinite(theirs)
    return bool(np.all(both_lost | (np.abs(ours - theirs) <= own.bounds)))
