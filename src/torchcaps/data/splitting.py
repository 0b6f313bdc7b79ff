"""Which cases go to a validation split or a fold: by class, and without dividing a group."""

import warnings
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from torchcaps.errors import TorchcapsError
from torchcaps.tasks import Task

_MAX_SLICES = 20  # a grouped validation split is some of at most this many equal slices
_MAX_BALANCED_GROUPS = 2000


def _random(seed: int) -> np.random.RandomState:
    # Unlike the newer generators, this one's stream is frozen: a seed's split never changes.
    return np.random.RandomState(seed % 2**32)


def hold_out(task: Task, labels: Tensor, count: int, seed: int) -> np.ndarray:
    """Mark up to `count` cases, in proportion to their classes."""
    order = _random(seed).permutation(len(labels))
    shuffled = labels[order]
    strata, spare = task.strata(shuffled).numpy(), np.ones(len(labels), bool)
    cases, classes = (each.numpy() for each in task.pairs(shuffled))
    spare[cases[np.unique(classes, return_index=True)[1]]] = False  # every class's first stays
    sizes = np.bincount(strata)
    candidates = np.flatnonzero(spare)
    candidates = candidates[np.argsort(strata[candidates], kind="stable")]
    classes = strata[candidates]
    rank = np.arange(len(classes)) - np.searchsorted(classes, classes)
    # The k-th case of a class of n is due once a share of (k + ½) / n has been taken.
    due = np.argsort((rank + 0.5) / sizes[classes], kind="stable")[: max(count, 0)]
    taken = np.zeros(len(labels), bool)
    taken[order[candidates[due]]] = True
    return taken


def hold_out_groups(
    task: Task,
    labels: Tensor,
    groups: np.ndarray,
    count: int,
    limit: int | None,
    seed: int,
    *,
    every_class: bool,
) -> np.ndarray:
    """Mark whole groups with about `count` cases, and never a class's last ones.

    With `every_class`, each class that can spare a group gives one, even if that makes more.
    """
    codes, strata = _shuffled_codes(groups, seed), task.strata(labels).numpy()
    taken, share = np.zeros(len(labels), bool), count / len(labels)
    most = min(_MAX_SLICES, codes.max() + 1, np.bincount(strata).max())
    if most >= 2:
        choices = [(k, n) for k in range(2, most + 1) for n in range(1, k)]
        slices, wanted = min(choices, key=lambda choice: abs(choice[1] / choice[0] - share))
        chosen = np.unique(codes[_assign(strata, codes, slices, seed) < wanted])
    else:
        chosen = codes[:0]
    by_group, ends = np.argsort(codes), np.cumsum([0, *np.bincount(codes).tolist()])
    left, room = task.class_counts(labels), len(labels) if limit is None else limit

    def take(code: int) -> bool:
        nonlocal left, room
        rows = by_group[ends[code] : ends[code + 1]]
        if len(rows) > room or taken[rows[0]]:
            return False
        counts = task.class_counts(labels[rows], len(left))
        if can_spare := bool((left > counts)[counts > 0].all()):
            taken[rows], left, room = True, left - counts, room - len(rows)
        return can_spare

    if every_class:
        cases, classes = (each.numpy() for each in task.pairs(labels))
        order = np.lexsort((codes[cases], ~np.isin(codes[cases], chosen)))  # the chosen first
        owners, classes, sizes = codes[cases][order], classes[order], left
        for index in sizes.argsort(stable=True).tolist():
            if left[index] == sizes[index]:
                any(map(take, dict.fromkeys(owners[classes == index].tolist())))
    for code in chosen:
        if room and (not every_class or np.count_nonzero(taken) < count):
            take(code)
    if not taken.any():  # none of the chosen groups can be spared, so any other one will do
        any(map(take, range(len(ends) - 1)))
    return taken


def assign_folds(
    task: Task,
    labels: Tensor,
    groups: np.ndarray | None,
    names: Sequence[str],
    count: int,
    seed: int,
) -> np.ndarray:
    """Each case's fold, so that every fold leaves some cases of every class to train on."""
    codes = np.arange(len(labels)) if groups is None else _shuffled_codes(groups, seed)
    rows, classes = (each.numpy() for each in task.pairs(labels))
    unit = "image" if groups is None else "group"
    way_on = (
        "" if groups is None else "; use fewer folds, or --no-groups to divide groups and copies"
    )

    def spread(owners: np.ndarray) -> np.ndarray:
        """How many different owners each class has."""
        return np.bincount(np.unique([classes, owners[rows]], axis=1)[0], minlength=len(names))

    for name, found in zip(names, spread(codes), strict=True):
        if 0 < found < count:
            raise TorchcapsError(
                f"{count} folds need at least {count} {unit}s of each class, "
                f"but the class {name!r} has {found}{way_on}"
            )
    strata = task.strata(labels).numpy()
    if np.bincount(strata).max() < count:  # too few of any one kind to stratify by
        strata = np.zeros_like(strata)
    folds = _assign(strata, None if groups is None else codes, count, seed)
    for name, found in zip(names, spread(folds), strict=True):
        if found == 1:
            raise TorchcapsError(
                f"all {unit}s of the class {name!r} fall into one of the {count} folds, which "
                "leaves none to train on; use fewer folds or another seed"
            )
    if len(np.unique(folds)) < count:
        raise TorchcapsError(f"there are too few {unit}s to fill {count} folds{way_on}")
    return folds


def _shuffled_codes(groups: np.ndarray, seed: int) -> np.ndarray:
    names, codes = np.unique(groups, return_inverse=True)
    return _random(seed).permutation(len(names))[codes]


def _assign(strata: np.ndarray, codes: np.ndarray | None, count: int, seed: int) -> np.ndarray:
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold  # slow to import

    if codes is not None and codes.max() >= _MAX_BALANCED_GROUPS:
        # Balancing each group is slow, and so many even out: each counts for its rarest class.
        rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))[strata]
        rarest = np.full(codes.max() + 1, rarity.max())
        np.minimum.at(rarest, codes, rarity)
        if np.bincount(rarest).max() >= count:
            return _assign(rarest, None, count, seed)[codes]
    # The groups come shuffled, so their splitter need not shuffle them.
    splitter = (
        StratifiedKFold(count, shuffle=True, random_state=_random(seed))
        if codes is None
        else StratifiedGroupKFold(count)
    )
    folds, order = np.empty(len(strata), np.int64), _random(seed).permutation(count)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class|The number of unique classes")
        for fold, (_, rows) in zip(order, splitter.split(strata, strata, codes), strict=True):
            folds[rows] = fold
    return folds
