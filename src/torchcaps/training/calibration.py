"""The last step of a training: what the kept weights find familiar."""

import torch

from torchcaps.data import Data
from torchcaps.inference.familiarity import familiarity, familiarity_threshold
from torchcaps.inference.scoring import capped_batch_size, forward_batches
from torchcaps.models import Classifier
from torchcaps.models.base import evaluating

_MAX_IMAGES = 4000


def fit_rejection_threshold(
    model: Classifier, data: Data, batch_size: int, from_features: bool
) -> bool:
    """Sets the model's threshold on the validation split. Says whether its `state_dict` changed."""
    assert data.train is not None
    batch_size = capped_batch_size(model, batch_size)
    if (measure := model.familiarity) is not None:
        rows = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(0))
        cases, summaries = data.train.subset(rows[:_MAX_IMAGES]), []
        with evaluating(model):
            for x, _ in cases.batches(batch_size):
                x = x if from_features else model.forward_features(x.to(measure.whitening.device))
                summaries.append(measure.summarise(x))
        measure.fit(torch.cat(summaries), cases.task.present(cases.labels, len(data.class_names)))
    if data.validation is not None:
        batches = data.validation.batches(batch_size)
        outputs = forward_batches(model, batches, from_features=from_features)
        values = torch.cat([familiarity(out).cpu() for out, _, _ in outputs])
        model.familiarity_threshold = familiarity_threshold(values)
    return measure is not None
