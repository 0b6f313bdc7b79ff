"""Several networks trained on the same splits, with intervals for their differences."""

from torchcaps.comparison.comparing import compare
from torchcaps.comparison.rows import Row

__all__ = ["Row", "compare"]
