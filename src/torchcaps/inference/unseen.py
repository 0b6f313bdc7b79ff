"""Which cases of some data may be scored: those that the weights have not seen."""

import logging
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, Literal

import numpy as np

from torchcaps.checkpoint.digests import Digests, Seen, seen_in, with_trained_groups
from torchcaps.data import Data, Split
from torchcaps.errors import TorchcapsError
from torchcaps.messages import NOUNS, notice

SplitName = Literal["train", "validation", "test", "all"]

# For what holds of every such call, so that programs that turn warnings into errors go on.
caution = logging.getLogger("torchcaps").warning


@dataclass(frozen=True, kw_only=True)
class Cases:
    """The cases of some data that a run is scored on.

    Attributes:
        data: The data, with the run's classes and preprocessing.
        source: What `load_data` was given.
        options: The reading options that applied to it.
        changed: Whether the run's own data differs from what it was; None for other data.
        name: What the cases are called.
        pool: The part of the data that they are taken from.
        kept: Which of the pool they are.
        seen: What the weights have met of the pool, if that is known.
    """

    data: Data
    source: Any
    options: dict[str, Any]
    changed: bool | None
    name: SplitName
    pool: Split
    kept: np.ndarray
    seen: Seen | None

    @property
    def can_be_scored(self) -> bool:
        return bool(self.kept.any())

    @cached_property
    def split(self) -> Split:
        """The cases. If there are none, the pool, which can still be looked at."""
        is_part = self.can_be_scored and not self.kept.all()
        return self.pool.subset(self.kept) if is_part else self.pool

    @property
    def facts(self) -> dict[str, Any]:
        """What is known of the cases, under the keys of `evaluate`'s result."""
        rows, seen = self.kept if self.can_be_scored else ~self.kept, self.seen
        equal = shared = None
        may_include, picked = self.name in ("train", "all"), False
        if seen is not None:
            met = rows & (seen.trained if self.name == "validation" else seen.met)
            equal, may_include = int((met & seen.equal).sum()), bool(met.any())
            shared = None if self.pool.groups is None else int(met.sum())
            picked = self.name == "validation" and bool(seen.met[self.kept].any())
        return {
            "split": self.name,
            "picked_weights": picked,
            "left_out_count": int((~rows).sum()),
            "may_include_training_images": may_include,
            "training_image_count": equal,
            "training_group_image_count": shared,
            "data_changed": self.changed,
        }

    def why_none(self) -> str:
        """The reason that nothing can be scored, and the ways on."""
        nouns, seen = f"{NOUNS[self.data.preprocessing.dims]}s", self.seen
        by_group = seen is not None and (seen.met & ~seen.equal).any()
        groups = " If the groups only share their names, give --no-groups." if by_group else ""
        return (
            f"none of the {len(self.pool):,} {nouns} of {self.data.source} is known to be new to "
            "the weights, so a score would be too good. Name other data with --data, or let "
            "`torchcaps compare` hold some out; --split all scores them all the same." + groups
        )

    def announce(self) -> None:
        facts, nouns = self.facts, f"{NOUNS[self.data.preprocessing.dims]}s"
        if not self.can_be_scored:
            return
        if facts["picked_weights"]:
            caution("The validation split is scored. It picked the weights, which flatters them.")
        elif facts["left_out_count"] and self.name != "train":
            caution(
                "%s of %s %s are left out, as the weights have seen them, a copy or their group.",
                f"{facts['left_out_count']:,}",
                f"{len(self.pool):,}",
                nouns,
            )
        if facts["may_include_training_images"]:
            verb = "may include" if self.seen is None else "includes"
            caution("What is scored %s training %s, which flatters the figures.", verb, nouns)
        elif self.name == "all" and self.data.test is None and self.kept.all():
            notice("%s has no test split, so all of it is scored.", self.data.source)


def choose_cases(
    data: Data, digests: Digests | None, asked: SplitName | None, **origin: Any
) -> Cases:
    """The test split, else the validation split, else whatever is new; or the `asked` split."""
    splits = data.splits
    name: Any = asked or next(each for each in ("test", "validation", "train") if each in splits)
    # A run sets its validation split aside from data that has none.
    is_set_aside = name == "validation" and name not in splits and digests is not None
    if name == "all":
        pool = reduce(Split.followed_by, splits.values())
    elif (found := splits.get("train" if is_set_aside else name)) is not None:
        pool = found
    else:
        raise _no_such_split(data, name)
    kept, seen = np.ones(len(pool), bool), None
    if digests is not None:
        by_group = data.grouping != "none"
        if by_group and pool.identities.has_names:
            digests = with_trained_groups(digests, data)
        # In a split that was held out, a blank frame is another case than the blank ones seen.
        is_held_out = name in ("test", "validation") and not is_set_aside
        seen = seen_in(pool, digests, by_group=by_group, blanks=not is_held_out)
        validated = seen.met & ~seen.trained
        if name == "validation":
            kept = validated if is_set_aside else ~seen.trained
        elif asked == "train":
            kept = ~validated
        elif asked != "all":
            kept = ~seen.met
        if is_set_aside and not kept.any():
            raise _no_such_split(data, name)
        is_own = origin["changed"] is not None
        if (asked, name) == (None, "train") and origin["changed"] and not seen.equal.any():
            kept[:] = False  # More likely the same cases, saved anew, than all new ones.
        elif (asked, name) == (None, "train") and validated.any() and (is_own or not kept.any()):
            name, kept = "validation", validated
    elif (asked, name) == (None, "train") and origin["changed"] is not None:
        kept = ~kept  # The run's own data, of which it trained on nobody knows which part.
    name = "all" if (asked, name) == (None, "train") else name
    return Cases(data=data, name=name, pool=pool, kept=kept, seen=seen, **origin)


def _no_such_split(data: Data, name: str) -> TorchcapsError:
    return TorchcapsError(
        f"{data.source} has no {name} split: leave out --split, give --split all, or let "
        "`torchcaps compare` hold some cases out"
    )
