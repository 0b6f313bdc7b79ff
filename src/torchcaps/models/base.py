"""What the networks have in common, and what each declares about itself."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.config import Config
from torchcaps.models.familiarity import Familiarity
from torchcaps.models.output import Output, Trace
from torchcaps.nn import Couplings, MaskedDecoder, record_couplings
from torchcaps.nn.routed import RoutedLayer
from torchcaps.nn.routing.base import Loss
from torchcaps.ops.checks import check_floating, check_shape, check_tensor
from torchcaps.ops.precision import at_least_float32, result_dtype
from torchcaps.settings import Amount, Count
from torchcaps.tasks import Task, task_for


class Classifier(nn.Module):
    """The base of every model that `create_model` and `load` return.

    A built-in network defines `forward_features`, and a layer `classes` that turns its result into
    logits or class capsules.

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
        familiarity: Its own measure of familiarity, or None.
        capsule_size: The size D of its class capsules, or None if it has none.
        longest_capsule: The length of a class capsule that scores 1.
        features: What `trace` gives as features, in words; None if they are only the logits.
    """

    default_for: ClassVar[tuple[str, ...]] = ()  # The situations in which `train` takes it.
    name: str
    title: str
    capsule_size: int | None = None
    longest_capsule = 1.0
    features: str | None = None
    evidence_layer: str | None = None  # Its output [B, C, *grid] stands in for the pixels.
    may_skip_weights = False  # Whether a step may leave some weight without a gradient.
    _traced_layer: str | None = None  # Its last input is what `trace` gives as features.
    _absent_weight: float | None = None
    _reconstruction_weight: float | None = None

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.class_names = [str(index) for index in range(config.num_classes)]
        self.multi_label = False
        self.familiarity_threshold: float | None = None
        self.preprocess: Callable[..., Tensor] | None = None
        self.decoder: MaskedDecoder | None = None
        self.familiarity: Familiarity | None = None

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
        self._check(images)
        return self.forward_head(self.forward_features(images), labels, objects=objects)

    def forward_features(self, images: Tensor) -> Tensor:
        """The first half of `forward`. If it is frozen, `train` keeps its results in a cache."""
        raise NotImplementedError

    def forward_head(
        self, features: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        """The second half of `forward`, on what `forward_features` gave."""
        out = self._classify(features)
        if self.decoder is not None and out.capsules is not None:
            out = out._replace(reconstruction=self._reconstruct(out.capsules, labels, objects))
        return self._completed(out, features)

    def trace(self, images: Tensor, *, couplings: bool = True) -> Trace:
        """Runs the model and also returns the features behind its scores, and its couplings."""
        records: list[Couplings] = []
        inputs: list[Tensor] = []
        with ExitStack() as stack:
            if couplings:
                records = stack.enter_context(record_couplings(self))
            if self._traced_layer is not None:
                watch = self.get_submodule(self._traced_layer).register_forward_pre_hook
                stack.enter_context(watch(lambda _, given: inputs.append(given[0])))
            out = self(images)
        known = (*inputs[-1:], out.capsules, out.logits, out.scores)
        features = next(each for each in known if each is not None)
        return Trace(out, features, tuple(each.values for each in records))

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
    def loss(self) -> Loss:
        """What trains it: "margin", "cross-entropy" or "spread", as its `Output` says."""
        with evaluating(self):
            return self(next(self.parameters()).new_zeros(1, *self.config.input_shape)).loss

    @property
    def excludes_classes(self) -> bool:
        """Whether one class can score high only if the others score low, with any labels."""
        routing = getattr(getattr(self, "classes", None), "routing", None)
        return getattr(routing, "scores_sum_to_one", False)

    @property
    def reconstructs(self) -> bool:
        """Whether training adds a reconstruction's error to the loss."""
        return self.decoder is not None

    def head_layers(self) -> tuple[str, ...]:
        """The layers that belong to the classes, and start afresh in fine-tuning on others."""
        return ("classes", "familiarity")

    def layer_rates(self) -> dict[str, float]:
        """The layers or parameters that learn at another rate, with its share of the recipe's."""
        return {}

    def feature_sources(self) -> tuple[dict[str, Tensor], object]:
        """The tensors and the settings that a frozen `forward_features` may depend on."""
        frozen = {name: p for name, p in self.named_parameters() if not p.requires_grad}
        buffers = {n: b for n, b in self.named_buffers() if "familiarity" not in n.split(".")}
        return frozen | buffers, (self.name, vars(self.config))

    def _classify(self, features: Tensor) -> Output:
        """What the layer `classes` makes of them, with the score and the loss of its routing."""
        layer = self.get_submodule("classes")
        if not isinstance(layer, RoutedLayer):
            return self._output_of(layer(features))
        capsules, scores, logits = layer.classify(features)
        if logits is not None and self.multi_label:
            scores = logits.sigmoid()
        activations = scores if layer.loss == "spread" else None
        return Output(scores, capsules, logits=logits, activations=activations)

    def _reconstruct(
        self, capsules: Tensor, labels: Tensor | None, objects: Tensor | None
    ) -> Tensor | None:
        if objects is None:
            return None if labels is None else self.decode(capsules, labels)
        check_tensor("objects", objects)
        check_shape("objects", objects, (capsules.shape[0], "P"))
        copies = capsules.repeat_interleave(objects.shape[1], dim=0)
        return self.decode(copies, objects.flatten()).unflatten(0, objects.shape)

    def _completed(self, out: Output, features: Tensor) -> Output:
        """Adds familiarity, and the loss's weights as tensors [B], which devices can gather."""
        usual = {
            "absent_weight": self._absent_weight,
            "reconstruction_weight": self._reconstruction_weight,
        }
        fields = {
            name: at_least_float32(out.scores.new_ones(out.scores.shape[0])) * weight
            for name, weight in usual.items()
            if weight is not None and getattr(out, name) is None
        }
        if self.familiarity is not None and not self.training:
            fields["familiarity"] = self.familiarity(features)
        return out._replace(**fields)

    def _check(self, images: Tensor) -> None:
        check_tensor("images", images)
        if images.dtype == torch.uint8:
            raise TypeError("images: expected floats in 0..1, received torch.uint8: divide by 255")
        check_floating("images", images)
        check_shape("images", images, ("B", *self.config.input_shape))

    def _output_of(self, result: Tensor) -> Output:
        """The scores of logits [B, J] or of class capsules [B, J, D]."""
        result = result.to(result_dtype(result))
        if result.dim() == 3:
            return Output(torch.linalg.vector_norm(result, dim=2) / self.longest_capsule, result)
        return Output(result.sigmoid() if self.multi_label else result.softmax(1), logits=result)


def probe_images(model: Classifier) -> Tensor:
    """Two inputs of noise, always the same, on the model's device."""
    shape, generator = (2, *model.config.input_shape), torch.Generator().manual_seed(0)
    return torch.rand(shape, generator=generator, device="cpu").to(next(model.parameters()))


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
        if config.decoder:
            hidden, in_unit_range = config.decoder_hidden, config.dims != 1
            self.decoder = MaskedDecoder(J, D, picture, hidden=hidden, sigmoid=in_unit_range)
        self.capsule_size, self._absent_weight = D, config.absent_weight
        self._reconstruction_weight = (
            mean_error_weight / math.prod(picture)
            if mean_error_weight
            else adaptation.RECONSTRUCTION_WEIGHT
        )
