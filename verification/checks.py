"""Claims, crossed with subjects, devices and dtypes. One check is one pytest item."""

import traceback
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import pytest
import torch

from verification.claims import CATALOGUE
from verification.claims.claim import Claim
from verification.claims.identity import is_a_batch_norm
from verification.claims.trial import Trial
from verification.conventions import CONVENTIONS
from verification.errors import UsageError, describe, did_you_mean
from verification.judge import judge
from verification.precision import ALL, PRECISIONS
from verification.request import DEVICES, Request, slug
from verification.subjects import features, loader
from verification.subjects.profile import Profile
from verification.target import Target, controlled, is_available


@dataclass(frozen=True)
class Check:
    target: Target
    claim: Claim
    device: str
    dtype: str

    @property
    def id(self) -> str:
        return f"{slug(self.target.typed)}/{self.dtype}/{self.device}/{self.claim.name}"

    def planned(self) -> dict[str, Any]:
        """The record of the check until it has run."""
        here = is_available(self.device)
        return {
            "subject": self.target.typed,
            "claim": self.claim.name,
            "level": self.claim.level,
            "device": self.device,
            "dtype": self.dtype,
            "status": "not_run",
            "ratio": None,
            "reason": "the run ended early" if here else "there is no GPU here",
            "required": here or bool(self.target.request.devices),
        }

    def run(self) -> dict[str, Any]:
        """The record of the check. Only a UsageError, or Ctrl-C, gets past it."""
        record = self.planned()
        try:
            record["subject"] = self.target.subject.name
            with controlled(self.target.request.threads, self.device):
                return record | self._outcome(record)
        except (UsageError, KeyboardInterrupt):
            raise
        except Exception:
            return record | {"status": "error", "reason": traceback.format_exc(limit=-4)}
        except BaseException as error:
            return record | {
                "status": "crashed",
                "reason": f"it tried to end the process: {describe(error)}",
            }

    def _outcome(self, record: dict[str, Any]) -> dict[str, Any]:
        request, kind = self.target.request, self.device.partition("-")[0]
        if kind not in self.target.subject.devices:
            return _not_applicable(f"it is declared not to run on {kind}")
        if not is_available(kind) or (profile := self.target.profile) is None:
            return {}
        if kind != "cpu" and features.TORCH in profile.lacks:
            return _not_applicable("an adapter runs on the CPU")
        precision = PRECISIONS[self.dtype]
        if profile.no_batch_norm and self.claim is not is_a_batch_norm:
            return {"reason": f"it is not a BatchNorm: {profile.no_batch_norm}"}
        if not self.claim.dtypes and not request.dtypes and not profile.ranks(precision)[0]:
            precision = profile.rig.precision
        if reason := self._why_not_applicable(profile, precision.name):
            return _not_applicable(reason)
        trial = Trial(self.claim, profile, precision, kind, request.seed)
        cases = list(self.claim.cases) if profile.no_batch_norm else trial.cases()
        patterns = request.cases or ["*"]
        trial.run(cases := [c for c in cases if any(fnmatchcase(c.name, p) for p in patterns)])
        if not trial.comparisons:
            return _not_applicable(
                trial.skipped[0] if trial.skipped else "it takes none of the cases"
            )
        record["dtype"] = precision.name
        return {"cases": len(cases) - len(trial.skipped), **judge(trial, self.target, record)}

    def _why_not_applicable(self, profile: Profile, dtype: str) -> str:
        if profile.no_batch_norm:
            return ""
        if lacking := [feature for feature in self.claim.needs if feature in profile.lacks]:
            return profile.lacks[lacking[0]]
        ranks, refusal = profile.ranks(PRECISIONS[dtype])
        return "" if ranks else f"it does not take {dtype}: {refusal}"

    def __call__(self) -> None:
        """Run it as the body of a pytest test."""
        conclude(self.run(), self.target.request.strict)


def _not_applicable(reason: str) -> dict[str, Any]:
    return {"status": "not_applicable", "reason": reason}


def conclude(record: dict[str, Any], strict: bool) -> None:
    """End the running pytest test as the record says."""
    status, reason = record["status"], record["reason"]
    if status == "violated":
        smallest = record["smallest"]
        reason = f"{smallest['case']}: {smallest['message']}\nrerun: {record['rerun']}"
    if status == "not_applicable" or (status == "not_run" and not record["required"]):
        pytest.skip(reason)
    elif status in ("known", "inherited") and not (strict and status == "inherited"):
        pytest.xfail(f"{status}: {reason}")
    elif status != "passed" and (status != "fixed" or strict):
        pytest.fail(f"{status}: {reason}", pytrace=False)


def selected_claims(request: Request) -> list[Claim]:
    patterns = [pattern.lower() for pattern in request.claims]
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in CATALOGUE):
            raise UsageError(f"no claim matches {pattern!r}{did_you_mean(pattern, CATALOGUE, 0)}")
    return [
        claim
        for claim in CATALOGUE.values()
        if any(fnmatchcase(claim.name, pattern) for pattern in patterns or ["*"])
        and claim.level in (request.levels or [claim.level])
    ]


def checks_for(targets: list[Target], request: Request) -> list[Check]:
    """Subjects vary fastest, so that each finds the oracle's work for the one before it."""
    devices = [d for d in DEVICES if not request.devices or {d, d[:4]} & set(request.devices)]
    dtypes = [name for name in ALL if name in (request.dtypes or ALL)]
    checks = [
        Check(target, claim, device, dtype)
        for claim in selected_claims(request)
        for dtype in (
            [name for name in dtypes if name in claim.dtypes] if claim.dtypes else dtypes[:1]
        )
        for device in devices
        for target in targets
    ]
    if not checks:
        raise UsageError("no claim has that combination of name, level and dtype")
    return checks


def parametrize_with_claims(
    *subjects: Any,
    known: str | Path | None = None,
    convention: str = "torch",
    strict: bool = False,
    seed: int = 0,
) -> pytest.MarkDecorator:
    """Parametrize a test over every check of the subjects; the test calls its `check` argument.

    A subject is a class, a factory, a Subject, or a target as the command takes it.
    """
    if convention not in CONVENTIONS:
        raise UsageError(f"convention must be one of {', '.join(CONVENTIONS)}")
    if not subjects:
        raise UsageError("parametrize_with_claims needs a subject")
    request = Request(
        [], convention=convention, known=str(known) if known else None, strict=strict, seed=seed
    )
    targets = [_target(subject, request) for subject in subjects]
    for target in targets:
        _ = target.known  # a bad file stops collection, instead of failing every test
    checks = checks_for(targets, request)
    return pytest.mark.parametrize("check", checks, ids=[check.id for check in checks])


def _target(given: Any, request: Request) -> Target:
    if isinstance(given, str):
        return Target(given, request)
    named = getattr(given, "layer", given)
    typed = f"{getattr(named, '__module__', '')}:{getattr(named, '__qualname__', 'subject')}"
    return Target(typed, request, loader.as_subject(given))


def cuda_is_spoilt() -> bool:
    """An illegal access fails every later CUDA call of the process."""
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
