"""The training images of each step."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import NamedTuple

import torch
from torch import Tensor

from torchcaps.data import Split, augment
from torchcaps.data.transfer import sent
from torchcaps.training import seeds
from torchcaps.training.processes import Processes
from torchcaps.training.recipe import Recipe

_CHUNK_VALUES = 2**22


class Batch(NamedTuple):
    """One process's part of a step's images."""

    images: Tensor
    labels: Tensor
    counted: int  # Those that count: 0 if this process only has a stand-in.
    total: int  # Over all processes.


def epoch_rows(labels: Tensor, balance: float) -> Tensor:
    """The images of an epoch. Each comes ⌊(largest class / its rarest class)^balance⌋ times."""
    if labels.dim() == 1:
        sizes = labels.bincount()
        rarest = sizes[labels]
    else:
        sizes = labels.sum(0)
        rarest = torch.where(labels, sizes.int(), sizes.max().int()).amin(1)
    repeats = ((sizes.max() / rarest.clamp(min=1).double()) ** balance + 1e-9).long().clamp(min=1)
    return torch.repeat_interleave(repeats)


def fits_on(device: torch.device, size: int) -> bool:
    """Whether to keep `size` bytes of images there. On the CPU the split already holds them."""
    return device.type == "cuda" and size <= torch.cuda.mem_get_info(device)[0] / 4


class Batches:
    """Shuffled, augmented batches: the same ones whatever the number of processes."""

    def __init__(self, split: Split, recipe: Recipe, seed: int, processes: Processes) -> None:
        self._split, self._seed, self._processes = split, seed, processes
        self._augmentation = asdict(recipe.augmentation)
        self._rows = epoch_rows(split.labels, recipe.balance)
        self.images_per_epoch = len(self._rows)
        self.steps_per_epoch = math.ceil(self.images_per_epoch / recipe.batch_size)
        self._labels = split.labels.to(processes.device)
        self._resident = self._copy_to_device()

    def _copy_to_device(self) -> Tensor | None:
        shape = (len(self._split), *self._split.images(slice(0)).shape[1:])
        if not fits_on(self._processes.device, 4 * math.prod(shape)):
            return None
        images = torch.empty(shape, device=self._processes.device, dtype=torch.float32)
        step = math.ceil(_CHUNK_VALUES / math.prod(shape[1:]))
        for start in range(0, len(images), step):
            images[start : start + step] = self._split.images(slice(start, start + step))
        return images

    def rest_of_epoch(self, step: int) -> Iterator[Batch]:
        """The batches from this step of the run to the end of its epoch."""
        epoch, first = divmod(step, self.steps_per_epoch)
        shuffle = seeds.generator(self._seed, "order", epoch)
        order = self._rows[torch.randperm(len(self._rows), generator=shuffle)]
        # Batches of nearly equal size: a last one of a single image would be a step of noise.
        on_host = order.tensor_split(self.steps_per_epoch)
        on_device = sent(order, self._processes.device).tensor_split(self.steps_per_epoch)
        for index in range(first, self.steps_per_epoch):
            generator = seeds.generator(self._seed, "augmentation", epoch, index)
            yield self._batch(on_host[index], on_device[index], generator)

    def _batch(self, on_host: Tensor, rows: Tensor, generator: torch.Generator) -> Batch:
        mine = self._processes.share(len(rows))
        count = mine.stop - mine.start
        mine = mine if count else slice(0, 1)  # Every process must take part in every step.
        if self._resident is None:
            images = sent(self._split.images(on_host[mine]), rows.device)
        else:
            images = self._resident[rows[mine]]
        if len(images) < len(rows):  # An image's draws depend on its place in the whole batch.
            whole = images.new_zeros(len(rows), *images.shape[1:])
            whole[mine] = images
            images = whole
        images = augment(images, **self._augmentation, generator=generator)[mine]
        return Batch(images, self._labels[rows[mine]], count, len(rows))
