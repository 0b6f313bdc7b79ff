"""What each element of a class capsule draws."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from torchcaps.analysis.inference import array, check_decoder, evaluating, for_model
from torchcaps.devices import host_by_default
from torchcaps.errors import TorchcapsError
from torchcaps.models import Classifier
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


@host_by_default()
def perturb(
    model: Classifier, image: Tensor, label: int | None = None, *, offsets: ArrayLike | None = None
) -> Perturbation:
    """Moves one element of a class capsule at a time, and decodes it.

    Args:
        model: A capsule network with a decoder.
        image: [C, H, W] in 0..1.
        label: The class whose capsule is moved; by default the longest.
        offsets: By default −0.25 to 0.25 in steps of 0.05, times `model.longest_capsule`,
            which is √D for AR CapsNet.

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
    J = model.config.num_classes
    if label is not None and not 0 <= label < J:
        raise TorchcapsError(f"label: expected a class index below {J}, received {label}")
    usual = np.arange(-5, 6) / 20 * model.longest_capsule
    amounts = np.array(usual if offsets is None else offsets, dtype=np.float64)
    if amounts.ndim != 1 or amounts.size == 0 or not np.isfinite(amounts).all():
        raise TorchcapsError(f"offsets: expected a row of numbers, received {offsets!r}")
    with evaluating(model):
        out = model(for_model(model, image[None]))
        label = int(out.scores.argmax() if label is None else label)
        unmoved, pictures = map(array, decode_moved(model, out.capsules, label, amounts))
    return Perturbation(
        label=label,
        capsule=array(out.capsules[0, label]),
        offsets=amounts,
        pictures=pictures,
        changes=np.sqrt(np.square(pictures - unmoved).mean(axis=tuple(range(2, pictures.ndim)))),
    )


def decode_moved(
    model: Classifier, capsules: Tensor, label: int, offsets: np.ndarray
) -> tuple[Tensor, Tensor]:
    """The picture of one image's capsules [1, J, D], and those [D, S, ...] after each move."""
    D = capsules.shape[2]
    moves = torch.from_numpy(np.kron(np.eye(D), offsets[:, None])).to(capsules.dtype)
    moved = capsules.repeat(1 + len(moves), 1, 1)
    moved[1:, label] += moves.to(moved.device)
    pictures = model.decode(moved, torch.full(moved.shape[:1], label, device=moved.device))
    return pictures[0], pictures[1:].unflatten(0, (D, -1))
