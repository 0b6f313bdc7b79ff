"""The last step of a training: what the kept weights find familiar."""

import torch

from torchcaps.data import Data
from torchcaps.inference.familiarity import familiarity, familiarity_threshold
from torchcaps.inference.scoring import forward_batches
from torchcaps.models import Classifier
from torchcaps.models.base import evaluating

_MAX_IMAGES = 4000


def calibrate(model: Classifier, data: Data, batch_size: int) -> bool:
    """Sets the model's threshold on the validation split. Says whether its `state_dict` changed."""
    assert data.train is not None
    rows = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
    with evaluating(model):
        changed = model._fit_familiarity(data.train.subset(rows[:_MAX_IMAGES]).batches(batch_size))
    if data.validation is not None:
        outputs = forward_batches(model, data.validation.batches(batch_size))
        values = torch.cat([familiarity(out).cpu() for out, _, _ in outputs])
        model.familiarity_threshold = familiarity_threshold(values)
    return changed
