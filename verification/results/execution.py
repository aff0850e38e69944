"""How a check is run. Ids, columns and filters all derive from this one value."""

from msgspec import Struct


class Execution(Struct, frozen=True):
    device: str
    dtype: str = ""  # a dtype setting; empty where it is the whole device that is meant

    def __str__(self) -> str:
        return "-".join(filter(None, (self.device, self.dtype)))

    def includes(self, other: "Execution") -> bool:
        return self.device == other.device and self.dtype in ("", other.dtype)
