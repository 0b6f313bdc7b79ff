"""The processes that train together, of which there may be just one."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from importlib import import_module
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from torchcaps.devices import choose_device
from torchcaps.errors import TorchcapsError

_Result = TypeVar("_Result")
# One process may read data or run a callback for hours, and NCCL would wait ten minutes for it.
# A process that dies is noticed without this: by gloo, or by torchrun.
_TIMEOUT = timedelta(days=1)


@dataclass(frozen=True)
class Processes:
    """This process's place among them. The first, of rank 0, does all the writing."""

    device: torch.device
    rank: int = 0
    world_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def share(self, count: int) -> slice:
        """This process's part of `count` things. Parts differ by at most one; the first is full."""
        start, stop = (-(-count * rank // self.world_size) for rank in (self.rank, self.rank + 1))
        return slice(start, stop)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Adds the tensor up over all processes, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def on_rank_zero(self, work: Callable[[], _Result]) -> _Result:
        """Does the work in the first process, and gives all its result or its error."""
        if self.world_size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.is_rank_zero:
            try:
                outcome[0] = work()
            except TorchcapsError as error:
                outcome[1] = str(error)
        dist.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise TorchcapsError(outcome[1])
        return outcome[0]

    def wrapped(self, model: nn.Module, may_skip_weights: bool, sync_buffers: bool) -> nn.Module:
        """The model, with its gradients averaged over the processes."""
        if self.world_size == 1:
            return model
        wrapped = DistributedDataParallel(
            model, gradient_as_bucket_view=True, find_unused_parameters=may_skip_weights
        )
        wrapped.broadcast_buffers = sync_buffers  # The keyword for it differs between versions.
        return wrapped

    def copy_buffers(self, model: nn.Module) -> None:
        """Gives every process the first one's batch-norm statistics, which are the ones saved."""
        for buffer in model.buffers() if self.world_size > 1 else ():
            dist.broadcast(buffer, 0)


@contextmanager
def process_group(device: str | torch.device) -> Iterator[Processes]:
    """Joins the group that torchrun describes or that the caller has made, if there is one."""
    made_by_caller = dist.is_available() and dist.is_initialized()
    launched = "RANK" in os.environ and int(os.environ.get("WORLD_SIZE") or 1) > 1
    chosen = _own_device(device, several=made_by_caller or launched)
    with torch.accelerator.device_index(chosen.index if chosen.type in ("cuda", "xpu") else None):
        if made_by_caller or launched:
            with nullcontext() if made_by_caller else _initialised(chosen):
                yield Processes(chosen, dist.get_rank(), dist.get_world_size())
        else:
            yield Processes(chosen)


def _own_device(device: str | torch.device, *, several: bool) -> torch.device:
    chosen = choose_device(device)
    if chosen.type == "mps" and device == "auto" and several:
        return torch.device("cpu")  # Processes cannot exchange tensors on Apple's GPUs.
    if chosen.type not in ("cuda", "xpu") or chosen.index is not None:
        return chosen
    here, cards = int(os.environ.get("LOCAL_WORLD_SIZE") or 1), torch.accelerator.device_count()
    if here > cards:
        raise TorchcapsError(
            f"{here} processes need a GPU each, and this machine has {cards}: give torchrun "
            f"--nproc-per-node {cards}, or train with --device cpu"
        )
    index = os.environ.get("LOCAL_RANK") or torch.accelerator.current_device_index()
    return choose_device(f"{chosen.type}:{index}")


@contextmanager
def _initialised(device: torch.device) -> Iterator[None]:
    # The optimiser imports this. Done later, its default arguments would hold on to the group,
    # whose threads can then abort the process as it exits.
    import_module("torch.distributed.nn")
    backend = dist.get_default_backend_for_device(device)
    if backend == "nccl" and not dist.is_nccl_available():  # As on Windows.
        backend = "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT)
    try:
        yield
    except BaseException as error:
        # NCCL would wait here for processes that wait for this one, and the error would never show.
        if backend == "gloo":
            dist.destroy_process_group()
        if isinstance(error, RuntimeError) and "by peer" in str(error):  # gloo's lost connection.
            raise TorchcapsError(
                "another process has stopped; the same command with --resume continues the run"
            ) from error
        raise
    dist.destroy_process_group()
