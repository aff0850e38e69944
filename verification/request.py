"""What a run was asked to check. Plain data, so that it can cross to pytest's processes."""

import ast
import json
import os
import shlex
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import quote

from verification.errors import UsageError

BUNDLED = ("torch", "tutorial", "custom")
LEVELS = ("maths", "accuracy", "convention")
DEVICES = ("cpu", "cuda", "cuda-nocudnn")
ENVIRONMENT_VARIABLE = "BNVERIFY_REQUEST"


@dataclass(frozen=True)
class Request:
    """An empty list means "all that there is"."""

    targets: list[str] = field(default_factory=lambda: list(BUNDLED))
    devices: list[str] = field(default_factory=list)
    dtypes: list[str] = field(default_factory=list)
    levels: list[str] = field(default_factory=list)
    claims: list[str] = field(default_factory=list)
    cases: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)  # NAME=VALUE, as typed
    convention: str = "torch"
    known: str | None = None
    strict: bool = False
    threads: int = 1
    seed: int = 0
    settled: list[str] = field(default_factory=list)  # items that an earlier process dealt with

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def from_command(cls) -> "Request | None":
        """The request of the command that started this pytest, if one did."""
        path = os.environ.get(ENVIRONMENT_VARIABLE)
        return cls(**json.loads(Path(path).read_text())) if path else None

    def rerun(self, target: str, claim: str, device: str, dtype: str, case: str | None) -> str:
        """The shell command for one check, or for one of its cases."""
        words = [
            "bnverify",
            "check",
            target,
            "--claim",
            claim,
            "--device",
            device,
            "--dtype",
            dtype,
        ]
        words += ["--case", case] if case else []
        for arg in self.args:
            words += ["--arg", arg]
        for option in ("convention", "known", "threads", "seed"):
            if getattr(self, option) != getattr(Request, option):
                words += [f"--{option}", str(getattr(self, option))]
        return shlex.join(words)


def constructor_arguments(args: list[str]) -> dict[str, Any]:
    """NAME=VALUE pairs. A value is a Python literal, or else text."""
    parsed: dict[str, Any] = {}
    for arg in args:
        name, equals, text = arg.partition("=")
        if not equals or not name.isidentifier():
            raise UsageError(f"--arg takes NAME=VALUE, not {arg!r}")
        constant = text.capitalize() if text.lower() in ("true", "false", "none") else text
        try:
            parsed[name] = ast.literal_eval(constant)
        except (ValueError, SyntaxError):
            parsed[name] = text
    return parsed


def slug(name: str) -> str:
    """A name that is safe in a node id, which pytest-html does not escape, and has no slash."""
    return quote(name.replace("/", "|"), safe=":|", errors="backslashreplace")
