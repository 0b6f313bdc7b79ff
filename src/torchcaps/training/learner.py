"""A model with its optimiser: one step of training, and all that the next step depends on."""

import copy
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor, nn

from torchcaps.checkpoint.model import load_weights
from torchcaps.errors import TorchcapsError
from torchcaps.inference.precision import computing_in, without_tf32
from torchcaps.models import Classifier, Output, capsule_loss
from torchcaps.training import batch_norm, seeds
from torchcaps.training.batches import Batch
from torchcaps.training.distributed import Processes
from torchcaps.training.optimization import make_optimizers, update_average
from torchcaps.training.recipe import Recipe


class _Pass(nn.Module):
    """Either way into a model as one `forward`, the only method that averages over processes."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor, labels: Tensor, objects: Tensor | None, features: bool) -> Output:
        return (self.model.forward_head if features else self.model)(x, labels, objects=objects)


class Learner:
    """Trains a model.

    Attributes:
        result: The model that is validated and kept: the average, if the recipe asks for one.
        from_features: Whether the batches hold what `forward_features` gave, and not images.
    """

    def __init__(
        self, model: Classifier, recipe: Recipe, seed: int, precision: str, processes: Processes
    ) -> None:
        self.recipe, self.precision, self.processes, self._seed = recipe, precision, processes, seed
        self.model = model.to(processes.device).train()
        self.result = copy.deepcopy(model).requires_grad_(False) if recipe.average else model
        self.scaler = torch.amp.GradScaler(processes.device.type, enabled=precision == "float16")
        self._optimizers = make_optimizers(
            model, recipe, model.layer_rates(), scaled=self.scaler.is_enabled()
        )
        if recipe.batch_norm != "running":
            groups = [group for each in self._optimizers for group in each.param_groups]
            learning = {p for group in groups if group.get("share", 1) for p in group["params"]}
            frozen = batch_norm.frozen_parts(model, learning)
            for part in [model] if recipe.batch_norm == "frozen" else frozen:
                batch_norm.freeze_statistics(part)
        self._wrapped = processes.wrapped(
            _Pass(model), model.may_skip_weights, _trains_with_buffers(model)
        )
        self.from_features = False
        self._loss_keywords = asdict(recipe.loss)

    def step(self, batch: Batch, step: int, rate: float, done: float = 0.0) -> Tensor:
        """Learns from a batch, once that share of the run is done.

        Returns [loss sum, correct count] without a host sync.
        """
        device = self.processes.device
        seeds.seed_defaults(device, self._seed, "dropout", step, self.processes.rank)
        keywords = self._loss_keywords | {"spread_margin": 0.2 + 0.7 * done}  # As in EM's paper.
        with without_tf32(self.precision):
            with computing_in(self.precision, device):
                out = self._wrapped(batch.images, batch.labels, batch.objects, self.from_features)
                loss = capsule_loss(
                    out, batch.images, batch.labels, targets=batch.targets, **keywords
                )
            # Gradients are averaged over processes, whose parts of the batch may differ in size.
            share = batch.counted * self.processes.world_size / batch.total
            self.scaler.scale(loss * share).backward()
            self._update(step, rate)
        right = self.model.task.correct(out.scores.detach(), batch.labels)[: batch.counted].sum()
        return torch.stack([loss.detach() * batch.counted, right.to(loss.dtype)])

    def _update(self, step: int, rate: float) -> None:
        if self.recipe.clip_norm:
            for optimizer in self._optimizers:
                self.scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(self.model.parameters(), self.recipe.clip_norm)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group.get("share", 1)
            self.scaler.step(optimizer)
            optimizer.zero_grad()
        self.scaler.update()
        if self.recipe.average:
            average, current = self.result.state_dict(), self.model.state_dict()
            update_average(average, current, self.recipe.average, step)

    def measure_statistics(self, batches: Iterable[Batch]) -> None:
        """Fits batch norm to the weights of `result`, behind which its running means lag."""
        norms = batch_norm.norm_layers(self.result)
        layers = [norms[name] for name in norms if self.model.get_submodule(name).training]
        if self.recipe.batch_norm == "running" or not layers:
            return
        forward = self.result.forward_head if self.from_features else self.result
        with computing_in(self.precision, self.processes.device):
            batch_norm.measure(self.result, layers, forward, (batch.images for batch in batches))
        for layer in layers:
            for statistic in layer.running_mean, layer.running_var:
                assert statistic is not None
                self.processes.all_reduce(statistic).div_(self.processes.world_size)

    def close(self) -> None:
        """Frees the wrapper for several processes, which must not outlive their group.

        If it is the group's last owner, it waits for gloo's threads while it holds the
        interpreter's lock, which they may need: the process then hangs.
        """
        self._wrapped = _Pass(self.model)

    def is_finite(self) -> bool:
        """Whether no weight is NaN or infinite."""
        sums = [tensor.sum().float() for tensor in self.model.state_dict().values()]
        return bool(torch.stack(sums).isfinite().all())

    def tensors(self) -> dict[str, Tensor]:
        """The weights, their average and the optimiser's state, not copied."""
        tensors = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        if self.recipe.average:
            tensors |= {f"average/{name}": t for name, t in self.result.state_dict().items()}
        states = {p: state for each in self._optimizers for p, state in each.state.items()}
        for name, parameter in self.model.named_parameters():
            state = states.get(parameter, {})
            tensors |= {f"optimizer/{name}/{key}": tensor for key, tensor in state.items()}
        return tensors

    def restore(self, tensors: Mapping[str, Tensor], source: Path) -> None:
        """Takes back what `tensors` gave."""
        load_weights(self.model, _under("model/", tensors), source)
        if self.recipe.average:
            load_weights(self.result, _under("average/", tensors), source)
        for optimizer in self._optimizers:
            self._restore_optimizer(optimizer, tensors, source)

    def _restore_optimizer(
        self, optimizer: torch.optim.Optimizer, tensors: Mapping[str, Tensor], source: Path
    ) -> None:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        saved = optimizer.state_dict()
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        for index, parameter in enumerate(parameters):
            state = _under(f"optimizer/{names[parameter]}/", tensors)
            if any(key != "step" and t.shape != parameter.shape for key, t in state.items()):
                raise TorchcapsError(f"{source} is damaged: its optimiser does not fit the model")
            # Fused optimisers walk memory in order, so their state needs the parameter's strides.
            saved["state"][index] = {
                key: tensor.clone() if key == "step" else torch.empty_like(parameter).copy_(tensor)
                for key, tensor in state.items()
            }
        optimizer.load_state_dict(saved)


def _trains_with_buffers(model: Classifier) -> bool:
    """Whether a step may both change a buffer and read it, as with a user's codebook."""
    apart = {model.familiarity, *batch_norm.norm_layers(model).values()}
    return any(
        buffer.is_floating_point()
        for layer in model.modules()
        if layer.training and layer not in apart
        for buffer in layer.buffers(recurse=False)
    )


def _under(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): t for name, t in tensors.items() if name.startswith(prefix)}
