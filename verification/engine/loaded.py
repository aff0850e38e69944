"""A subject within one run: loaded on first use, and discovered once on each device."""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from verification.claims import CATALOGUE
from verification.common.errors import UsageError
from verification.engine import known
from verification.reference.conventions import CONVENTIONS
from verification.reference.precision import PRECISIONS
from verification.results.execution import Execution
from verification.results.records import Behaviour, SubjectResult
from verification.results.request import Request, constructor_arguments
from verification.subjects import loader
from verification.subjects.discover import features
from verification.subjects.discover.discovery import Discovery, discover
from verification.subjects.discover.find_call import CannotDrive
from verification.subjects.drive.adapter import is_adapter
from verification.subjects.drive.device import CPU, Device, devices_for
from verification.subjects.drive.global_state import controlled
from verification.subjects.subject import Subject


class LoadedSubject:
    def __init__(
        self,
        target: str,
        request: Request,
        subject: Subject | None = None,
        fatal_devices: Collection[str] = (),
    ) -> None:
        """On `fatal_devices` it has killed an earlier process, so they are not tried again."""
        self.target, self.request, self._given = target, request, subject
        self._fatal_devices = fatal_devices
        self._attempts: dict[Device, Discovery | CannotDrive] = {}

    @cached_property
    def subject(self) -> Subject:
        if self._given:
            return replace(self._given, name=self._given.name or self.target)
        try:
            with controlled(self.request.threads):
                return loader.load(self.target, constructor_arguments(self.request.args))
        except UsageError as error:
            raise UsageError(f"{self.target}: {error}") from None

    @property
    def name(self) -> str:
        return str(self.subject.name)

    @cached_property
    def known(self) -> list[known.Entry]:
        files = filter(None, (self.subject.known, self.request.known))
        return [entry for file in files for entry in known.load(Path(file), CATALOGUE)]

    def why_not_on(self, device: Device) -> str:
        """Why no claim applies on this device, if none does."""
        if excluded := self._excluded_from(device):
            return excluded
        if not device.is_here or not isinstance(failed := self._attempt(device), CannotDrive):
            return ""
        elsewhere = self.discovery(device).probe
        if device.type in self.subject.devices:
            return ""
        if device.is_cpu and "cpu" not in self.request.devices:
            return f"it does not run on the CPU: {failed.cause}"
        if not device.is_cpu and not elsewhere.driver.movable:
            return f"it has no .to(), and does not follow torch's default device: {failed.cause}"
        return ""

    def discovery(self, device: Device) -> Discovery:
        """Where it cannot be driven, that of another device: the claims then show it failing."""
        if isinstance(own := self._attempt(device), Discovery):
            return own
        for other in self._devices:
            if isinstance(found := self._attempt(other), Discovery):
                return found.owed_on(device.type)
        raise UsageError(f"{self.target}: {own}")

    def _excluded_from(self, device: Device) -> str:
        if self.subject.devices and device.type not in self.subject.devices:
            return f"it is declared not to run on {device.type}"
        on_cpu_only = is_adapter(self.subject.layer) and not device.is_cpu
        return "an adapter runs on the CPU" if on_cpu_only else ""

    @cached_property
    def _devices(self) -> list[Device]:
        return [
            device
            for device in devices_for(self.request.devices)
            if device.is_here
            and not self._excluded_from(device)
            and device.name not in self._fatal_devices
        ]

    def _attempt(self, device: Device) -> Discovery | CannotDrive:
        if device not in self._attempts:
            subject, wanted = self.subject, CONVENTIONS[self.request.convention]
            on_cpu = self._attempt(CPU) if CPU in self._devices and not device.is_cpu else None
            try:
                with controlled(self.request.threads, device):
                    found = discover(subject, wanted, device.type)
                self._attempts[device] = replace(
                    found, on_cpu=on_cpu if isinstance(on_cpu, Discovery) else None
                )
            except CannotDrive as error:
                self._attempts[device] = error
            except UsageError as error:
                raise UsageError(f"{self.target}: {error}") from None
        return self._attempts[device]

    def describe(self, execution: Execution | None = None) -> SubjectResult:
        """Its name; with an execution, also how it behaves there."""
        _ = self.known  # a bad file is a usage error before any check runs
        described = SubjectResult(self.name, self.target)
        if not execution or not (device := Device(execution.device)).is_here:
            return described
        if self.why_not_on(device):
            return described
        discovery, ranks = self.discovery(device), {}
        if execution.dtype and not discovery.no_batch_norm:
            with controlled(self.request.threads, device):
                ranks[execution.dtype] = discovery.ranks(PRECISIONS[execution.dtype])[0]
        lacks = features.summary(discovery.lacks)
        behaviour = Behaviour(discovery.fingerprint, discovery.guesses(), ranks, lacks)
        return described.with_devices({device.name: behaviour})
