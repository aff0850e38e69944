"""All that is learnt about a subject before the claims run."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from verification import oracle
from verification.conventions import INITIAL_STATE, STATISTICS, Convention
from verification.precision import PRECISIONS, Precision
from verification.subjects import features
from verification.subjects.adapter import is_adapter
from verification.subjects.find_call import find_call
from verification.subjects.find_mode import find_mode
from verification.subjects.find_state import find_state
from verification.subjects.fingerprint import Fingerprint, Probes
from verification.subjects.layer import LayerError
from verification.subjects.rig import Rig, differ, output
from verification.subjects.subject import RANKS, Subject


@dataclass(frozen=True, eq=False)
class Profile:
    rig: Rig
    wanted: Convention
    fingerprint: Fingerprint
    formula: oracle.Formula  # its own as far as that is established, otherwise the wanted one
    lacks: dict[str, str] = field(default_factory=dict)  # feature, to the reason
    ignored: frozenset[str] = frozenset()  # options that it takes and does not honour
    learns: bool = False  # training changes what eval gives
    no_batch_norm: str = ""  # why it is none at all
    _ranks: dict[str, tuple[list[int], str]] = field(default_factory=dict)

    @property
    def subject(self) -> Subject:
        return self.rig.driver.subject

    def start(self, role: str) -> float:
        """The value that a role has in a new layer."""
        value = self.fingerprint.initial.get(role)
        return INITIAL_STATE[role] if value is None else value

    def ranks(self, precision: Precision) -> tuple[list[int], str]:
        """The ranks that it takes in this dtype; if none, why not.

        One harmless probe each decides, except that a Subject is held to what it declares.
        """
        if precision.name not in self._ranks:
            self._ranks[precision.name] = self._probe(precision)
        return self._ranks[precision.name]

    def _probe(self, precision: Precision) -> tuple[list[int], str]:
        subject = self.subject
        if precision not in precisions_of(subject):
            return [], "not among its dtypes"
        refusals = {}
        for rank in (
            ranks := sorted(set(subject.ranks or RANKS) - self.rig.driver.broadcast_ranks)
        ):
            rig = replace(self.rig, rank=rank, precision=precision)
            try:
                rig.build().run(rig.x, True)
            except LayerError as error:
                refusals[rank] = str(error)
        taken = [rank for rank in ranks if rank not in refusals]
        if not taken and not subject.dtypes:
            return [], refusals[self.rig.rank]
        return ranks if subject.ranks else taken or [self.rig.rank], ""

    def guesses(self) -> dict[str, str]:
        """How it is driven. Each can be overridden in a Subject."""
        driver = self.rig.driver
        state = [f"{role}={driver.roles[role]}" for role in INITIAL_STATE if role in driver.roles]
        options = [o if o == name else f"{o}={name}" for o, name in driver.options.items()]
        lazy = "; created by its first call" if driver.warm_up else ""
        switches = self.fingerprint.mode_switch != "none"
        return {
            "constructor": driver.describe_call(),
            "options": ", ".join(options) or "none",
            "channel axis": str(driver.channel_axis),
            "mode": str(driver.switch) if switches else "nothing switches it",
            "state": (", ".join(state) or "none found") + lazy,
        }


def precisions_of(subject: Subject) -> list[Precision]:
    adapter: Any = subject.layer
    names = subject.dtypes or (adapter.dtypes if is_adapter(adapter) else PRECISIONS)
    return [precision for name, precision in PRECISIONS.items() if name in names]


def profile_of(subject: Subject, wanted: Convention, device: str) -> Profile:
    """Raises UsageError for a subject that cannot be driven."""
    torch.default_generator.manual_seed(0)
    formula = oracle.Formula(wanted.eps, wanted.momentum, running_variance=wanted.running_variance)
    rig, switches = find_mode(find_call(subject, precisions_of(subject), device))
    try:
        rig = find_state(rig)
        if reason := _why_no_batch_norm(rig):
            return Profile(rig, wanted, Fingerprint(), formula, no_batch_norm=reason)
    except LayerError as error:
        return Profile(rig, wanted, Fingerprint(), formula, no_batch_norm=f"its {error}")

    probes = Probes(rig, switches, formula)
    fingerprint, rig = probes.measure()
    fingerprint = replace(fingerprint, mode_switch=rig.driver.switch.kind if switches else "none")
    rig = rig.driven(momentum_weights=fingerprint.momentum_weights or wanted.momentum_weights)
    ignored, options = set(), dict(rig.driver.options)
    if fingerprint.eps is not None and "eps" in options and not probes.takes_eps(options):
        ignored.add("eps")
    if fingerprint.momentum is not None and fingerprint.momentum_weights is None:
        ignored.add("momentum")
    learns = all(role in rig.driver.roles for role in STATISTICS) or (switches and _learns(rig))
    lacks = features.lacking(rig, fingerprint, learns)
    formula = fingerprint.formula(formula)
    return Profile(rig, wanted, fingerprint, formula, lacks, frozenset(ignored), learns)


def _why_no_batch_norm(rig: Rig) -> str:
    """A frozen BatchNorm ignores the rest of the batch too, but holds statistics."""
    if not rig.batch_dependence(True) <= 1e-3:  # NaN is for the claims to report
        return ""
    nudged = rig.x * 3 - 8
    nudged.flat[0] = rig.x.flat[0]
    first, second = (output(rig.levelled(), x, True).flat[:1] for x in (rig.x, nudged))
    if differ(first, second):
        return "it normalises each sample by itself, not across the batch"
    if not any(role in rig.driver.roles for role in STATISTICS):
        return "its output does not depend on the batch, and it holds no statistics"
    return ""


def _learns(rig: Rig) -> bool:
    try:
        layer = rig.build()
        layer.run(rig.x + 64, True)
        return differ(output(layer, rig.x, False), output(rig.build(), rig.x, False))
    except LayerError:
        return False
