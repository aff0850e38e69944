"""Build a run's results from the events that its pytest items leave.

The plan comes first and lists every check as not run, so whatever never reports stays visible.
"""

from typing import Any

from verification import results as results_module
from verification.results import Record

FINGERPRINT_FIELDS = (
    *("eps", "eps_placement", "momentum", "momentum_weights", "output_variance"),
    *("running_variance", "channel_axis", "mode_switch"),
)


class Recorder:
    def __init__(self) -> None:
        self.plan: Record = {}
        self.subjects: dict[str, Record] = {}  # by target
        self.checks: dict[str, Record] = {}  # by item id
        self._targets: dict[str, str] = {}  # item id, to target
        self.statements: list[Record] = []
        self.settled: set[str] = set()  # items that need not run again
        self.lost: set[str] = set()
        self.usage_error = ""

    def add(self, item: str, kind: str, data: Any) -> None:
        if kind == "plan" and not self.plan:
            self.plan, self.checks = data, data["checks"]
            self._targets = {key: check["subject"] for key, check in self.checks.items()}
            for target in data["targets"]:
                blank = {
                    "fingerprint": dict.fromkeys(FINGERPRINT_FIELDS),
                    "driven": {},
                    "lacks": [],
                }
                self.subjects[target] = {"name": target, "target": target, "ranks": {}, **blank}
        elif kind == "subject":
            self.subjects[data["target"]] |= data
            names = [subject["name"] for subject in self.subjects.values()]
            if names.count(data["name"]) > 1:
                self.usage_error = f"two subjects are named {data['name']}"
        elif kind == "ranks" and data["ranks"] is not None:
            self.subjects[data["target"]]["ranks"][data["dtype"]] = data["ranks"]
        elif kind == "check":
            self.checks[item] = data
        elif kind == "statements":
            self.statements += data
        elif kind == "usage":
            self.usage_error = self.usage_error or data
        elif kind in ("lost", "broken"):
            self.lose(item, data, "crashed" if kind == "lost" else "error")
        elif kind == "done":
            self.settled.add(item)

    def lose(self, item: str, reason: str, status: str = "crashed") -> None:
        """The item never ended. A lost subject or dtype takes all its checks with it."""
        self.settled.add(item)
        self.lost.add(item)
        for key, check in self.checks.items():
            if f"{key}/".startswith(f"{item}/"):
                self.settled |= {key, key.rsplit("/", 2)[0]}
                if check["status"] == "not_run" and check["required"]:
                    check.update(status=status, reason=reason)
        if "/" not in item:
            self.settled.add(f"{item}/statements")

    def skip_same_claim(self, item: str, reason: str) -> None:
        """Leave out the subject's other checks of the claim that this item checks."""
        subject, claim = item.partition("/")[0], item.rpartition("/")[2]
        for key in self.checks:
            if (
                key.startswith(f"{subject}/")
                and key.endswith(f"/{claim}")
                and key not in self.settled
            ):
                self.lose(key, reason, "not_run")

    def is_finished(self) -> bool:
        return len(self.settled) == self.plan["items"]

    def progress(self) -> tuple[int, int]:
        wanted = [key for key, check in self.checks.items() if check["required"]]
        return sum(key in self.settled for key in wanted), len(wanted)

    def results(self, unfinished: str | None = None) -> Record:
        for key, check in self.checks.items():
            check["subject"] = self.subjects[self._targets[key]]["name"]
        order = [subject["name"] for subject in self.subjects.values()]
        found = results_module.blank() | {
            key: self.plan[key]
            for key in ("environment", "convention", "strict", "claims")
            if key in self.plan
        }
        found |= {"unfinished": self.usage_error or unfinished}
        if not self.usage_error:
            found |= {
                "subjects": list(self.subjects.values()),
                "checks": list(self.checks.values()),
                "statements": sorted(
                    self.statements, key=lambda s: (s["id"], order.index(s["subject"]))
                ),
            }
        return results_module.concluded(found)
