"""A user's own module, behind the interface of every other network."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from torchcaps.models import adaptation
from torchcaps.models.base import Classifier, evaluating, for_each_image
from torchcaps.models.config import Config
from torchcaps.models.output import Output
from torchcaps.nn import MaskedDecoder
from torchcaps.ops.precision import result_dtype


def build_custom(build: Callable[..., nn.Module], config: Config) -> Classifier:
    network = _network(build, config)
    if isinstance(network, Classifier):  # A built-in network, edited.
        network.config = config
        return network
    return CustomClassifier(network, config, build)


def _network(build: Callable[..., nn.Module], config: Config) -> nn.Module:
    options = dict(vars(config))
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

    def __init__(self, network: nn.Module, config: Config, build: Callable[..., nn.Module]) -> None:
        super().__init__(config)
        self.network, self._build = network, build
        self.multi_label = getattr(config, "multi_label", False)
        self._takes = inspect.signature(network.forward).parameters.keys() & {"labels", "objects"}
        if next(network.parameters(), None) is None:
            raise ValueError("it has no parameters to train")
        out = self._first_pass()
        self.loss = "margin" if out.logits is None else "cross-entropy"
        if out.capsules is not None:
            self.capsule_size, self.features = out.capsules.shape[2], "the class capsule"
        decoder = getattr(network, "decoder", None)
        decodes = isinstance(decoder, MaskedDecoder) and out.capsules is not None
        # Past `Module`, which would list the decoder's weights a second time.
        object.__setattr__(self, "decoder", decoder if decodes else None)

    def _first_pass(self) -> Output:
        """Shows what the module returns, and gives lazy layers their weights."""
        images = torch.zeros(2, *self.config.input_shape).to(next(self.parameters()).device)
        try:
            with evaluating(self):
                return self(images)
        except (RuntimeError, TypeError, IndexError) as error:
            raise ValueError(f"it fails on a batch {list(images.shape)}: {error}") from error

    @property
    def reconstructs(self) -> bool:
        return bool(self._takes)

    def _head(self) -> tuple[str, ...]:
        """The layers whose shapes follow the number of classes."""
        wider = replace(self.config, num_classes=self.config.num_classes + 1)
        with torch.random.fork_rng(devices=[]):
            other = build_custom(self._build, wider).state_dict()
        own = self.state_dict().items()
        changed = [name for name, t in own if name not in other or other[name].shape != t.shape]
        return tuple({name.rpartition(".")[0] for name in changed})

    def forward(
        self, images: Tensor, labels: Tensor | None = None, *, objects: Tensor | None = None
    ) -> Output:
        self._check(images)
        given = {"labels": labels, "objects": objects}
        out = self._as_output(self.network(images, **{key: given[key] for key in self._takes}))
        expected = (images.shape[0], self.config.num_classes)
        if out.scores.shape != expected:
            raise ValueError(
                f"expected a score for each of {expected[1]} classes, as {list(expected)}, but "
                f"its forward gives {list(out.scores.shape)}"
            )
        usual = {
            "reconstruction_weight": adaptation.RECONSTRUCTION_WEIGHT,
            "absent_weight": adaptation.absent_weight(self.config.num_classes),
        }
        unset = [key for key in usual if getattr(out, key) is None]
        return out._replace(**{key: for_each_image(usual[key], out.scores) for key in unset})

    def _as_output(self, result: Any) -> Output:
        if isinstance(result, Output):
            return result
        if not isinstance(result, Tensor) or result.dim() not in (2, 3):
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ValueError(
                "its forward must return logits [B, J], class capsules [B, J, D] or a "
                f"torchcaps.models.Output, not {found}"
            )
        if result.dim() == 2:
            return self._output_of_logits(result)
        capsules = result.to(result_dtype(result))
        return Output(torch.linalg.vector_norm(capsules, dim=2), capsules)
