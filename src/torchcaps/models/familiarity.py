"""How far an input's features lie from those of every class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaps.ops.precision import at_least_float32, without_autocast

_SHRINKAGE = 0.1  # Of the covariance towards a sphere, as there may be fewer images than features.


def summarise(features: Tensor) -> Tensor:
    """The direction [B, C] of a map's mean feature."""
    return F.normalize(at_least_float32(features).flatten(2).mean(2), dim=1)


class Familiarity(nn.Module):
    """Minus the Mahalanobis distance from the nearest class mean, as a root mean square.

    All classes share one covariance. Until `fit` is called, every input scores 0.
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.whitening = nn.Buffer(torch.zeros(width, width))
        self.whitened_means = nn.Buffer(torch.zeros(classes, width))

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast(features):
            x = summarise(features) @ at_least_float32(self.whitening)
            return -(x.unsqueeze(1) - self.whitened_means).square().mean(2).amin(1).sqrt()

    def fit(self, summaries: Tensor, labels: Tensor) -> None:
        """Takes `summarise` of the training images, and class indices or multi-hot labels."""
        x = summaries.cpu().double()
        present = labels if labels.dim() == 2 else F.one_hot(labels, len(self.whitened_means))
        present, counts = present.double(), present.sum(0)[:, None]
        means = torch.where(counts > 0, present.T @ x / counts, x.mean(0))
        offsets = x - means[torch.cdist(x, means).argmin(1)]
        variances, axes = torch.linalg.eigh(offsets.T @ offsets / len(x))
        shrunk = torch.lerp(variances.clamp(min=0), variances.mean(), _SHRINKAGE)
        whitening = axes * (shrunk + 1e-12).rsqrt()
        self.whitening.copy_(whitening.float())
        self.whitened_means.copy_((means @ whitening).float())
