"""What a claim is made of."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from verification.harness.checker import Body
from verification.harness.provisos import Proviso
from verification.harness.scenario import expect_scenario
from verification.reference.cases import Case
from verification.reference.precision import ALL
from verification.reference.sweep.factors import Bound
from verification.results.records import ClaimInfo, Kind, Level

MATHS: Level = "maths"
ACCURACY: Level = "accuracy"
CONVENTION: Level = "convention"
ONE: tuple[str, ...] = ()  # as `dtypes`: the dtype has no bearing, so one is enough
PLAIN = (Case((3, 4, 2, 3)),)

PAPER = "Ioffe and Szegedy, Batch Normalization (2015)"
TORCH_DOCS = "the documentation of torch.nn.BatchNorm2d"
TUTORIAL = "the tutorial"
FIELD = "faults reported in public implementations"


@dataclass(frozen=True, eq=False)
class Claim:
    name: str
    statement: str
    body: Body  # called once for each case
    topic: str
    level: Level
    cases: Sequence[Case]
    source: str
    statements: tuple[int, ...] = ()  # of the tutorial

    # When it applies, and how it is run:
    needs: Collection[str] = ()  # features of the subject
    provided: Collection[Proviso] = ()
    dtypes: tuple[str, ...] = ALL
    under: Collection[str] = ()  # it runs only under these transformations
    swept: bool = False  # the sweep covers it in the other dtypes, so by default it runs in one
    sweeps: bool = False  # it is the sweep, whose cases depend on the subject
    random: bool = False  # its steps depend on the seed
    lenient: bool = False  # an accuracy claim that leaves rounding to the others

    # How a failure is told:
    fault: str = ""  # the title of the finding
    effect: str = ""  # what the fault does to a model
    fix: str = ""
    about: Collection[str] = ()  # the triggers that these three fit; see results/findings.py
    kind: Kind | None = None  # of its finding, if the level does not say
    rarity: int = 1  # how seldom an ordinary model meets the fault, from 0 to 4
    # For a fault that no plain scenario shows: the claims, topics and stages that fail with it.
    explains: Collection[str] = ()

    @property
    def is_scenario(self) -> bool:
        return self.body is expect_scenario

    @property
    def bound(self) -> Bound:
        if self.level == ACCURACY:
            return "range" if self.lenient else "accuracy"
        return "accuracy" if self.sweeps else "maths"

    def describe(self) -> ClaimInfo:
        return ClaimInfo(
            name=self.name,
            statement=self.statement,
            topic=self.topic,
            level=self.level,
            kind=self.kind or ("convention" if self.level == CONVENTION else "bug"),
            fault=self.fault,
            fix=self.fix,
            effect=self.effect,
            source=self.source,
            explains=list(self.explains),
            statements=list(self.statements),
            about=list(self.about),
            rarity=self.rarity,
            under=list(self.under),
        )


@dataclass
class Topic:
    """A file's claims, and the fields that they share."""

    name: str
    source: str
    effect: str
    explains: Collection[str] = ()
    needs: Collection[str] = ()
    rarity: int = 1
    claims: list[Claim] = field(default_factory=list)

    def claim(
        self, level: Level, cases: Sequence[Case] = PLAIN, **fields: Any
    ) -> Callable[[Body], Claim]:
        """A claim with steps of its own. The function's docstring is its statement."""

        def register(body: Body) -> Claim:
            statement = " ".join((inspect.getdoc(body) or "").split())
            return self._add(body.__name__, statement, body, level, cases, fields)

        return register

    def scenarios(
        self, name: str, statement: str, level: Level, cases: Sequence[Case] = (), **fields: Any
    ) -> Claim:
        """A claim whose cases are scenarios, in each of which all that it touches is judged."""
        fields = {"swept": level == MATHS and "sweeps" not in fields, **fields}
        return self._add(name, statement, expect_scenario, level, cases, fields)

    def _add(
        self,
        name: str,
        statement: str,
        body: Body,
        level: Level,
        cases: Sequence[Case],
        fields: Any,
    ) -> Claim:
        fields = {"source": self.source, "effect": self.effect, "rarity": self.rarity, **fields}
        fields["explains"] = (*self.explains, *fields.get("explains", ()))
        if level != CONVENTION:  # these two topics only put other claims together
            fields["explains"] += ("consequences", "history")
        fields["needs"] = (*self.needs, *fields.get("needs", ()))
        self.claims.append(Claim(name, statement, body, self.name, level, cases, **fields))
        return self.claims[-1]
