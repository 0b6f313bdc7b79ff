"""What every network's options have in common."""

from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, kw_only=True)
class Config:
    """A network's options. One that is None is chosen from the input and the classes."""

    input_shape: tuple[int, int, int] = (1, 28, 28)
    num_classes: int = 10

    def resolved(self) -> Self:
        """The same options with every None replaced by its choice."""
        return self

    def adaptations(self) -> list[str]:
        """Sentences that say where these resolved options depart from the paper's network."""
        return []
