"""The training images of each step."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchcaps.data import Draw, Split, augment
from torchcaps.devices import to_device
from torchcaps.tasks import task_of
from torchcaps.training import seeds
from torchcaps.training.distributed import Processes
from torchcaps.training.recipe import Recipe

_CHUNK_VALUES = 2**22


class Batch(NamedTuple):
    """One process's part of a step's images."""

    images: Tensor
    labels: Tensor
    counted: int  # Those that count: 0 if this process only has a stand-in.
    total: int  # Over all processes.
    objects: Tensor | None = None  # As in `Draw`.
    targets: Tensor | None = None


def epoch_rows(labels: Tensor, balance: float) -> Tensor:
    """The images of an epoch. Each comes ⌊(largest class / its rarest class)^balance⌋ times."""
    cases, classes = task_of(labels).pairs(labels)
    sizes = classes.bincount(minlength=1)
    rarest = sizes.max().repeat(len(labels)).scatter_reduce(0, cases, sizes[classes], "amin")
    repeats = ((sizes.max() / rarest.clamp(min=1).double()) ** balance + 1e-9).long().clamp(min=1)
    return torch.repeat_interleave(repeats)


def fits_on(device: torch.device, size: int) -> bool:
    """Whether to keep `size` bytes of images there. On the CPU the split already holds them."""
    if device.type == "mps":
        return (
            size <= (torch.mps.recommended_max_memory() - torch.mps.driver_allocated_memory()) / 4
        )
    return device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0] / 4


class Batches:
    """Shuffled, augmented batches: the same ones whatever the number of processes."""

    def __init__(self, split: Split, recipe: Recipe, seed: int, processes: Processes) -> None:
        self._split, self._seed, self._processes = split, seed, processes
        self._augmentation = recipe.augmentation
        self._rows = epoch_rows(split.labels, recipe.balance)
        self.images_per_epoch = len(self._rows)
        self.steps_per_epoch = math.ceil(self.images_per_epoch / recipe.batch_size)
        self._labels = split.labels.to(processes.device)
        self._resident = self._copy_to_device()

    def _copy_to_device(self) -> Tensor | None:
        shape = (len(self._split), *self._split.images(slice(0)).shape[1:])
        if self._split.is_generated or not fits_on(self._processes.device, 4 * math.prod(shape)):
            return None
        images = torch.empty(shape, device=self._processes.device, dtype=torch.float32)
        step = math.ceil(_CHUNK_VALUES / math.prod(shape[1:]))
        for start in range(0, len(images), step):
            images[start : start + step] = self._split.images(slice(start, start + step))
        return images

    def rest_of_epoch(self, step: int, done: Callable[[], float] = lambda: 0.0) -> Iterator[Batch]:
        """The batches from this step to the end of its epoch; `done` gives the run's share."""
        epoch, first = divmod(step, self.steps_per_epoch)
        shuffle = seeds.generator(self._seed, "order", epoch)
        order = self._rows[torch.randperm(len(self._rows), generator=shuffle)]
        # Batches of nearly equal size: a last one of a single image would be a step of noise.
        on_host = order.tensor_split(self.steps_per_epoch)
        on_device = to_device(order, self._processes.device).tensor_split(self.steps_per_epoch)
        for index in range(first, self.steps_per_epoch):
            generator = seeds.generator(self._seed, "augmentation", epoch, index)
            vary: Callable[[Tensor], Tensor] = nn.Identity()  # Cached features have any shape.
            if not self._augmentation.is_off:
                vary = partial(augment, **self._augmentation.keywords(done()), generator=generator)
            if self._split.is_generated:
                seed = seeds.derived(self._seed, "generation", epoch, index)
                yield self._generated(self._split.draw(on_host[index], seed=seed), vary)
            else:
                yield self._stored(on_host[index], on_device[index], vary)

    def _share(self, total: int) -> tuple[slice, int]:
        """This process's images and their number. Every process must take part in every step."""
        mine = self._processes.share(total)
        count = mine.stop - mine.start
        return mine if count else slice(0, 1), count

    def _stored(self, on_host: Tensor, rows: Tensor, vary: Callable[[Tensor], Tensor]) -> Batch:
        mine, count = self._share(len(rows))
        if self._resident is None:
            images = to_device(self._split.images(on_host[mine]), rows.device)
        else:
            images = self._resident[rows[mine]]
        if len(images) < len(rows):  # An image's draws depend on its place in the whole batch.
            whole = images.new_zeros(len(rows), *images.shape[1:])
            whole[mine] = images
            images = whole
        return Batch(vary(images)[mine], self._labels[rows[mine]], count, len(rows))

    def _generated(self, drawn: Draw, vary: Callable[[Tensor], Tensor]) -> Batch:
        device, total = self._processes.device, len(drawn.images)
        mine, count = self._share(total)
        labels = to_device(drawn.labels[mine], device)
        if drawn.objects is None or drawn.targets is None:
            return Batch(vary(to_device(drawn.images, device))[mine], labels, count, total)
        # As further channels of their image, the targets move with it.
        stack = to_device(torch.cat([drawn.images[:, None], drawn.targets], dim=1), device)
        moved = vary(stack.flatten(1, 2)).reshape(stack.shape)[mine]
        objects = to_device(drawn.objects[mine], device)
        return Batch(moved[:, 0], labels, count, total, objects, moved[:, 1:])
