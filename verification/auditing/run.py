"""One audit, from a model and its data to the record."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verification.auditing import effects, nested, snapshot
from verification.auditing.data import Data
from verification.auditing.diagnosis import FEWEST_SAMPLES, SHIFTED, STALE, Diagnosis, Suspicion
from verification.auditing.model import Forward, Model
from verification.auditing.moments import Drift
from verification.auditing.passes import Passes, View
from verification.auditing.record import record
from verification.auditing.sites import Site
from verification.auditing.survey import Survey, surveyed
from verification.auditing.together import from_each, in_each
from verification.common.errors import UsageError
from verification.reference.conventions import STATISTICS
from verification.results.audits import Audit

ENOUGH_SAMPLES = 64
WRAPPERS = nn.parallel.DistributedDataParallel, nn.DataParallel
OF_STATISTICS = (
    "invalid_statistics",
    "never_updated",
    "dropout_before",
    "input_mismatch",
    "stale_statistics",
)


@contextmanager
def examined(module: Any, forward: Forward | None) -> Iterator[Model]:
    """In eval. Afterwards it is as it was, whatever has happened."""
    module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
    module = module.module if isinstance(module, WRAPPERS) else module
    if not isinstance(module, nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise UsageError(
            f"the model is a {type(module).__name__}; an audit needs a plain nn.Module"
        )
    tensors = [*module.parameters(), *module.buffers()]
    if any(nn.parameter.is_lazy(tensor) or tensor.is_meta for tensor in tensors):
        raise UsageError("the model has tensors without values; load its weights first")
    device = tensors[0].device if tensors else torch.device("cpu")
    with (
        snapshot.generators_kept(device),
        snapshot.kept(list(snapshot.all_modules(module))),
        np.errstate(all="ignore"),
    ):
        model = Model(module, forward)
        module.eval()
        yield model


class Auditor:
    def __init__(self, model: Model, data: Data | None, not_loaded: Collection[str] = ()) -> None:
        """`not_loaded` are the keys of its state_dict that its checkpoint lacked."""
        self.model, self.data, self.not_loaded = model, data, not_loaded
        self.diagnosis, self.survey = Diagnosis(), Survey()
        self.view, self.in_eval = View(), View()
        self.sites: list[Site] = []  # in the order in which they are called
        self.predictions: list[Tensor] = []
        self.gaps: list[str] = []  # what was not checked
        self.incomplete = ""

    def audit(self) -> Audit:
        model, diagnosis = self.model, self.diagnosis
        if data := self.data:
            self.survey = in_each(lambda: surveyed(model, data.first()))
        self.sites = [*self.survey.calls, *(s for s in model.sites if s not in self.survey.calls)]
        self._of_structure()
        diagnosis.of_stored_values(self.sites)
        passes = Passes(model, data, self.survey.restless) if data and self.sites else None
        if passes:
            self._with_data(passes)
        else:
            untracked = (site for site in self.sites if not site.tracks)
            diagnosis.add("batch_statistics_in_eval", untracked, "it keeps no running statistics")
            diagnosis.of_start_values(self.sites, {})
            self.gaps.append("all that needs data: drift, shared layers, dropout and results")
        by_grad = [site for site in self.sites if site.follows_grad_mode]
        diagnosis.add("batch_statistics_in_eval", by_grad, "it follows grad mode, and not .eval()")
        if passes:
            for suspicion in diagnosis.found.values():
                self._weigh(suspicion, passes)
        own = record(diagnosis, self.sites, self.view, self.in_eval, self.gaps, self.incomplete)
        return from_each(lambda: own)[0]

    def _of_structure(self) -> None:
        model, add = self.model, self.diagnosis.add
        registered = set(model.module.modules())
        loose = [site for site in self.sites if site.module and site.module not in registered]
        add("unregistered", loose, "a plain list or dict holds it", explains=True)
        for (place, kind), module in model.watch.strangers.items():
            name = f"{place}.<{kind.__name__}>".removeprefix(".")
            if site := model.recogniser.site(module, name):
                self.sites.append(site)
                add(
                    "unregistered",
                    [site],
                    "the model does not hold it, or builds it in forward",
                    explains=True,
                )
        state = dict(nested.leaves(model.module.state_dict(keep_vars=True)))
        keys = {tensor.untyped_storage().data_ptr(): key for key, tensor in state.items()}

        def keys_of(site: Site) -> list[str | None]:
            return [keys.get(site.find(role).untyped_storage().data_ptr()) for role in STATISTICS]

        held = self.diagnosis.open(self.sites)
        missing = [site for site in held if set(keys_of(site)) & set(self.not_loaded)]
        add("not_saved", missing, "the weights file does not have them", explains=True)
        add(
            "not_saved",
            (site for site in held if None in keys_of(site)),
            "state_dict() leaves them out",
        )

    def _with_data(self, passes: Passes) -> None:
        diagnosis, survey = self.diagnosis, self.survey
        diagnosis.of_behaviour(survey, passes.data.own_batch)
        tracked = [site for site in survey.calls if site.has_statistics]
        self.view = view = passes.view("measuring", on_batch=tracked)
        self.in_eval = passes.view("predicting", kept=self.predictions)
        drifts = self._drifts(tracked)
        diagnosis.of_start_values(self.sites, drifts)
        if view.samples >= FEWEST_SAMPLES:
            diagnosis.of_sharing(tracked, view)
            if survey.is_random and any(
                drifts[s].certain > SHIFTED for s in diagnosis.open(drifts)
            ):
                with self.model.in_training():
                    in_training = passes.view("with dropout")
                diagnosis.of_dropout(drifts, in_training)
            diagnosis.of_drift(drifts)
        if idle := [
            site.name
            for site in self.sites
            if site.module in self.model.modules and not view.calls(site)
        ]:
            self.gaps.append(
                f"the drift of layers that the data never reached: {', '.join(idle[:5])}"
            )
        if unsure := [s.name for s in diagnosis.open(drifts) if drifts[s].size > STALE]:
            self.gaps.append(f"whether {unsure[0]} drifts; more samples, shuffled, would tell")
        if survey.why_no_training:
            self.gaps.append(f"training mode, since {survey.why_no_training}")
        if view.samples < ENOUGH_SAMPLES:
            self.incomplete = f"{view.samples} samples are too few to judge drift; give 128 or more"
        if not view.moments:
            self.incomplete = "the data reached none of its BatchNorm layers"

    def _drifts(self, tracked: list[Site]) -> dict[Site, Drift]:
        """Drift counts as far as both views show it.

        Plain eval smears one bad layer over all later ones, and batch statistics mislead if the
        batches are sorted.
        """
        drifts = {}
        for site in (
            site for site in tracked if self.view.calls(site) and self.in_eval.calls(site)
        ):
            if not np.isfinite(self.view.pooled(site).sums).all():
                self.incomplete = self.incomplete or f"the input of {site.name} is NaN or infinite"
                continue
            own, plain = (site.drift(v.pooled(site), v.samples) for v in (self.view, self.in_eval))
            drifts[site] = Drift(own.size, min(own.certain, plain.certain * 1.5))
        return drifts

    def _weigh(self, suspicion: Suspicion, passes: Passes) -> None:
        """Measure its effect on the predictions, where an experiment can show it."""
        cause, before = suspicion.cause, self.predictions
        sites = [s for s in suspicion.sites if s.has_statistics and self.view.calls(s)]
        was_loaded = cause == "not_saved" and not self.diagnosis.explained.issuperset(sites)
        if cause in (
            "unregistered",
            "batch_statistics_in_eval",
            "shared_layer",
            "eval_changes_statistics",
        ):
            self._weigh_behaviour(suspicion, passes, sites)
        elif was_loaded:
            start = {s: (s.statistics[0] * 0, s.statistics[1] * 0 + 1) for s in sites}
            suspicion.effect = (
                f"After saving and loading, {effects.of_statistics(passes, before, start)}."
            )
        elif sites and cause in (*OF_STATISTICS, "not_saved"):
            effect = effects.of_statistics(
                passes, before, {s: self.view.statistics(s) for s in sites}
            )
            suspicion.effect = f"With this data's statistics there, {effect}."
            is_frozen = all(site.formula.variant.frozen for site in sites)
            if cause in OF_STATISTICS[2:] and (effect.gain < 0 or (is_frozen and not effect.gain)):
                suspicion.is_fault = False
                suspicion.effect += (
                    " So it may well have been trained with these statistics frozen."
                )

    def _weigh_behaviour(self, suspicion: Suspicion, passes: Passes, sites: list[Site]) -> None:
        if suspicion.cause == "shared_layer":
            effect = effects.of_own_statistics(passes, self.predictions, self.view, sites)
            suspicion.effect = f"With statistics of its own for each call, {effect}."
        elif suspicion.cause == "eval_changes_statistics":
            with snapshot.kept(list(self.model.modules)):
                effect = effects.of_statistics(
                    Passes(self.model, passes.data), self.predictions, {}
                )
            suspicion.effect = f"As they move during one pass, {effect}."
        else:
            with snapshot.kept(list(self.model.modules)):
                effect = effects.of_company(
                    passes, any(s.follows_grad_mode for s in suspicion.sites)
                )
            suspicion.effect = (
                f"When its first batch is predicted four samples at a time, {effect}."
            )
