"""A user's own module, behind the interface of every other network."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchcaps.errors import TorchcapsError
from torchcaps.models import adaptation
from torchcaps.models.base import Classifier, evaluating, probe_images
from torchcaps.models.config import FORMER, Config
from torchcaps.models.familiarity import Familiarity
from torchcaps.models.output import Output
from torchcaps.models.reading import Reading, reading_of
from torchcaps.nn import MaskedDecoder
from torchcaps.nn.former import has_former_defaults
from torchcaps.ops.precision import at_least_float32


def build_custom(build: Callable[..., nn.Module], config: Config) -> Classifier:
    network = _network(build, config)
    if isinstance(network, Classifier):  # A built-in network, edited.
        network.config = config
        return network
    return CustomClassifier(network, config, build)


def _network(build: Callable[..., nn.Module], config: Config) -> nn.Module:
    options = {name: value for name, value in vars(config).items() if name != FORMER}
    try:
        network = build(options.pop("input_shape"), options.pop("num_classes"), **options)
    except (KeyError, AttributeError, TypeError, RuntimeError, AssertionError) as error:
        raise ValueError(f"{type(error).__name__}: {error}") from error
    if not isinstance(network, nn.Module):
        raise ValueError(f"its function must return a torch.nn.Module, not {network!r}")
    return network


class CustomClassifier(Classifier):
    """Holds the user's module as `network`, and makes an `Output` of whatever that returns."""

    may_skip_weights = True
    _reconstruction_weight = adaptation.RECONSTRUCTION_WEIGHT

    def __init__(self, network: Any, config: Config, build: Callable[..., nn.Module]) -> None:
        super().__init__(config)
        self.network, self._build = network, build
        self.multi_label = getattr(config, "multi_label", False)
        self._absent_weight = adaptation.absent_weight(config.num_classes)
        self._takes = _labels_taken_by(network.forward)
        self._is_split = all(
            hasattr(network, each) for each in ("forward_features", "forward_head")
        )
        self._head_takes = _labels_taken_by(network.forward_head) if self._is_split else set()
        if isinstance(layer := getattr(network, "evidence_layer", None), str):
            self.evidence_layer = f"network.{layer}"
        if next(network.parameters(), None) is None:
            raise ValueError("it has no parameters to train")
        self._reading: Reading = "logits"
        out = self._first_pass()
        if isinstance(familiarity := getattr(network, "familiarity", None), Familiarity):
            if not self._is_split or not self._halves_agree():
                raise ValueError(
                    "its familiarity needs forward_features and forward_head, and a forward that "
                    "is one after the other"
                )
            self._share("familiarity", familiarity)
        if out.capsules is not None:
            self.capsule_size, self.features = out.capsules.shape[2], "the class capsule"
            if isinstance(decoder := getattr(network, "decoder", None), MaskedDecoder):
                self._share("decoder", decoder)

    def _share(self, name: str, layer: nn.Module) -> None:
        """Sets an attribute past `Module`, which would list the layer's weights a second time."""
        object.__setattr__(self, name, layer)

    def _first_pass(self) -> Output:
        """Shows what the module returns, and gives lazy layers their weights."""
        images = probe_images(self)
        try:
            with evaluating(self):
                out = self(images)
                if _may_be_scores(out) and not has_former_defaults():
                    self._reading = reading_of(self.network, images, dict.fromkeys(self._takes))
                return out
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError(f"it fails on a batch {list(images.shape)}: {error}") from error

    def _halves_agree(self) -> bool:
        images = probe_images(self)
        with evaluating(self):
            whole, halves = self(images).scores, super().forward(images).scores
        return whole.is_meta or torch.allclose(whole, halves, atol=1e-5)

    @property
    def excludes_classes(self) -> bool:
        return self._reading == "probabilities"

    @property
    def reconstructs(self) -> bool:
        return bool(self._takes)

    def layer_rates(self) -> dict[str, float]:
        method = getattr(self.network, "layer_rates", None)
        rates = method() if inspect.ismethod(method) else {}
        return {f"network.{name}": share for name, share in rates.items()}

    def head_layers(self) -> tuple[str, ...]:
        """Unless the module names them, the layers whose shapes follow the number of classes."""
        if inspect.ismethod(getattr(self.network, "head_layers", None)):
            return tuple(f"network.{name}" for name in (*self.network.head_layers(), "familiarity"))
        wider = replace(self.config, num_classes=self.config.num_classes + 1)
        with torch.random.fork_rng(devices=[]):
            other = build_custom(self._build, wider).state_dict()
        own = self.state_dict().items()
        changed = [name for name, t in own if name not in other or other[name].shape != t.shape]
        return tuple({name.rpartition(".")[0] for name in changed})

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        if self.familiarity is not None and not self.training:
            return super().forward(images, labels, objects=objects)
        self._check(images)
        # The module's own `forward` decides, and its hooks apply, whatever halves it has.
        return self._run(self.network, self._takes, images, labels=labels, objects=objects)

    def forward_features(self, images: Tensor) -> Tensor:
        """The images themselves, unless the module has both halves."""
        return self.network.forward_features(images) if self._is_split else images

    def forward_head(
        self, features: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        if not self._is_split:
            return self(features, labels, objects=objects)
        head = self.network.forward_head
        return self._run(head, self._head_takes, features, labels=labels, objects=objects)

    def _output_of(self, result: Tensor) -> Output:
        if self._reading == "one-signed" and self.multi_label:
            raise TorchcapsError(
                f"the outputs of {self.name} never change their sign, so as logits they would give "
                "every image the same labels: return logits, class capsules, or lengths in 0..1"
            )
        if self._reading in ("logits", "one-signed"):
            return super()._output_of(result)
        scores = at_least_float32(result)
        if self._reading == "probabilities":
            return Output(scores, logits=scores.clamp(min=1e-30).log())
        return Output(scores)

    def _run(self, part: Callable[..., Any], takes: set[str], x: Tensor, **given: Any) -> Output:
        out = part(x, **{key: given[key] for key in takes})
        if isinstance(out, Tensor) and out.dim() in (2, 3):
            out = self._output_of(out)
        if not isinstance(out, Output):
            found = list(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(
                "its forward must return logits [B, J], class capsules [B, J, D] or a "
                f"torchcaps.models.Output, not {found}"
            )
        expected = (x.shape[0], self.config.num_classes)
        if out.scores.shape != expected:
            raise ValueError(
                f"expected a score for each of {expected[1]} classes, as {list(expected)}, but "
                f"its forward gives {list(out.scores.shape)}"
            )
        return self._completed(out, x)


def _may_be_scores(out: Output) -> bool:
    """Logits of both signs, which are the rule, need no trials."""
    if out.logits is None or out.capsules is not None or out.logits.is_meta:
        return False
    return bool((out.logits >= 0).all() or (out.logits <= 0).all())


def _labels_taken_by(function: Callable[..., object]) -> set[str]:
    return inspect.signature(function).parameters.keys() & {"labels", "objects"}
