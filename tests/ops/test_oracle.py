"""Outputs and gradients against those of the papers' own code."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.kernels import relative_error

from torchcaps import nn, ops

ORACLE = Path(__file__).parents[1] / "oracle"
DYNAMIC = ["dynamic_plain", "dynamic_leaky_bias", "dynamic_one_iteration"]
ATTENTION = ["attention_stride1", "attention_stride2", "attention_full"]


def read(name, dtype):
    arrays = {
        key: torch.from_numpy(array) for key, array in np.load(ORACLE / f"{name}.npz").items()
    }
    return {key: a.to(dtype) if a.is_floating_point() else a for key, a in arrays.items()}


def assert_matches(arrays, out, leaves):
    assert {f"grad_{key}" for key in [*leaves, "out"]} == {k for k in arrays if "grad_" in k}
    grads = torch.autograd.grad(out, list(leaves.values()), arrays["grad_out"])
    results = {"out": out} | {f"grad_{key}": grad for key, grad in zip(leaves, grads, strict=True)}
    for key, result in results.items():
        assert relative_error(result, arrays[key]) <= 1e-5, key


def check_dynamic(name, backend, dtype=torch.float32):
    arrays = read(name, dtype)
    leaves = {key: arrays[key].requires_grad_() for key in ("u", "weight", "bias") if key in arrays}
    options = {"iterations": int(arrays["iterations"]), "leaky": bool(arrays["leaky"])}
    assert_matches(arrays, ops.dynamic_routing(**leaves, **options, backend=backend), leaves)


def check_attention(name, backend, dtype=torch.float32):
    arrays = read(name, dtype)
    M, N, D, K, *kernel = arrays["transform_weight"].shape
    if name == "attention_full":
        layer = nn.FullAttentionCapsules(M, K, N, D, map_size=kernel, backend=backend)
    else:
        layer = nn.ConvAttentionCapsules(M, K, N, D, stride=int(arrays["stride"]), backend=backend)
    leaves = {key.replace(".", "_"): value for key, value in layer.to(dtype).named_parameters()}
    for key, parameter in leaves.items():
        parameter.data.copy_(arrays[key])
    u = leaves["u"] = arrays["u"].requires_grad_()
    out = layer(u.permute(0, 3, 4, 1, 2))
    assert_matches(arrays, out if out.dim() == 3 else out.permute(0, 3, 4, 1, 2), leaves)


CASES = [(check_dynamic, name) for name in DYNAMIC] + [(check_attention, n) for n in ATTENTION]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("check", "name"), CASES)
def test_the_reference_matches_the_authors(check, name, dtype):
    check(name, "reference", dtype)


@pytest.mark.parametrize(("check", "name"), CASES)
def test_the_cpu_kernels_match_the_authors(each_build, check, name):
    check(name, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("self_attention", ops.self_attention_routing),
        ("self_routing", ops.self_routing),
        ("inverted_dot", ops.inverted_dot_routing),
        ("em", ops.em_routing),
    ],
)
def test_the_other_routings_match_their_authors(name, op, dtype):
    arrays = read(name, dtype)
    outputs = [key for key in ("out", "out_activation") if key in arrays]
    inputs = [key for key in arrays if f"grad_{key}" in arrays and key not in outputs]
    leaves = {key: arrays[key].requires_grad_() for key in inputs}
    options = {"iterations": int(arrays["iterations"])} if "iterations" in arrays else {}
    result = op(**leaves, **options)
    results = dict(zip(outputs, result if len(outputs) > 1 else [result], strict=True))
    directions = [arrays[f"grad_{key}"] for key in outputs]
    grads = torch.autograd.grad(list(results.values()), list(leaves.values()), directions)
    results |= {f"grad_{key}": grad for key, grad in zip(leaves, grads, strict=True)}
    for key, value in results.items():
        assert relative_error(value, arrays[key]) <= 1e-5, key
