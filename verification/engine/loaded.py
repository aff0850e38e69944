"""A subject within one run: loaded and profiled on first use, and only once."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from verification.claims import CATALOGUE
from verification.common.errors import UsageError
from verification.engine import known
from verification.reference.conventions import CONVENTIONS
from verification.reference.precision import PRECISIONS
from verification.results.records import SubjectResult
from verification.results.request import Request, constructor_arguments
from verification.subjects import loader
from verification.subjects.discover import features
from verification.subjects.discover.discovery import Discovery, discover
from verification.subjects.drive import global_state
from verification.subjects.subject import Subject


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


class LoadedSubject:
    def __init__(self, target: str, request: Request, subject: Subject | None = None) -> None:
        self.target, self.request, self._given = target, request, subject

    @contextmanager
    def _named_errors(self) -> Iterator[None]:
        try:
            with controlled(self.request.threads):
                yield
        except UsageError as error:
            raise UsageError(f"{self.target}: {error}") from None

    @cached_property
    def subject(self) -> Subject:
        args = constructor_arguments(self.request.args)
        if self._given:
            return replace(self._given, name=self._given.name or self.target)
        with self._named_errors():
            return loader.load(self.target, args)

    @cached_property
    def discovery(self) -> Discovery | None:
        """None if none of the subject's devices is here."""
        subject = self.subject
        device = next(
            (d for d in ("cpu", "cuda") if d in subject.devices and is_available(d)), None
        )
        with self._named_errors():
            return (
                discover(subject, CONVENTIONS[self.request.convention], device) if device else None
            )

    @cached_property
    def known(self) -> list[known.Entry]:
        files = filter(None, (self.subject.known, self.request.known))
        return [entry for file in files for entry in known.load(Path(file), CATALOGUE)]

    @property
    def name(self) -> str:
        return str(self.subject.name)

    def describe(self, *dtypes: str) -> SubjectResult:
        """What is known of it, with the ranks that it takes in these dtypes."""
        _ = self.known  # a bad file is a usage error before any check runs
        if (discovery := self.discovery) is None:
            return SubjectResult(self.name, self.target)
        with controlled(self.request.threads):
            probed = () if discovery.no_batch_norm else dtypes
            ranks = {dtype: discovery.ranks(PRECISIONS[dtype])[0] for dtype in probed}
        return SubjectResult(
            self.name,
            self.target,
            discovery.fingerprint,
            discovery.guesses(),
            ranks,
            features.summary(discovery.lacks),
        )
