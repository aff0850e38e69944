"""Stream the data through the model, and keep only moments and a bounded share of outputs."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import reduce
from itertools import islice
from operator import add
from typing import Any

import torch

from verification.auditing import nested, snapshot
from verification.auditing.data import Data
from verification.auditing.model import Enough, Model, prediction_in
from verification.auditing.moments import Moments
from verification.auditing.sites import Site
from verification.auditing.together import from_each
from verification.auditing.watch import Call
from verification.common.progress import progress_bar
from verification.reference.precision import Array

Statistics = Mapping[Site, tuple[Array, Array]]
MOST_KEPT = 4_000_000  # values of the outputs
FEWEST_VALUES = 8  # a channel, for a batch's own statistics to be of use


@dataclass
class View:
    """What each layer was given, by its name and its call within a forward."""

    moments: dict[tuple[str, int], Moments] = field(default_factory=dict)
    samples: int = 0

    def add(self, key: tuple[str, int], moments: Moments) -> None:
        self.moments[key] = self.moments[key] + moments if key in self.moments else moments

    def calls(self, site: Site) -> list[Moments]:
        return [moments for (name, _), moments in self.moments.items() if name == site.name]

    def pooled(self, site: Site) -> Moments:
        return reduce(add, self.calls(site))

    def statistics(self, site: Site) -> tuple[Array, Array]:
        """What the layer should store, in its own convention."""
        found = self.pooled(site)
        is_unbiased = site.formula.running_variance == "unbiased" and found.count > 1
        return found.mean, found.var * found.count / (found.count - is_unbiased)


@dataclass
class Passes:
    model: Model
    data: Data
    restless: list[Site] = field(default_factory=list)  # these change their state in eval

    def outputs(
        self, doing: str, around: Any, batches: int | None = None
    ) -> Iterator[tuple[Any, Any]]:
        """Each batch of this process's shard, with the model's output."""
        changing = [site.module or self.model.module for site in self.restless]
        state = snapshot.Snapshot([inner for each in changing for inner in each.modules()])
        with progress_bar(doing, "samples", self.data.count) as bar:
            for batch in islice(self.data, batches):
                with torch.no_grad():
                    output = self.model.run(batch, around)
                state.restore()
                bar.update(nested.size_of(batch))
                yield batch, output

    def view(
        self,
        doing: str,
        on_batch: Collection[Site] = (),
        kept: list[torch.Tensor] | None = None,
        until: Mapping[Site, int] | None = None,
    ) -> View:
        """The layers `on_batch` normalise with each batch's statistics.

        The first predictions go into `kept`. With `until`, only those layers are measured, and
        a forward ends when each has been called so many times.
        """
        own, calls = View(), self.model.watch

        def around(call: Call) -> Any:
            site = call.site
            if until is not None and site not in until:
                return call.run(call.x)
            own.add((site.name, call.number), found := Moments.of(call.x, site.axis))
            if until and all(calls.calls[s.name] == count for s, count in until.items()):
                raise Enough
            if site not in on_batch:
                return call.run(call.x)
            found = found if found.count >= FEWEST_VALUES else own.pooled(site)
            with site.holding(found.mean, found.var):
                return call.run(call.x)

        def work() -> View:
            room = MOST_KEPT if kept is not None else 0
            for batch, output in self.outputs(doing, around):
                own.samples += nested.size_of(batch)
                if room > 0 and kept is not None and (found := prediction_in(output)) is not None:
                    kept.append(found.cpu())
                    room -= found.numel()
            return own

        total = View()
        for part in from_each(work):
            total.samples += part.samples
            for key, moments in part.moments.items():
                total.add(key, moments)
        return total


@contextmanager
def holding(statistics: Statistics) -> Iterator[None]:
    with ExitStack() as stack:
        for site, values in statistics.items():
            stack.enter_context(site.holding(*values))
        yield
