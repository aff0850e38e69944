"""What a claim is made of."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from verification.cases import Case
from verification.precision import ALL

if TYPE_CHECKING:
    from verification.claims.trial import Trial

MATHS, ACCURACY, CONVENTION = "maths", "accuracy", "convention"
ONE: tuple[str, ...] = ()  # as `dtypes`: the dtype has no bearing, so one is enough
PLAIN = (Case((3, 4, 2, 3)),)

PAPER = "Ioffe and Szegedy, Batch Normalization (2015)"
TORCH_DOCS = "the documentation of torch.nn.BatchNorm2d"
TUTORIAL = "the tutorial"
FIELD = "faults reported in public implementations"

Check = Callable[["Trial", Case], None]


@dataclass(frozen=True, eq=False)
class Claim:
    check: Check  # called once for each case
    topic: str
    level: str
    cases: Sequence[Case]
    fault: str  # the title of the finding when it fails
    fix: str
    effect: str  # what the fault does to a model
    source: str
    # Later claims, topics and aspects whose failure this one's failure accounts for.
    explains: Collection[str] = ()
    spreads: bool = True  # other claims meet the same circumstances, so they fail with it
    needs: Collection[str] = ()
    dtypes: tuple[str, ...] = ALL
    thin: int = 1  # dtypes after the subject's first run every `thin`-th case
    statements: tuple[int, ...] = ()  # of the tutorial
    lenient: bool = False  # an accuracy claim that leaves rounding to the others
    kind: str = ""  # of its finding (bug, convention or variant), if the level does not say

    @property
    def name(self) -> str:
        return self.check.__name__

    def describe(self) -> dict[str, Any]:
        kind = self.kind or ("convention" if self.level == CONVENTION else "bug")
        plain = ("topic", "level", "fault", "fix", "effect", "source", "spreads")
        return {
            "name": self.name,
            "statement": " ".join((inspect.getdoc(self.check) or "").split()),
            **{name: getattr(self, name) for name in plain},
            "kind": kind,
            "explains": list(self.explains),
            "statements": list(self.statements),
        }


@dataclass
class Topic:
    """A file's claims, and the fields that they share."""

    name: str
    source: str
    effect: str
    explains: Collection[str] = ()
    needs: Collection[str] = ()
    spreads: bool = True
    claims: list[Claim] = field(default_factory=list)

    def claim(
        self, level: str, cases: Sequence[Case] = PLAIN, **fields: Any
    ) -> Callable[[Check], Claim]:
        fields = {"source": self.source, "effect": self.effect, "spreads": self.spreads, **fields}
        fields["explains"] = (*self.explains, *fields.get("explains", ()))
        if level != CONVENTION:  # these two topics only put other claims together
            fields["explains"] += ("consequences", "history")
        fields["needs"] = (*self.needs, *fields.get("needs", ()))

        def register(check: Check) -> Claim:
            self.claims.append(Claim(check, self.name, level, cases, **fields))
            return self.claims[-1]

        return register
