"""What a change does to a model's predictions."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from verification.auditing import nested
from verification.auditing.model import labels_of, prediction_in
from verification.auditing.passes import Passes, Statistics, View, holding
from verification.auditing.sites import Site
from verification.auditing.together import from_each
from verification.auditing.watch import Around, Call


@dataclass(frozen=True)
class Effect:
    totals: Counter[str]

    @classmethod
    def between(cls, triples: Iterable[tuple[Tensor, Tensor | None, Tensor | None]]) -> "Effect":
        """From each batch's predictions before and after, and its labels; over all processes."""
        parts = from_each(lambda: [_totals(*triple) for triple in triples])
        totals = Counter[str]()
        for part in (each for own in parts for each in own):
            totals.update(part)
        return cls(totals)

    @property
    def gain(self) -> int:
        """Whether accuracy clearly rises (1) or falls (-1), by a sign test."""
        won, lost, count = (self.totals[key] for key in ("won", "lost", "labelled"))
        is_clear = abs(won - lost) > max(2.5 * (won + lost) ** 0.5, 0.01 * count)
        return is_clear * (1 if won > lost else -1)

    def accuracy(self, when: str) -> float | None:
        return self.totals[when] / self.totals["labelled"] if self.totals["labelled"] else None

    def __str__(self) -> str:
        totals = self.totals
        if not totals["values"]:
            return "its outputs could not be compared"
        moved = (totals["change"] / (totals["spread"] or 1)) ** 0.5
        parts = [f"the outputs move by {moved:.0%} of their spread"]
        if totals["lost values"]:
            share = totals["lost values"] / totals["values"]
            parts = [f"{share:.0%} of the outputs are NaN or Inf before or after"]
        if totals["predictions"]:
            parts.append(f"{totals['flips'] / totals['predictions']:.1%} of predictions flip")
        if totals["labelled"]:
            parts.append(
                f"accuracy goes from {self.accuracy('before'):.1%} to {self.accuracy('after'):.1%}"
            )
        return ", ".join(parts)


def _totals(before: Tensor, after: Tensor | None, labels: Tensor | None) -> dict[str, Any]:
    if after is None or after.shape != before.shape:
        return {}
    before, after = before.cpu().double(), after.cpu().double()
    finite = before.isfinite() & after.isfinite()
    found: dict[str, Any] = {
        "values": before.numel(),
        "lost values": (~finite).sum(),
        "change": (after - before)[finite].square().sum(),
        "spread": (after[finite] - after[finite].mean()).square().sum(),
    }
    by_class = before.dim() == 2 or (labels is not None and labels.dim() == before.dim() - 1)
    if by_class and before.dim() > 1 and before.shape[1] > 1:
        old, new = before.argmax(1), after.argmax(1)
        found |= {"predictions": old.numel(), "flips": (old != new).sum()}
        if labels is not None and labels.shape == old.shape:
            was, now = old == labels.cpu(), new == labels.cpu()
            found |= {"labelled": old.numel(), "before": was.sum(), "after": now.sum()}
            found |= {"won": (now & ~was).sum(), "lost": (was & ~now).sum()}
    return {key: float(value) for key, value in found.items()}


def of_statistics(passes: Passes, before: list[Tensor], statistics: Statistics) -> Effect:
    """Of giving some layers other statistics."""
    with holding(statistics):
        return _against(before, passes, lambda call: call.run(call.x))


def of_company(passes: Passes, with_grad: bool) -> Effect:
    """Of predicting the first batch again, four samples at a time."""
    model, batch = passes.model, passes.data.first()
    pieces = [
        nested.samples_of(batch, slice(at, at + 4))
        for at in range(0, min(nested.size_of(batch), 64) - 3, 4)
    ]
    with torch.no_grad():
        whole = prediction_in(model.run(batch))
    with torch.set_grad_enabled(with_grad):
        parts = [prediction_in(model.run(piece)) for piece in pieces if piece is not batch]
    if whole is None or not parts:
        return Effect.between([])
    after, labels = torch.cat([p.detach() for p in parts if p is not None]), labels_of(batch)
    some = slice(len(after))
    return Effect.between([(whole[some], after, None if labels is None else labels[some])])


def of_own_statistics(
    passes: Passes, before: list[Tensor], view: View, sites: list[Site]
) -> Effect:
    """Of giving each call of a shared layer the statistics of its own input."""

    def around(call: Call) -> Any:
        own = view.moments.get((call.site.name, call.number)) if call.site in sites else None
        with holding({call.site: (own.mean, own.var)} if own else {}):
            return call.run(call.x)

    return _against(before, passes, around)


def _against(before: list[Tensor], passes: Passes, around: Around) -> Effect:
    pairs = zip(before, passes.outputs("comparing", around, len(before)), strict=False)
    return Effect.between(
        (old, prediction_in(new), labels_of(batch)) for old, (batch, new) in pairs
    )
