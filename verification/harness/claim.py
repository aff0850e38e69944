"""What a claim is made of."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from verification.harness.checker import Checker
from verification.harness.provisos import Proviso
from verification.harness.score import Score
from verification.reference.cases import Case
from verification.reference.precision import ALL
from verification.results.execution import Execution
from verification.results.records import ClaimInfo, Kind, Level
from verification.subjects.discover.discovery import Discovery
from verification.subjects.drive.layer import LayerError

MATHS: Level = "maths"
ACCURACY: Level = "accuracy"
CONVENTION: Level = "convention"
ONE: tuple[str, ...] = ()  # as `dtypes`: the dtype has no bearing, so one is enough
PLAIN = (Case((3, 4, 2, 3)),)

PAPER = "Ioffe and Szegedy, Batch Normalization (2015)"
TORCH_DOCS = "the documentation of torch.nn.BatchNorm2d"
TUTORIAL = "the tutorial"
FIELD = "faults reported in public implementations"

Body = Callable[[Checker, Case], None]


@dataclass(frozen=True, eq=False)
class Claim:
    body: Body  # called once for each case
    topic: str
    level: Level
    cases: Sequence[Case]
    fault: str  # the title of the finding when it fails
    fix: str
    effect: str  # what the fault does to a model
    source: str
    # Later claims, topics and stages whose failure this one's failure accounts for.
    explains: Collection[str] = ()
    spreads: bool = True  # other claims meet the same circumstances, so they fail with it
    needs: Collection[str] = ()  # features of the subject
    provided: Collection[Proviso] = ()
    dtypes: tuple[str, ...] = ALL
    thin: int = 1  # dtypes after the subject's first run every `thin`-th case
    statements: tuple[int, ...] = ()  # of the tutorial
    lenient: bool = False  # an accuracy claim that leaves rounding to the others
    kind: Kind | None = None  # of its finding, if the level does not say

    @property
    def name(self) -> str:
        return self.body.__name__

    def checker(self, discovery: Discovery, execution: Execution, seed: int) -> Checker:
        strict = self.level == ACCURACY and not self.lenient
        return Checker(discovery, execution, seed, strict, Score(self.cases is not PLAIN))

    def run(self, checker: Checker, cases: Sequence[Case]) -> Score:
        score = checker.score
        for score.case in cases:
            torch.default_generator.manual_seed(checker.seed)
            before = score.comparisons
            try:
                self.body(checker, score.case)
            except LayerError as error:
                score.comparisons += 1
                score.fail(error.doing, "raised", error.stage, str(error))
            if score.comparisons == before:
                raise AssertionError(f"{self.name} compared nothing on {score.case.name}")
        return score

    def describe(self) -> ClaimInfo:
        return ClaimInfo(
            name=self.name,
            statement=" ".join((inspect.getdoc(self.body) or "").split()),
            topic=self.topic,
            level=self.level,
            kind=self.kind or ("convention" if self.level == CONVENTION else "bug"),
            fault=self.fault,
            fix=self.fix,
            effect=self.effect,
            source=self.source,
            spreads=self.spreads,
            explains=list(self.explains),
            statements=list(self.statements),
        )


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
        self, level: Level, cases: Sequence[Case] = PLAIN, **fields: Any
    ) -> Callable[[Body], Claim]:
        fields = {"source": self.source, "effect": self.effect, "spreads": self.spreads, **fields}
        fields["explains"] = (*self.explains, *fields.get("explains", ()))
        if level != CONVENTION:  # these two topics only put other claims together
            fields["explains"] += ("consequences", "history")
        fields["needs"] = (*self.needs, *fields.get("needs", ()))

        def register(body: Body) -> Claim:
            self.claims.append(Claim(body, self.name, level, cases, **fields))
            return self.claims[-1]

        return register
