import copy

import pytest
import torch
from support.kernels import TOLERANCE, relative_error, with_gradients

from torchcaps.ops.normalisation import batch_norm_relu


def run(norm, x, backend):
    y, grad_x = with_gradients(lambda leaf: batch_norm_relu(leaf, norm, backend=backend), [x])
    weighting = torch.linspace(-1, 2, y.numel()).view(y.shape).to(y.dtype)
    (batch_norm_relu(x, norm, backend=backend) * weighting).sum().backward()
    return y, grad_x, norm.weight.grad, norm.bias.grad, norm.running_mean, norm.running_var


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shape", [(5, 3, 1, 1), (9, 37, 11, 13), (4, 64, 8, 8)], ids=str)
def test_matches_torch_and_its_running_statistics(each_build, shape, training, dtype):
    norm = torch.nn.BatchNorm2d(shape[1], momentum=0.3).train(training)
    for tensor in (norm.weight, norm.bias, norm.running_mean):
        tensor.data.normal_()
    norm.running_var.uniform_(0.5, 2)
    slow, x = copy.deepcopy(norm).double(), (torch.randn(shape) * 2 + 1).to(dtype)
    pairs = zip(run(norm, x, "cpu"), run(slow, x.double(), "reference"), strict=True)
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
