"""From what was measured to causes. Each layer's drift is put down to one cause."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from verification.auditing.causes import CAUSES
from verification.auditing.moments import Drift
from verification.auditing.passes import View
from verification.auditing.sites import Site
from verification.auditing.survey import Survey
from verification.reference.conventions import PARAMETERS, STATISTICS
from verification.reference.precision import FLOAT16

# A sound moving average lags and jitters by up to about this much. docs/audit.md has the figures.
STALE = 0.22
SHIFTED = 0.15  # where dropout is seen to be the cause, less will do
FEW_VALUES = 8
FEWEST_SAMPLES = 16  # below that, the sampling error cannot itself be estimated


@dataclass
class Suspicion:
    cause: str
    sites: list[Site]  # the worst first
    evidence: str
    size: float | None = None
    is_fault: bool = True
    effect: str = ""


@dataclass
class Diagnosis:
    found: dict[str, Suspicion] = field(default_factory=dict)
    explained: set[Site] = field(default_factory=set)  # their drift needs no other cause

    def add(
        self,
        cause: str,
        sites: Iterable[Site],
        evidence: str,
        size: float | None = None,
        explains: bool = False,
    ) -> None:
        if sites := list(sites):
            new = Suspicion(cause, [], evidence, size, CAUSES[cause].is_fault)
            held = self.found.setdefault(cause, new).sites
            held += [site for site in sites if site not in held]
            self.explained.update(sites * explains)

    def open(self, sites: Iterable[Site]) -> list[Site]:
        return [site for site in sites if site.has_statistics and site not in self.explained]

    def of_stored_values(self, sites: list[Site]) -> None:
        bad = {site: count for site in self.open(sites) if (count := _invalid_channels(site))}
        self.add(
            "invalid_statistics", bad, f"{sum(bad.values())} channels are affected", explains=True
        )
        peaks = {s: max(abs(s.values(role)).max() for role in STATISTICS) for s in self.open(sites)}
        large = sorted((s for s in peaks if peaks[s] > FLOAT16.largest), key=lambda s: -peaks[s])
        self.add(
            "half_overflow",
            large,
            f"they reach {max(peaks.values(), default=0):.3g}, and float16 ends at 65504",
        )

    def of_start_values(self, sites: list[Site], drifts: dict[Site, Drift]) -> None:
        """With data, start values that happen to fit are no fault."""
        fresh = [s for s in self.open(sites) if _is_at_its_start(s)]
        fresh = [s for s in fresh if s not in drifts or drifts[s].size > STALE]
        evidence = "every mean is 0, and every variance 1 or 0"
        self.add("never_updated", fresh, evidence, explains=True)

    def of_behaviour(self, survey: Survey, own_batch: int | None) -> None:
        on_batch = [site for site in survey.on_batch if site not in self.explained]
        self.add(
            "batch_statistics_in_eval",
            on_batch,
            "a sample's output changes with the others in its batch",
            explains=True,
        )
        restless = [site for site in survey.restless if site not in survey.on_batch]
        self.add("eval_changes_statistics", restless, "one batch in eval has moved them")
        frozen = [site for site in survey.moving if _is_not_learnt(site)]
        self.add(
            "frozen_but_updating",
            frozen,
            "its parameters need no gradient, yet after model.train() its statistics move",
        )
        learning = [site for site in survey.calls if not site.formula.variant.frozen]
        self.add(
            "redundant_bias",
            (s for s in learning if s in survey.biased),
            "subtracting the mean removes it",
        )
        counts = {site: survey.values[site] * own_batch for site in learning if own_batch}
        few = sorted(
            (site for site in counts if counts[site] <= FEW_VALUES), key=counts.__getitem__
        )
        self.add(
            "too_few_values",
            few,
            f"a batch of {own_batch} gives {min(counts.values(), default=0):g}",
        )
        errors = sorted(survey.errors, key=lambda site: -survey.errors[site].size)
        if worst := survey.errors[errors[0]] if errors else None:
            named = (site for site in errors if survey.errors[site].is_harmful == worst.is_harmful)
            self.add("wrong_result", named, worst.message, worst.size)
            self.found["wrong_result"].is_fault = worst.is_harmful

    def of_sharing(self, sites: list[Site], view: View) -> None:
        gaps = {}
        for site in (s for s in self.open(sites) if len(view.calls(s)) > 1):
            mixture = view.statistics(site)
            drifts = (site.drift(call, view.samples, mixture) for call in view.calls(site))
            gaps[site] = max(drifts, key=lambda drift: drift.certain)
        if shared := _beyond(gaps, STALE):
            size, calls = gaps[shared[0]].size, len(view.calls(shared[0]))
            evidence = (
                f"it has {calls} calls, whose inputs are up to {size:.2g} std from their mixture"
            )
            self.add("shared_layer", shared, evidence, size, explains=True)

    def of_dropout(self, drifts: dict[Site, Drift], in_training: View) -> None:
        """The stored statistics fit the input as training has it, but not as eval has it."""
        shifted = self.open(site for site in _beyond(drifts, SHIFTED) if in_training.calls(site))
        trained = {s: s.drift(in_training.pooled(s), in_training.samples) for s in shifted}
        if shifted := [s for s in shifted if trained[s].certain < drifts[s].certain * 0.6]:
            size, own = drifts[shifted[0]].size, trained[shifted[0]].size
            evidence = f"its drift is {size:.2g} std with dropout off, and {own:.2g} with it on"
            self.add("dropout_before", shifted, evidence, size, explains=True)

    def of_drift(self, drifts: dict[Site, Drift]) -> None:
        """`drifts` is in the model's order."""
        if not (stale := self.open(_beyond(drifts, STALE))):
            return
        worst, order = stale[0], list(drifts)
        first = order[: max(len(order) // 8, 1)]
        later = max((drifts[s].certain for s in self.open(order) if s not in first), default=None)
        size = drifts[worst].size
        stands_out = drifts[worst].certain > (3 if later is None else 3 * later)
        stands_out = stands_out and (later or 0) < 1.5 * STALE
        if order[0] in stale and worst in first and stands_out and not _still_starting(worst):
            rest = "" if later is None else f", and the later ones by at most {later:.2g}"
            evidence = f"the first layer drifts by {drifts[order[0]].size:.3g} std{rest}"
            self.add("input_mismatch", stale, evidence, size, explains=True)
        else:
            evidence = f"they drift by up to {size:.2g} std. {_why_stale(worst)}"
            self.add("stale_statistics", stale, evidence, size, explains=True)


def _beyond(drifts: dict[Site, Drift], limit: float) -> list[Site]:
    return sorted(
        (s for s in drifts if drifts[s].certain > limit), key=lambda s: -drifts[s].certain
    )


def _invalid_channels(site: Site) -> int:
    mean, var = map(site.values, STATISTICS)
    return int(np.sum(~np.isfinite(mean) | ~np.isfinite(var) | (var < 0)))


def _is_at_its_start(site: Site) -> bool:
    mean, var = map(site.values, STATISTICS)
    return not mean.any() and (bool(np.all(var == 1)) or not var.any())


def _is_not_learnt(site: Site) -> bool:
    held = [site.find(role) for role in PARAMETERS if site.find(role) is not None]
    return bool(held) and not any(tensor.requires_grad for tensor in held)


def _still_starting(site: Site) -> float:
    """The share of its start values that is left in its statistics, if that matters."""
    if site.momentum is None or not site.steps:
        return 0.0
    left = (1 - site.momentum) ** site.steps
    return left if left > 0.02 else 0.0


def _why_stale(site: Site) -> str:
    momentum, steps = site.momentum, site.steps
    if left := _still_starting(site):
        return (
            f"With a momentum of {momentum:g} and {steps} steps, {left:.0%} of the start values is "
            "left: the momentum is too small for so short a training"
        )
    if momentum is not None and momentum >= 0.5:
        return (
            f"With a momentum of {momentum:g} they are little more than the last batch's. "
            f"Keras's {momentum:g} is torch's {1 - momentum:.3g}"
        )
    if momentum is not None and momentum <= 0.02:
        return f"A momentum of {momentum:g} lags {1 / momentum:.0f} steps behind the weights"
    return (
        "The momentum does not explain it, so the weights have probably moved since (by averaging, "
        "or a high learning rate), or the last batches were sorted or unlike this data"
    )
