"""The base of our enums."""

from enum import Enum


class StrEnum(str, Enum):
    """Prints and is stored as its value, like `enum.StrEnum`, which Python 3.10 lacks."""

    def __str__(self) -> str:
        return str(self.value)
