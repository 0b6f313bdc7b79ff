"""`Request`: what formats and layouts are told beside a path."""

from dataclasses import dataclass

from torchcaps.data.sample import Shape
from torchcaps.data_options import DataOptions
from torchcaps.messages import NOUNS


@dataclass(frozen=True, kw_only=True)
class Request(DataOptions):
    """The user's options, and what else is known that the files may leave open.

    Attributes:
        shape: The model's input, if that is decided.
        class_names: A run's classes, or those of a split that has been read.
        from_run: Whether a run recorded the options, perhaps for other data, so that some of them
            may not apply.
        labelled: Whether labels are needed; for predicting they are not.
    """

    dims: int = 2  # type: ignore[assignment]
    image_size: Shape | None = None
    shape: Shape | None = None
    class_names: tuple[str, ...] | None = None
    from_run: bool = False
    labelled: bool = True

    @property
    def noun(self) -> str:
        """What one input is called."""
        return NOUNS[self.dims]
