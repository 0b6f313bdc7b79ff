import copy
from functools import partial

import pytest
import torch
from support.kernels import TOLERANCE, assert_parity, relative_error, with_gradients
from torch.nn.utils import parametrize, prune

from torchcaps.nn.convolution import NormalisedConvolution
from torchcaps.nn.window import Window
from torchcaps.ops.normalisation import batch_norm

batch_norm_relu = partial(batch_norm, relu=True)


def run(norm, x, relu, backend):
    normalise = partial(batch_norm, norm=norm, relu=relu, backend=backend)
    y, grad_x = with_gradients(normalise, [x])
    weighting = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype)
    (normalise(x) * weighting).sum().backward()
    return y, grad_x, norm.weight.grad, norm.bias.grad, norm.running_mean, norm.running_var


@pytest.mark.parametrize("relu", [True, False])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(5, 3, 1, 1), (9, 37, 11, 13), (4, 64, 8, 8)], ids=str)
def test_matches_torch_and_its_running_statistics(each_build, shape, training, dtype, relu):
    norm = torch.nn.BatchNorm2d(shape[1], momentum=0.3).train(training)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    slow, x = copy.deepcopy(norm).double(), (torch.randn(shape) * 2 + 1).to(dtype)
    pairs = zip(run(norm, x, relu, "cpu"), run(slow, x.double(), relu, "reference"), strict=True)
    errors = [relative_error(*pair) for pair in pairs]
    assert all(error <= TOLERANCE[dtype] for error in errors), errors
    assert norm.num_batches_tracked == slow.num_batches_tracked


def test_a_large_mean_does_not_spoil_the_variance(each_build):
    norm, x = torch.nn.BatchNorm2d(2, momentum=1), torch.randn(50, 2, 20, 20) + 1000
    batch_norm_relu(x, norm, backend="cpu")
    assert relative_error(norm.running_var, x.double().var((0, 2, 3))) <= 1e-5


def test_a_replaced_norm_runs_itself():
    x, norm = torch.randn(2, 4, 3, 3), torch.nn.GroupNorm(2, 4)
    assert torch.equal(batch_norm_relu(x, norm), norm(x).relu())


@pytest.mark.parametrize("size", [(7,), (4, 5), (3, 2, 4)])
def test_a_normalised_convolution_has_its_windows_axes(each_build, size):
    layer = NormalisedConvolution(2, 5, Window.of(len(size), 3, 1, "same"))
    x, slow = torch.randn(3, 2, *size), copy.deepcopy(layer).double()
    assert_parity(layer, slow, [x])
    assert relative_error(layer.norm.running_var, slow.norm.running_var) <= 1e-5


@pytest.mark.parametrize(
    "register",
    [
        torch.nn.Module.register_forward_hook,
        torch.nn.Module.register_forward_pre_hook,
        torch.nn.Module.register_full_backward_hook,
        torch.nn.Module.register_full_backward_pre_hook,
        lambda _, hook: torch.nn.modules.module.register_module_forward_hook(hook),
    ],
)
def test_a_norms_hooks_run(register):
    norm, seen = torch.nn.BatchNorm2d(2), []
    with register(norm, lambda module, *_: seen.append(module)):
        batch_norm_relu(torch.randn(2, 2, 3, 3, requires_grad=True), norm).sum().backward()
    assert seen == [norm]


def test_a_pruned_or_parametrised_norm_follows_its_original_weight():
    pruned = prune.identity(torch.nn.BatchNorm2d(2), "weight")
    wrapped = parametrize.register_parametrization(
        torch.nn.BatchNorm2d(2), "weight", torch.nn.Tanh()
    )
    pruned.weight_orig.data.zero_()
    wrapped.parametrizations.weight.original.data.zero_()
    assert not any(batch_norm_relu(torch.randn(2, 2, 3, 3), n).any() for n in (pruned, wrapped))
