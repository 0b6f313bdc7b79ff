"""What the networks have in common, and what each declares about itself."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.config import Config
from torchcaps.models.output import Output, Trace
from torchcaps.nn import MaskedDecoder, record_couplings
from torchcaps.nn.routed import RoutedLayer
from torchcaps.ops.checks import check_floating, check_shape, check_tensor
from torchcaps.ops.precision import at_least_float32, result_dtype
from torchcaps.settings import Amount, Count
from torchcaps.tasks import Task, task_for


class Classifier(nn.Module):
    """The base of every model that `create_model` and `load` return.

    Attributes:
        name: The name that `create_model` knows it by.
        title: What a report calls it.
        config: Its options, with every automatic choice filled in.
        class_names: The name of each score.
        multi_label: Whether an image may hold several classes.
        preprocess: For a loaded run, turns a PIL image into the tensor [C, H, W] that the model
            expects; otherwise None.
        familiarity_threshold: The familiarity that 95% of its validation images reached, or None.
        decoder: The decoder, or None.
        capsule_size: The size D of its class capsules, or None if it has none.
        longest_capsule: The length of a class capsule that scores 1.
        features: What `trace` gives as features, in words; None if they are only the logits.
        loss: "margin", "cross-entropy" or "spread".
    """

    default_for: ClassVar[tuple[str, ...]] = ()  # The situations in which `train` takes it.
    name: str
    title: str
    decoder: MaskedDecoder | None
    capsule_size: int | None = None
    longest_capsule = 1.0
    features: str | None = None
    loss = "margin"
    evidence_layer: str | None = None  # Its output [B, C, *grid] stands in for the pixels.
    may_skip_weights = False  # Whether a step may leave some weight without a gradient.

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.class_names = [str(index) for index in range(config.num_classes)]
        self.multi_label = False
        self.familiarity_threshold: float | None = None
        self.preprocess: Callable[..., Tensor] | None = None

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        """Scores images, and reconstructs them if labels are given.

        Args:
            images: [B, C, H, W] in 0..1; or signals [B, C, length] or volumes [B, C, depth, H, W].
            labels: Class indices [B] or multi-hot [B, J]. One picture is decoded from the
                capsules of all classes present.
            objects: Class indices [B, P]. Decodes one picture for each column instead.
        """
        raise NotImplementedError

    def trace(self, images: Tensor) -> Trace:
        """Runs the model and also returns its couplings and the features behind its scores."""
        with record_couplings(self) as couplings:
            out = self(images)
        return Trace(out, _richest(out), tuple(each.values for each in couplings))

    def _traced_features(self, images: Tensor) -> Tensor:
        """Those of `trace`. Where the output holds them, no couplings are recorded."""
        if type(self).trace is Classifier.trace:
            return _richest(self(images))
        return self.trace(images).features

    def decode(self, capsules: Tensor, classes: Tensor | None = None) -> Tensor:
        """Pictures from capsules [B, J, D]: from each given class's capsule, else the longest."""
        if self.decoder is None:
            raise ValueError(f"this {self.name} has no decoder")
        return self.decoder(capsules, classes)

    @property
    def task(self) -> Task:
        """What its labels and scores mean."""
        return task_for(self.multi_label)

    @property
    def excludes_classes(self) -> bool:
        """Whether one class can score high only if the others score low, with any labels."""
        routing = getattr(getattr(self, "classes", None), "routing", None)
        return getattr(routing, "scores_sum_to_one", False)

    @property
    def reconstructs(self) -> bool:
        """Whether training adds a reconstruction's error to the loss."""
        return self.decoder is not None

    def _head(self) -> tuple[str, ...]:
        """The layers that belong to the classes, and start afresh for other ones."""
        return ("classes",)

    def _rates(self) -> dict[nn.Parameter, float]:
        """The weights that learn at another rate, with its share of the recipe's."""
        return {}

    def _renamed(self, weights: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Saved weights under the names that its layers have now."""
        return weights

    def _frozen_encoder(self) -> nn.Module | None:
        """A first part that never learns. Within `_taking_features`, `forward` takes its output."""
        return None

    def _taking_features(self) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _fit_familiarity(self, batches: Iterator[tuple[Tensor, Tensor]]) -> bool:
        """Learns `Output.familiarity` from training batches, if it gives that, and says so."""
        return False

    def _check(self, images: Tensor) -> None:
        check_tensor("images", images)
        if images.dtype == torch.uint8:
            raise TypeError("images: expected floats in 0..1, received torch.uint8: divide by 255")
        check_floating("images", images)
        check_shape("images", images, ("B", *self.config.input_shape))

    def _output_of_layer(self, layer: RoutedLayer, u: Tensor) -> Output:
        """What a class layer makes of `u`, with the score and the loss of its routing's paper."""
        capsules, scores, logits = layer.classify(u)
        if logits is not None and self.multi_label:
            scores = logits.sigmoid()
        activations = scores if layer.loss == "spread" else None
        return Output(scores, capsules, logits=logits, activations=activations)

    def _output_of_logits(self, logits: Tensor) -> Output:
        logits = logits.to(result_dtype(logits))
        return Output(logits.sigmoid() if self.multi_label else logits.softmax(1), logits=logits)


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Evaluation mode without gradients; afterwards every layer has its former mode."""
    modes = [(layer, layer.training) for layer in model.modules()]
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        for layer, mode in modes:
            layer.training = mode


def for_each_image(value: float, scores: Tensor) -> Tensor:
    """A number as a tensor [B], which is split and gathered across devices with its batch."""
    return at_least_float32(scores.new_ones(scores.shape[0])) * value


@dataclass(frozen=True, kw_only=True)
class CapsuleConfig(Config):
    """The options of every network that ends in class capsules."""

    chosen_from_classes: ClassVar[tuple[str, ...]] = ("absent_weight",)

    capsule_size: Count = 16
    decoder: bool = True
    decoder_hidden: tuple[Count, Count] = (512, 1024)
    reconstruction_size: tuple[Count, ...] | None = None
    absent_weight: Amount | None = None

    def resolved(self) -> Self:
        size = self.reconstruction_size or adaptation.reconstruction_size(self.input_shape)
        if len(size) != self.dims:
            raise ValueError(f"reconstruction_size: expected {self.dims} sizes, received {size}")
        usual = adaptation.absent_weight(self.num_classes)
        weight = usual if self.absent_weight is None else self.absent_weight
        return replace(self, reconstruction_size=size, absent_weight=weight)

    def adaptations(self) -> list[str]:
        notes, size = [], self.reconstruction_size
        if self.decoder and size and size != self.input_shape[1:]:
            notes.append(f"the decoder draws {adaptation.format_size(size)} pixels")
        if self.absent_weight != 0.5:
            notes.append(
                f"absent classes weigh {self.absent_weight:.3g} in the margin loss, not 0.5"
            )
        return notes


class CapsuleClassifier(Classifier):
    """A network that ends in one capsule for each class."""

    features = "the class capsule"

    def _add_decoder(
        self, config: CapsuleConfig, *, mean_error_weight: float | None = None
    ) -> None:
        """Ends the network. Without a weight of the mean squared error, CapsNet's is taken."""
        assert config.reconstruction_size is not None and config.absent_weight is not None
        J, D = config.num_classes, config.capsule_size
        picture = (config.input_shape[0], *config.reconstruction_size)
        self.decoder = None
        if config.decoder:
            hidden, in_unit_range = config.decoder_hidden, config.dims != 1
            self.decoder = MaskedDecoder(J, D, picture, hidden=hidden, sigmoid=in_unit_range)
        self.capsule_size, self._absent_weight = D, config.absent_weight
        self._reconstruction_weight = (
            mean_error_weight / math.prod(picture)
            if mean_error_weight
            else adaptation.RECONSTRUCTION_WEIGHT
        )

    def _classify(self, images: Tensor) -> Output:
        """The class capsules and their scores."""
        raise NotImplementedError

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        self._check(images)
        out = self._classify(images)
        assert out.capsules is not None
        return self._weighted(out)._replace(
            reconstruction=self._reconstruct(out.capsules, labels, objects)
        )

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

    def _output_of_capsules(self, capsules: Tensor) -> Output:
        return Output(torch.linalg.vector_norm(capsules, dim=2) / self.longest_capsule, capsules)

    def _weighted(self, out: Output) -> Output:
        return out._replace(
            reconstruction_weight=for_each_image(self._reconstruction_weight, out.scores),
            absent_weight=for_each_image(self._absent_weight, out.scores),
        )


def _richest(out: Output) -> Tensor:
    return next(each for each in (out.capsules, out.logits, out.scores) if each is not None)
