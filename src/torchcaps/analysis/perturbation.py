"""What each element of a class capsule draws."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcaps.analysis.inference import array, check_decoder, evaluating, for_model
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier
from torchcaps.models.ar_capsnet import AttentionClassifier
from torchcaps.ops.checks import check_floating, check_shape, check_tensor


@dataclass(frozen=True, kw_only=True, eq=False)
class Perturbation:
    """One capsule, decoded with each of its D elements moved by each of S offsets.

    Attributes:
        label: The class whose capsule was moved.
        capsule: The capsule before it was moved [D].
        offsets: What was added [S].
        pictures: The decoder's pictures [D, S, C, H, W].
        changes: Each picture's root mean square difference from the unmoved capsule's [D, S].
    """

    label: int
    capsule: np.ndarray
    offsets: np.ndarray
    pictures: np.ndarray
    changes: np.ndarray


def perturb(
    model: Classifier, image: Tensor, label: int | None = None, *, offsets: ArrayLike | None = None
) -> Perturbation:
    """Moves one element of a class capsule at a time, and decodes it.

    Args:
        model: A capsule network with a decoder.
        image: [C, H, W] in 0..1.
        label: The class whose capsule is moved; by default the longest.
        offsets: By default −0.25 to 0.25 in steps of 0.05, times √D for AR CapsNet, whose
            capsules are that much longer.

    Examples:
        >>> from torchcaps import create_model
        >>> model = create_model("capsnet", stem_channels=8, channels=2)
        >>> perturb(model, torch.rand(1, 28, 28), 3).pictures.shape
        (16, 11, 1, 28, 28)
    """
    check_decoder(model)
    check_tensor("image", image)
    check_floating("image", image)
    check_shape("image", image, model.config.input_shape)
    with evaluating(model):
        out = model(for_model(model, image[None]))
        _, J, D = out.capsules.shape
        if label is not None and not 0 <= label < J:
            raise TorchcapsError(f"label: expected a class index below {J}, received {label}")
        label = int(out.scores.argmax() if label is None else label)
        if offsets is None:
            longest = math.sqrt(D) if isinstance(model, AttentionClassifier) else 1
            offsets = np.arange(-5, 6) / 20 * longest
        amounts = np.array(offsets, dtype=np.float64)
        if amounts.ndim != 1 or amounts.size == 0 or not np.isfinite(amounts).all():
            raise TorchcapsError(f"offsets: expected a row of numbers, received {offsets!r}")
        capsule = out.capsules[0, label]
        classes = torch.full(amounts.shape, label, device=capsule.device)
        unmoved = array(model.decode(out.capsules, classes[:1]))
        rows = []
        for element in range(D):
            moved = out.capsules.repeat(len(amounts), 1, 1)
            moved[:, label, element] += torch.from_numpy(amounts).to(moved)
            rows.append(array(model.decode(moved, classes)))
    pictures = np.stack(rows)
    return Perturbation(
        label=label,
        capsule=array(capsule),
        offsets=amounts,
        pictures=pictures,
        changes=np.sqrt(np.square(pictures - unmoved).mean(axis=(2, 3, 4))),
    )
