"""What the networks return."""

from typing import NamedTuple

from torch import Tensor

from torchcaps.nn.routing.base import Loss


class Output(NamedTuple):
    """A model's result, with all that `capsule_loss` needs.

    Every field is None or a tensor with the batch first, so outputs can be split and gathered
    across devices. Read the fields by name: more may be added.

    Attributes:
        scores: [B, J] in 0..1: capsule lengths, or the CNN's probabilities.
        capsules: [B, J, D]; None for a network without capsules.
        reconstruction: [B, C, H, W] when labels were given and the model has a decoder, or
            [B, P, C, H, W] for P separate objects.
        logits: [B, J], from a network that trains by cross-entropy.
        reconstruction_weight: [B], the default weight of the squared error summed over pixels.
        absent_weight: [B], the default weight of absent classes in the margin loss.
        activations: [B, J], from a network that trains by the spread loss.
        familiarity: [B], from a network that has a better measure than its highest score of how
            much an input is like its training data.
    """

    scores: Tensor
    capsules: Tensor | None = None
    reconstruction: Tensor | None = None
    logits: Tensor | None = None
    reconstruction_weight: Tensor | None = None
    absent_weight: Tensor | None = None
    activations: Tensor | None = None
    familiarity: Tensor | None = None

    @property
    def loss(self) -> Loss:
        """What trains the scores: "cross-entropy" with logits, "spread" with activations."""
        if self.logits is not None:
            return "cross-entropy"
        return "margin" if self.activations is None else "spread"


class Trace(NamedTuple):
    """A look inside one forward pass.

    Attributes:
        output: What the model returns for these images.
        features: The class capsules [B, J, D] (AR CapsNet's before their tanh), or the CNN's last
            hidden layer [B, F].
        couplings: One tensor for each routed layer. CapsNet: [iterations, B, H, W, channels, J],
            over the grid of primary capsules. AR CapsNet: [B, H, W, N, M], with H = W = 1 in the
            last layer. Empty for the CNN.
    """

    output: Output
    features: Tensor
    couplings: tuple[Tensor, ...]
