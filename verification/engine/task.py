"""What a check and a statement's test share: whatever happens, they end in a result."""

import traceback
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Generic, TypeVar

from msgspec.structs import replace

from verification.common.errors import UsageError, describe
from verification.engine.loaded import LoadedSubject
from verification.results.events import Step
from verification.results.execution import Execution
from verification.results.records import CheckResult, StatementResult
from verification.subjects.discover.discovery import Discovery
from verification.subjects.drive.device import BrokenDevice, Device
from verification.subjects.drive.layer import Unavailable

Result = TypeVar("Result", CheckResult, StatementResult)
ENDED_EARLY = "the run ended early"


@dataclass(frozen=True)
class Task(ABC, Generic[Result]):
    loaded: LoadedSubject
    execution: Execution

    @property
    @abstractmethod
    def step(self) -> Step: ...

    @abstractmethod
    def planned(self) -> Result:
        """Its result until it has run."""

    @abstractmethod
    def execute(self, discovery: Discovery, planned: Result) -> Result: ...

    @property
    def device(self) -> Device:
        return Device(self.execution.device)

    @property
    def required(self) -> bool:
        return self.device.is_here or bool(self.loaded.request.devices)

    @property
    def why_not_yet(self) -> str:
        return ENDED_EARLY if self.device.is_here else self.device.absence

    def run(self) -> Result:
        """Only a UsageError, or Ctrl-C, gets past it."""
        result = self.planned()
        try:
            result = replace(result, subject=self.loaded.name)
            if reason := self.loaded.why_not_on(self.device):
                result = replace(result, status="not_applicable", reason=reason)
            elif self.device.is_here:
                discovery = self.loaded.discovery(self.device)
                with self.loaded.conditions(self.device):
                    result = self.execute(discovery, result)
        except (UsageError, KeyboardInterrupt):
            raise
        except Unavailable as error:
            return replace(result, status="not_run", reason=str(error), required=True)
        except BrokenDevice as error:
            return replace(result, status="crashed", reason=f"it broke the device: {error}")
        except Exception:
            result = replace(result, status="error", reason=traceback.format_exc(limit=-4))
        except BaseException as error:
            reason = f"it tried to end the process: {describe(error)}"
            result = replace(result, status="crashed", reason=reason)
        if self.device.is_here and (error_text := self.device.breakdown()):
            return replace(result, status="crashed", reason=f"it broke the device: {error_text}")
        return result
