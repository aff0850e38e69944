"""A subject within one run: loaded and profiled on first use, and only once."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from verification import known
from verification.claims import CATALOGUE
from verification.conventions import CONVENTIONS
from verification.errors import UsageError
from verification.precision import PRECISIONS
from verification.request import Request, constructor_arguments
from verification.subjects import global_state, loader
from verification.subjects.profile import Profile, profile_of
from verification.subjects.subject import MAY_LACK, OPTIONS, Subject


def is_available(device: str) -> bool:
    return device == "cpu" or torch.cuda.is_available()


@contextmanager
def controlled(threads: int, device: str = "cpu") -> Iterator[None]:
    """The same conditions for every check, whatever the surrounding test suite has set."""
    with global_state.kept(set()), np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.set_num_threads(threads)
        torch.set_default_dtype(torch.float32)
        torch.set_grad_enabled(True)
        torch.backends.cudnn.enabled = device != "cuda-nocudnn"
        # This fills uninitialised memory with NaN, so that reading it fails alike on every run.
        # On a GPU it would also choose other kernels than a model gets.
        torch.set_deterministic_debug_mode("warn" if device == "cpu" else "default")
        yield


class Target:
    def __init__(self, typed: str, request: Request, subject: Subject | None = None) -> None:
        self.typed, self.request, self._given = typed, request, subject

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            with controlled(self.request.threads):
                yield
        except UsageError as error:
            raise UsageError(f"{self.typed}: {error}") from None

    @cached_property
    def subject(self) -> Subject:
        args = constructor_arguments(self.request.args)
        if self._given:
            return replace(self._given, name=self._given.name or self.typed)
        with self._named_errors():
            return loader.load(self.typed, args)

    @cached_property
    def profile(self) -> Profile | None:
        """None if none of the subject's devices is here."""
        subject = self.subject
        device = next(
            (d for d in ("cpu", "cuda") if d in subject.devices and is_available(d)), None
        )
        with self._named_errors():
            return (
                profile_of(subject, CONVENTIONS[self.request.convention], device)
                if device
                else None
            )

    @cached_property
    def known(self) -> list[known.Entry]:
        files = filter(None, (self.subject.known, self.request.known))
        return [entry for file in files for entry in known.load(Path(file), CATALOGUE)]

    def describe(self) -> dict[str, Any]:
        record: dict[str, Any] = {"name": self.subject.name, "target": self.typed}
        _ = self.known  # a bad file is a usage error before any check runs
        if (profile := self.profile) is None:
            return record
        lacks = [name for name in MAY_LACK if name in profile.lacks]
        if options := [o for o in OPTIONS[:5] if f"{o} option" in profile.lacks]:
            lacks.append(f"options ({', '.join(options)})")
        lacks += [
            name for name in ("torch tensors", "readable statistics") if name in profile.lacks
        ]
        return record | {
            "fingerprint": asdict(profile.fingerprint),
            "driven": profile.guesses(),
            "lacks": lacks,
        }

    def ranks(self, dtype: str) -> list[int] | None:
        """The ranks that it takes in this dtype, if it can be probed."""
        if self.profile is None or self.profile.no_batch_norm:
            return None
        with controlled(self.request.threads):
            return self.profile.ranks(PRECISIONS[dtype])[0]
