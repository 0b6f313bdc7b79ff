"""How far an input's features lie from those of every class."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchcaps.ops.checks import check_shape
from torchcaps.ops.precision import at_least_float32, without_autocast

_SHRINKAGE = 0.1  # Of the covariance towards a sphere, as there may be fewer images than features.


class Familiarity(nn.Module):
    """Minus the Mahalanobis distance from the nearest class mean, as a root mean square.

    All classes share one covariance. Until `fit` is called, every input scores 0. A network of
    your own holds one as `familiarity`; `train` fits it on what `forward_features` gives.

    Args:
        width: C, of features [B, C] or [B, C, *size].
        classes: J.

    Examples:
        >>> Familiarity(8, 3)(torch.rand(2, 8, 5, 5)).shape
        torch.Size([2])
    """

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.whitening = nn.Buffer(torch.zeros(width, width))
        self.whitened_means = nn.Buffer(torch.zeros(classes, width))

    def summarise(self, features: Tensor) -> Tensor:
        """The direction [B, C] of a map's mean feature."""
        check_shape("features", features, ("B", len(self.whitening), *features.shape[2:]))
        return F.normalize(at_least_float32(features)[..., None].flatten(2).mean(2), dim=1)

    def forward(self, features: Tensor) -> Tensor:
        with without_autocast(features):
            x = self.summarise(features) @ at_least_float32(self.whitening)
            return -(x.unsqueeze(1) - self.whitened_means).square().mean(2).amin(1).sqrt()

    def fit(self, summaries: Tensor, present: Tensor) -> None:
        """Takes `summarise` of the training images, and their classes as bool [N, J]."""
        x = summaries.cpu().double()
        present, counts = present.double(), present.sum(0)[:, None]
        means = torch.where(counts > 0, present.T @ x / counts, x.mean(0))
        offsets = x - means[torch.cdist(x, means).argmin(1)]
        variances, axes = torch.linalg.eigh(offsets.T @ offsets / len(x))
        shrunk = torch.lerp(variances.clamp(min=0), variances.mean(), _SHRINKAGE)
        whitening = axes * (shrunk + 1e-12).rsqrt()
        self.whitening.copy_(whitening.float())
        self.whitened_means.copy_((means @ whitening).float())
