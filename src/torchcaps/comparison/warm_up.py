"""Paying, before any clock runs, for what only the first row to use a kernel would pay."""

import math

import torch

from torchcaps.devices import choose_device, fork_rng
from torchcaps.inference.precision import choose_precision, computing_in, without_tf32
from torchcaps.inference.scoring import score
from torchcaps.models import capsule_loss
from torchcaps.training import TrainingOptions
from torchcaps.training.batches import epoch_rows
from torchcaps.training.frozen import has_frozen_features, restoring_buffers
from torchcaps.training.plan import Plan


def warm_up(plan: Plan, options: TrainingOptions) -> None:
    """Passes one batch forwards and backwards, and scores it. The plan's model is used up."""
    device = choose_device(options.device)
    model, precision = plan.model.to(device), choose_precision(options.precision, device)
    rows = epoch_rows(plan.train.labels, plan.recipe.balance)
    rows = rows.tensor_split(math.ceil(len(rows) / plan.recipe.batch_size))[0]
    images, labels = plan.train.images(rows).to(device), plan.train.labels[rows].to(device)
    cached = plan.recipe.augmentation.is_off and has_frozen_features(model)
    with restoring_buffers(model), fork_rng(device), without_tf32(precision), torch.enable_grad():
        with computing_in(precision, device):
            if cached:  # Encoding is slow, and is not timed.
                images = model.forward_features(images[:1]).float().repeat_interleave(len(rows), 0)
            out = (model.train().forward_head if cached else model.train())(images, labels)
            loss = capsule_loss(out, images, labels)
        loss.backward()
    score(model, images, precision=precision, from_features=cached)
