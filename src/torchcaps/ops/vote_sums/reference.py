"""The two sums that the dense routings are made of, in plain PyTorch."""

from torch import Tensor

from torchcaps.ops import votes


class VoteSums:
    """Sums over vote[i,j] = u[i] · weight[i mod T, j]."""

    def __init__(self, u: Tensor, weight: Tensor) -> None:
        self.u, self.weight = u, weight

    def weighted(self, c: Tensor) -> Tensor:
        """Σ_i c[i,j] · vote[i,j], as [B, J, D], for c [B, I, J]."""
        return votes.sum_votes(c, self.u, self.weight)

    def agreement(self, v: Tensor) -> Tensor:
        """vote[i,j] · v[j], as [B, I, J], for v [B, J, D]."""
        return votes.agreement(self.u, self.weight, v)


class DeviationSums:
    """The same sums over (vote[i,j] − centre[j])², for centre [B, J, D]."""

    def __init__(self, u: Tensor, weight: Tensor, centre: Tensor) -> None:
        self.squares = (votes.compute_votes(u, weight) - centre.unsqueeze(1)).square()

    def weighted(self, c: Tensor) -> Tensor:
        return (c.unsqueeze(3) * self.squares).sum(1)

    def agreement(self, v: Tensor) -> Tensor:
        return (self.squares * v.unsqueeze(1)).sum(3)
