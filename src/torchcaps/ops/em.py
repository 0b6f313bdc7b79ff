"""EM routing: Hinton, Sabour and Frosst, "Matrix Capsules with EM Routing" (ICLR 2018).

The constants are those of Gritzman's implementation (arXiv 1907.00652).
"""

import torch
from torch import Tensor

from torchcaps.ops import votes
from torchcaps.ops.backends import Backend
from torchcaps.ops.checks import check_counts
from torchcaps.ops.precision import result_dtype, without_autocast
from torchcaps.ops.vote_sums import deviation_sums, vote_sums

_EPSILON = 1e-9


def em_routing(
    u: Tensor,
    weight: Tensor,
    *,
    activation: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int = 3,
    mask: Tensor | None = None,
    backend: Backend = "auto",
) -> tuple[Tensor, Tensor]:
    """Fits a Gaussian to each output's votes. Returns poses and activations.

        c = 1 / J
        for t = 1 … iterations:
            m[j]            = Σ_i c[i,j] · activation[i]
            pose[j], var[j] = the votes' mean and variance, weighted by c[i,j] · activation[i]
            cost[j]         = (100 · J / I) · m[j] · Σ_d (beta_u[j] + ½ ln var[j,d])
            a[j]            = sigmoid(0.01 · (1 − 0.95^t) · (beta_a[j] − cost[j]))
            c[i,:]          = softmax over j of ln a[:] + ln Normal(vote[i,:]; pose[:], var[:])

    Args:
        u: Input poses [B, I, K].
        weight: [T, J, K, D] with T dividing I: vote[i,j] = u[i] · weight[i mod T, j].
        activation: [B, I] in 0..1.
        beta_u: [J].
        beta_a: [J].
        iterations: How many times the poses are computed; the first couplings are uniform.
        mask: Boolean [B, I], false for padding, which does not count towards I.
        backend: "auto", "reference" or "cpu".

    Examples:
        >>> u, weight = torch.randn(1, 3, 4), torch.randn(3, 2, 4, 8)
        >>> betas = {"beta_u": torch.zeros(2), "beta_a": torch.zeros(2)}
        >>> poses, activations = em_routing(u, weight, activation=torch.rand(1, 3), **betas)
        >>> poses.shape, activations.shape
        (torch.Size([1, 2, 8]), torch.Size([1, 2]))
    """
    return route(u, weight, activation, beta_u, beta_a, iterations, mask, backend)[:2]


def route(
    u: Tensor,
    weight: Tensor,
    activation: Tensor,
    beta_u: Tensor,
    beta_a: Tensor,
    iterations: int,
    mask: Tensor | None,
    backend: Backend,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the poses, the activations and the couplings [iterations, B, I, J]."""
    check_counts(iterations=iterations)
    x, weight = votes.routing_inputs(u, weight, mask)
    (_, J, _, D), dtype = weight.shape, result_dtype(u)
    beta_u = votes.checked("beta_u", beta_u, (J,), u)
    beta_a = votes.checked("beta_a", beta_a, (J,), u)
    a_in = votes.input_weights(activation, u, mask)
    I = votes.input_weights(None, u, mask).sum(1).clamp(min=1)
    couplings = [x.new_full((*x.shape[:2], J), 1 / J)]
    with without_autocast(u):
        sums = vote_sums(x, weight, backend)
        for t in range(1, iterations + 1):
            w = couplings[-1] * a_in
            m = w.sum(1)
            share = w / (m.unsqueeze(1) + _EPSILON)
            poses = sums.weighted(share)
            deviations = deviation_sums(x, weight, poses, backend)
            variance = deviations.weighted(share) + _EPSILON
            log_spread = variance.log().sum(2) / 2
            cost = 100 * J / I * m * (D * beta_u + log_spread)
            a = torch.sigmoid(0.01 * (1 - 0.95**t) * (beta_a - cost))
            if t < iterations:
                # The density's factor of 2π is the same for every output, so the softmax drops it.
                distance = deviations.agreement(0.5 / variance)
                log_prior = (a + _EPSILON).log() - log_spread
                couplings.append((log_prior.unsqueeze(1) - distance).softmax(2))
    return poses.to(dtype), a.to(dtype), votes.masked(torch.stack(couplings), mask).to(dtype)
