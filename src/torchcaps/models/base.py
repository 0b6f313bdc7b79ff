"""What the networks have in common."""

from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor, nn

from torchcaps.models.config import Config
from torchcaps.models.output import Output, Trace
from torchcaps.nn import MaskedDecoder
from torchcaps.ops.checks import check_floating, check_shape, check_tensor
from torchcaps.ops.precision import at_least_float32


class Classifier(nn.Module):
    """The base of every model that `create_model` and `load` return.

    Attributes:
        name: The name that `create_model` knows it by.
        config: Its options, with every automatic choice filled in.
        class_names: The name of each score.
        multi_label: Whether an image may hold several classes.
        preprocess: For a loaded run, turns a PIL image into the tensor [C, H, W] that the model
            expects; otherwise None.
        decoder: The decoder, or None.
    """

    name: ClassVar[str]
    decoder: MaskedDecoder | None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.class_names = [str(index) for index in range(config.num_classes)]
        self.multi_label = False
        self.preprocess: Callable[..., Tensor] | None = None

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        """Scores images, and reconstructs them if labels are given.

        Args:
            images: [B, C, H, W] in 0..1.
            labels: Class indices [B] or multi-hot [B, J]. One picture is decoded from the
                capsules of all classes present.
            objects: Class indices [B, P]. Decodes one picture for each column instead.
        """
        raise NotImplementedError

    def trace(self, images: Tensor) -> Trace:
        """Runs the model and also returns its couplings and the features behind its scores."""
        raise NotImplementedError

    def decode(self, capsules: Tensor, classes: Tensor | None = None) -> Tensor:
        """Pictures from capsules [B, J, D]: from each given class's capsule, else the longest."""
        if self.decoder is None:
            raise ValueError(f"this {self.name} has no decoder")
        return self.decoder(capsules, classes)

    def _check(self, images: Tensor) -> None:
        check_tensor("images", images)
        if images.dtype == torch.uint8:
            raise TypeError("images: expected floats in 0..1, received torch.uint8: divide by 255")
        check_floating("images", images)
        check_shape("images", images, ("B", *self.config.input_shape))


class CapsuleClassifier(Classifier):
    """A network that ends in one capsule for each class."""

    _reconstruction_weight: float  # Of the squared error summed over the decoder's pixels.
    _absent_weight: float

    def _encode(self, images: Tensor) -> Tensor:
        raise NotImplementedError

    def _score(self, capsules: Tensor) -> Tensor:
        return torch.linalg.vector_norm(capsules, dim=2)

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        self._check(images)
        capsules = self._encode(images)
        return self._output(capsules, self._reconstruct(capsules, labels, objects))

    def _reconstruct(
        self, capsules: Tensor, labels: Tensor | None, objects: Tensor | None
    ) -> Tensor | None:
        if self.decoder is None:
            return None
        if objects is None:
            return None if labels is None else self.decoder(capsules, labels)
        check_tensor("objects", objects)
        check_shape("objects", objects, (capsules.shape[0], "P"))
        copies = capsules.repeat_interleave(objects.shape[1], dim=0)
        return self.decoder(copies, objects.flatten()).unflatten(0, objects.shape)

    def _output(self, capsules: Tensor, reconstruction: Tensor | None = None) -> Output:
        scores = self._score(capsules)
        each = at_least_float32(scores.new_ones(scores.shape[0]))
        return Output(
            scores,
            capsules,
            reconstruction,
            reconstruction_weight=each * self._reconstruction_weight,
            absent_weight=each * self._absent_weight,
        )
