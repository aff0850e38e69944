"""The schema of a run's results, and so of conformance.json. docs/results.md describes it."""

from typing import Literal, get_args

from msgspec import Struct, field

from verification.reference.conventions import Fingerprint
from verification.results.execution import Execution

FORMAT = 1
# Worst first.
Status = Literal[
    "violated",
    "error",
    "crashed",
    "inherited",
    "known",
    "fixed",
    "passed",
    "not_applicable",
    "not_run",
]
STATUSES: tuple[Status, ...] = get_args(Status)
Verdict = Literal["deviates", "incomplete", "conforms_with_exceptions", "conforms"]
Outcome = Literal["confirmed", "refuted", "conditional", "not_measured"]
Level = Literal["maths", "accuracy", "convention"]
Kind = Literal["bug", "convention", "variant"]
Scalar = str | int | float | None
Environment = dict[str, Scalar | list[str]]  # facts that are only ever shown


class ClaimInfo(Struct, frozen=True):
    name: str
    statement: str
    topic: str
    level: Level
    kind: Kind
    fault: str
    fix: str
    effect: str
    source: str
    spreads: bool
    explains: list[str]
    statements: list[int]


class FailedComparison(Struct, frozen=True):
    case: str  # with the quantity, as known-deviations files list it
    kind: str
    status: Status


class SmallestFailure(Struct, frozen=True):
    case: str
    size: int
    stage: str = field(name="aspect")
    message: str
    expected: Scalar
    actual: Scalar
    bound: Scalar
    script: str | None


class CheckResult(Struct, frozen=True, omit_defaults=True):
    subject: str
    claim: str
    level: Level
    device: str
    dtype: str
    status: Status
    ratio: float | None
    reason: str
    required: bool  # it was asked for, so the run is incomplete without it
    cases: int | None = None
    failures: list[FailedComparison] = []
    traits: list[str] | None = None
    smallest: SmallestFailure | None = None
    rerun: str = ""

    @property
    def execution(self) -> Execution:
        return Execution(self.device, self.dtype)

    def explanation(self) -> str:
        text = f"{self.status}: {self.reason}" if self.reason else self.status
        if failure := self.smallest:
            text += f"\n{failure.case}: {failure.message}\nrerun: {self.rerun}"
        return text


class Finding(Struct, frozen=True):
    claim: str
    title: str
    kind: Kind
    level: Level
    status: Status
    reason: str
    case: str
    message: str
    effect: str
    fix: str
    rerun: str
    devices: list[str]
    dtypes: list[str]
    also_fails: list[str]
    script: str | None


class SubjectResult(Struct, frozen=True):
    name: str
    target: str
    fingerprint: Fingerprint = field(default_factory=Fingerprint)
    driven: dict[str, str] = {}
    ranks: dict[str, list[int]] = {}  # by dtype setting
    lacks: list[str] = []
    verdict: Verdict = "incomplete"
    counts: dict[Status, int] = {}
    findings: list[Finding] = []


class StatementResult(Struct, frozen=True, omit_defaults=True):
    id: int
    statement: str
    subject: str
    outcome: Outcome
    predicted: str
    measured: str
    note: str
    experiment: str = ""  # the label of the experiment that settled it


class TrainingRun(Struct, frozen=True, omit_defaults=True):
    """LeNet with one layer and seed. None stands for NaN, which strict JSON lacks."""

    subject: str
    seed: int
    loss: list[float | None]
    accuracy: list[float]
    test_accuracy: list[float]
    # Of the first norm layer: what it learnt, and how far its statistics are from the data's.
    weight: list[float | None] = []
    bias: list[float | None] = []
    gaps: list[float | None] = []
    settled_gaps: list[float | None] = []


class Experiment(Struct, frozen=True):
    label: str
    environment: Environment
    epochs: int
    seeds: int
    runs: list[TrainingRun]
    statements: list[StatementResult]


class BenchmarkRow(Struct, frozen=True):
    model: str
    shape: tuple[int, ...]
    layout: str
    operation: str
    subject: str
    seconds: float
    ratio: float
    kept_for_backward: float | None


class Benchmark(Struct, frozen=True):
    label: str
    environment: Environment
    rounds: int
    rows: list[BenchmarkRow]


class Results(Struct, frozen=True):
    format: int = FORMAT
    verdict: Verdict = "incomplete"
    unfinished: str | None = None
    environment: Environment = {}
    other_environments: list[Environment] = []
    convention: str = "torch"
    strict: bool = False
    subjects: list[SubjectResult] = []
    statements: list[StatementResult] = []
    checks: list[CheckResult] = []
    claims: list[ClaimInfo] = []
    experiments: list[Experiment] = []
    benchmarks: list[Benchmark] = []

    def checks_of(self, subject: SubjectResult) -> list[CheckResult]:
        return [check for check in self.checks if check.subject == subject.name]
