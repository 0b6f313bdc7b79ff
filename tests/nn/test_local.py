import itertools

import pytest
import torch
from torch.testing import assert_close

from torchcaps import nn, ops


def window_by_window(layer, u, before, positions, mask):
    """Routes only the capsules that lie in each window, with their own matrices."""
    kernel, stride, routing = layer.window.kernel, layer.window.stride, layer.routing
    matrices = routing.weight.unflatten(0, (*kernel, u.shape[-2]))
    options = {"bias": routing.bias, "leaky": routing.leaky, "backend": "reference"}
    outputs = []
    for sample, *position in itertools.product(*map(range, (len(u), *positions))):
        capsules, weights = [u.new_empty(0, u.shape[-1])], []
        for tap in itertools.product(*map(range, kernel)):
            at = tuple(
                p * s + t - b for p, s, t, b in zip(position, stride, tap, before, strict=True)
            )
            inside = all(0 <= x < size for x, size in zip(at, u.shape[1:-2], strict=True))
            if inside and mask[sample][at]:
                capsules.append(u[sample][at])
                weights.append(matrices[tap])
        outputs.append(
            ops.dynamic_routing(torch.cat(capsules)[None], torch.cat(weights), **options)
        )
    return torch.cat(outputs).unflatten(0, (len(u), *positions))


@pytest.mark.parametrize(
    ("size", "options", "before", "positions"),
    [
        ((6,), {"kernel_size": 4, "bias": True}, (1,), (6,)),
        ((5, 4), {"stride": 2, "leaky": True}, (1, 0), (3, 2)),
        ((4, 5), {"kernel_size": (2, 3), "stride": (1, 2), "padding": "valid"}, (0, 0), (3, 2)),
        ((2, 3, 2), {"kernel_size": (3, 2, 2), "padding": (1, 0, 0)}, (1, 0, 0), (2, 2, 1)),
    ],
)
def test_each_window_is_routed_on_its_own(size, options, before, positions):
    layer = nn.ConvDynamicCapsules(2, 3, 4, 5, dims=len(size), **options)
    if layer.routing.bias is not None:
        torch.nn.init.normal_(layer.routing.bias, std=0.3)
    u = ops.squash(torch.randn(2, *size, 2, 3)).requires_grad_()
    mask = torch.ones(2, *size, dtype=torch.bool)
    mask[1].view(-1)[1] = False
    out = layer(torch.where(mask[..., None, None], u, torch.nan), mask)
    expected = window_by_window(layer, u, before, positions, mask)
    assert layer.output_size(size) == positions
    assert_close(out, expected, rtol=1e-5, atol=1e-5)
    direction, inputs = torch.randn_like(out), (u, *layer.parameters())
    gradients = [torch.autograd.grad(result, inputs, direction) for result in (out, expected)]
    assert_close(*gradients, rtol=1e-5, atol=1e-5)


def test_only_real_places_have_couplings():
    layer, u = nn.ConvDynamicCapsules(2, 3, 4, 5, dims=1), torch.randn(1, 4, 2, 3)
    mask = torch.tensor([[True, True, True, False]])
    out, couplings = layer(u, mask, return_couplings=True)
    assert_close(out, layer(u, mask))
    assert couplings.shape == (3, 1, 4, 3, 2, 4)
    real = torch.tensor([[0.0, 1, 1], [1, 1, 1], [1, 1, 0], [1, 0, 0]])
    assert_close(couplings.sum(-1), real[:, :, None].expand(3, 1, 4, 3, 2))


def test_the_named_back_end_reaches_the_routing():
    layer, u = nn.ConvDynamicCapsules(2, 3, 4, 5), torch.randn(1, 3, 3, 2, 3).double()
    nn.set_backend(layer.double(), "cpu")
    with pytest.raises(RuntimeError, match="cpu back end"):
        layer(u)


@pytest.mark.parametrize(("channels", "size", "iterations"), [(4, 16, 3), (32, 8, 3), (8, 8, 1)])
def test_fresh_layers_keep_capsules_a_little_under_half_long(channels, size, iterations):
    layer = nn.ConvDynamicCapsules(8, 8, channels, size, padding="valid", iterations=iterations)
    u = torch.nn.functional.normalize(torch.randn(4, 4, 4, 8, 8), dim=-1) / 2
    assert layer(u).norm(dim=-1).mean().item() == pytest.approx(0.4, abs=0.1)


def test_a_stack_of_three_fits_easy_samples():
    model = torch.nn.Sequential(
        nn.ConvDynamicCapsules(4, 8, 4, 8, dims=1),
        nn.ConvDynamicCapsules(4, 8, 4, 8, dims=1, stride=2),
        nn.ConvDynamicCapsules(4, 8, 4, 8, dims=1, kernel_size=2, padding="valid"),
    )
    labels = torch.arange(32) % 4
    u = ops.squash((torch.randn(4, 4, 4, 8)[labels] + torch.randn(32, 4, 4, 8) / 2) / 3)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(40):
        scores = model(u)[:, 0].norm(dim=-1)
        optimizer.zero_grad()
        ops.margin_loss(scores, labels).backward()
        optimizer.step()
    assert torch.equal(scores.argmax(1), labels)
    assert scores.gather(1, labels[:, None]).min() > 0.6


def test_an_empty_batch():
    layer = nn.ConvDynamicCapsules(2, 3, 4, 5)
    out, couplings = layer(torch.zeros(0, 3, 3, 2, 3), return_couplings=True)
    assert (out.shape, couplings.shape) == ((0, 3, 3, 4, 5), (3, 0, 3, 3, 3, 3, 2, 4))


def test_bad_input_is_named():
    layer = nn.ConvDynamicCapsules(2, 3, 4, 5, padding="valid")
    with pytest.raises(ValueError, match=r"expected shape \[B, H, W, 2, 3\]"):
        layer(torch.zeros(1, 4, 2, 3))
    with pytest.raises(ValueError, match=r"at least \[3, 3\]"):
        layer(torch.zeros(1, 2, 4, 2, 3))
    with pytest.raises(ValueError, match=r"mask: expected shape \[1, 4, 4\]"):
        layer(torch.zeros(1, 4, 4, 2, 3), torch.ones(1, 4, dtype=torch.bool))
    with pytest.raises(ValueError, match="out_channels"):
        nn.ConvDynamicCapsules(2, 3, 0, 5)
