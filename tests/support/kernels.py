"""Comparing a fast path with its reference."""

import torch

TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2e-2}


def relative_error(result, expected):
    """The norm of the error over the norm; NaN if the result holds any."""
    assert result.shape == expected.shape
    result, expected = result.detach().double(), expected.detach().double()
    return ((result - expected).norm() / expected.norm().clamp_min(1e-30)).item()


def with_gradients(function, inputs):
    """A function's outputs, then each input's gradient for the same random weighting of them."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    outputs = function(*leaves)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(out.shape, generator=generator).bfloat16() for out in outputs]
    total = sum(
        (out * weight.to(out.dtype)).sum() for out, weight in zip(outputs, weights, strict=True)
    )
    return [*outputs, *torch.autograd.grad(total, leaves)]


def assert_parity(fast, reference, inputs, tolerance=1e-5):
    """Checks outputs and all gradients against the reference in float64."""
    expected = with_gradients(reference, [tensor.double() for tensor in inputs])
    results = with_gradients(fast, inputs)
    errors = [relative_error(*pair) for pair in zip(results, expected, strict=True)]
    assert all(error <= tolerance for error in errors), errors
