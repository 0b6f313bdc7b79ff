import pytest
import torch
from support.kernels import relative_error
from support.networks import narrow

from torchcaps.training.muon import Muon, orthogonalised
from torchcaps.training.optimization import make_optimizers
from torchcaps.training.recipe import Recipe


def newton_schulz(matrices):
    x = matrices.double() / matrices.double().norm(dim=(1, 2), keepdim=True)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x


@pytest.mark.parametrize("shape", [(1, 32, 200), (6, 5, 9), (2, 40, 7), (3, 1, 4)])
@pytest.mark.parametrize("size", [1e-9, 1.0, 1e9])
def test_the_short_form_is_the_published_iteration(shape, size):
    matrices = torch.randn(shape, dtype=torch.float64) * size
    assert relative_error(orthogonalised(matrices), newton_schulz(matrices)) <= 1e-10
    assert relative_error(orthogonalised(matrices.float()), newton_schulz(matrices)) <= 1e-4


def test_a_gradient_of_low_rank_or_of_zeros_gives_no_larger_step():
    of_rank_one = torch.randn(4, 96, 1) @ torch.randn(4, 1, 1600)
    assert torch.linalg.matrix_norm(orthogonalised(of_rank_one), 2).max() < 1.3
    assert not orthogonalised(torch.zeros(1, 3, 5)).any()


def test_each_kernel_of_a_stack_moves_as_under_torchs_muon():
    start = torch.randn(2, 3, 8, 4, 3, 3)
    stack = torch.nn.Parameter(start.clone())
    matrices = [torch.nn.Parameter(each.clone()) for each in start.reshape(6, 8, 36)]
    ours = Muon([(stack, 2)], 0.1, 0.9, 0.05)
    theirs = torch.optim.Muon(matrices, 0.1, 0.05, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        stack.grad = torch.randn_like(stack)
        for matrix, grad in zip(matrices, stack.grad.reshape(6, 8, 36), strict=True):
            matrix.grad = grad.clone()
        ours.step()
        theirs.step()
    expected = torch.stack(matrices).reshape(start.shape)
    assert relative_error(stack - start, expected - start) <= 2e-2  # torch's is in bfloat16.


def test_muon_takes_the_kernels_and_adamw_the_rest():
    model = narrow("ar-capsnet-small", depth=0)
    names = {parameter: name for name, parameter in model.named_parameters()}
    rest, kernels = (
        [names[parameter] for group in optimizer.param_groups for parameter in group["params"]]
        for optimizer in make_optimizers(model, Recipe(optimizer="muon"))
    )
    assert kernels == [
        *(f"stem.{index}.convolution.weight" for index in range(3)),
        "primary.convolution.weight",
        "classes.transform_weight",
    ]
    assert sorted(rest + kernels) == sorted(names.values())
