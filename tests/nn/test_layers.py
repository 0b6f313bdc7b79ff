import pytest
import torch
from support.kernels import assert_parity
from torch.nn.utils import prune
from torch.testing import assert_close

from torchcaps import nn, ops
from torchcaps.nn.convolution import NormalisedConvolution
from torchcaps.nn.window import Window


def test_a_primary_capsule_is_made_of_channels_at_one_position():
    layer, features = nn.PrimaryCapsules(6, 4, 8, kernel_size=1, stride=1), torch.zeros(1, 6, 5, 7)
    features[0, :, 3, 2] = 1
    found = layer(features)[0].norm(dim=-1).nonzero().tolist()
    assert found == [[3, 2, channel] for channel in range(4)]


def test_three_routed_layers_fit_32_easy_samples_from_their_default_weights():
    labels = torch.arange(32) % 4
    u = ops.squash(torch.randn(4, 24, 8)[labels] / 3 + torch.randn(32, 24, 8) / 10)
    sizes = (24, 8, 16, 8), (16, 8, 12, 8), (12, 8, 4, 16)
    stack = torch.nn.Sequential(*(nn.DynamicCapsules(*size) for size in sizes))
    assert 0.1 < stack(u).norm(dim=2).mean() < 0.8
    optimizer = torch.optim.Adam(stack.parameters(), 0.01)
    for _ in range(60):
        optimizer.zero_grad()
        scores = stack(u).norm(dim=2)
        (loss := ops.margin_loss(scores, labels)).backward()
        optimizer.step()
    assert torch.equal(scores.argmax(1), labels) and loss < 0.02


def test_shared_matrices_take_any_number_of_positions():
    layer = nn.DynamicCapsules(12, 4, 3, 5, matrices=4)
    assert layer.weight.shape == (4, 3, 4, 5) and layer(torch.rand(2, 20, 4)).shape == (2, 3, 5)
    with pytest.raises(ValueError, match=r"expected shape \[B, 12, 4\], received \[2, 24, 4\]"):
        nn.DynamicCapsules(12, 4, 3, 5)(torch.rand(2, 24, 4))


@pytest.mark.parametrize("function", [torch.tanh, torch.relu])
def test_capsule_activation_has_one_matrix_for_each_channel(function):
    layer, s, residual = nn.CapsuleActivation(3, 4, function=function), *torch.randn(2, 5, 2, 3, 4)
    layer.bias.data.normal_()
    z = torch.einsum("ned,bpnd->bpne", layer.weight, s) + layer.bias
    assert_close(layer(s), function(z))
    assert_close(layer(s, residual), function(z + residual))


@pytest.mark.parametrize("activation", ["none", "tanh"])
@pytest.mark.parametrize("leading", [(), (0,), (5, 2)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_capsule_activations_product_is_its_convolution(activation, leading, dtype, tolerance):
    layer, s = nn.CapsuleActivation(3, 4), torch.randn(*leading, 4, 3).mT.to(dtype)
    layer.bias.data.normal_()
    inputs, grad, results = (s.requires_grad_(), *layer.parameters()), torch.randn_like(s), []
    for form in (layer._as_product, layer._as_convolution):
        out = form(s, activation)
        assert (out.shape, out.dtype, out.is_contiguous()) == (s.shape, dtype, True)
        results.append((out, *torch.autograd.grad(out, inputs, grad)))
    for result, expected in zip(*results, strict=True):
        assert (result - expected).float().norm() <= tolerance * expected.float().norm()


@pytest.mark.parametrize("device", ["meta", *["cuda"] * torch.cuda.is_available()])
def test_capsule_activation_is_no_convolution_off_the_cpu(device, monkeypatch):
    layer, s = nn.CapsuleActivation(3, 4), torch.randn(5, 3, 4)
    expected = layer(s)
    monkeypatch.delattr("torchcaps.nn.activation.convolve")
    out = layer.to(device)(s.to(device))
    assert_close(out, expected.to(device))


def test_the_residual_is_the_input_before_dropout():
    layer, u = (
        nn.ConvAttentionCapsules(2, 4, 2, 4, dropout=0.9, residual=True),
        torch.randn(3, 5, 5, 2, 4),
    )
    assert not torch.equal(layer(u), layer(u))
    assert torch.equal(layer.eval()(u), layer(u))
    layer.transform_weight.data.zero_()
    assert_close(layer.train()(u), u.tanh())


@pytest.mark.parametrize("size", [(9,), (6, 5), (4, 3, 5)])
def test_attention_layers_match_the_reference_over_one_two_and_three_axes(each_build, size):
    dims, halved = len(size), tuple((side + 1) // 2 for side in size)
    stack = torch.nn.Sequential(
        nn.PrimaryCapsules(3, 2, 5, kernel_size=3, stride=1, padding="same", dims=dims),
        nn.ConvAttentionCapsules(2, 5, 3, 6, stride=2, dropout=0.3, dims=dims),
        nn.ConvAttentionCapsules(3, 6, 3, 6, residual=True, dims=dims),
        nn.FullAttentionCapsules(3, 6, 4, 7, map_size=halved),
    )
    names = [name for name, _ in stack.named_parameters()]

    def on(backend):
        def run(x, *parameters):
            nn.set_backend(stack, backend)
            torch.manual_seed(2)
            return torch.func.functional_call(stack, dict(zip(names, parameters, strict=True)), x)

        return run

    assert on("cpu")(torch.randn(2, 3, *size), *stack.parameters()).shape == (2, 4, 7)
    assert_parity(on("cpu"), on("reference"), [torch.randn(2, 3, *size), *stack.parameters()])


def test_the_decoder_masks_each_sample_by_its_own_label():
    decoder, capsules, seen = nn.MaskedDecoder(3, 2, (1, 4, 4)), torch.rand(3, 3, 2) + 0.1, []
    decoder.layers[0].register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].view(3, 3, 2))
    )
    capsules[:, 1] *= 100
    several = torch.tensor([[1, 1, 0], [0, 0, 0], [1, 0, 1]])
    for classes in (torch.tensor([2, 0, 1]), None, several):
        decoder(capsules, classes)
    masks = torch.eye(3)[[2, 0, 1]], torch.eye(3)[[1, 1, 1]], several
    assert_close(seen, [capsules * mask.unsqueeze(2) for mask in masks])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.PrimaryCapsules(1, 2, 2)(torch.ones(1, 1, 8, 20)), r"at least \[9, 9\]"),
        (lambda: nn.PrimaryCapsules(1, 2, 2)(torch.ones(1, 3, 9, 9)), r"\[B, 1, H, W\]"),
        (lambda: nn.PrimaryCapsules(1, 2, 2, padding="full"), "padding: expected"),
        (lambda: nn.PrimaryCapsules(1, 2, 2, stride=(1, 1, 1)), "one number or 2"),
        (lambda: nn.DynamicCapsules(10, 2, 2, 2, matrices=3), "a divisor of 10"),
        (lambda: nn.ConvAttentionCapsules(2, 4, 2, 4, stride=2, residual=True), "keeps its input"),
        (lambda: nn.ConvAttentionCapsules(2, 4, 2, 4, dropout=1), "below 1"),
        (
            lambda: nn.FullAttentionCapsules(2, 4, 2, 4, map_size=[3])(torch.ones(1, 4, 2, 4)),
            "B, 3",
        ),
    ],
)
def test_a_wrong_size_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


@pytest.mark.parametrize("build", [nn.DynamicCapsules, nn.ConvDynamicCapsules])
def test_a_dynamic_layer_obeys_its_attributes_and_pruning(build):
    layer, u = build(2, 4, 3, 5, bias=True), torch.randn(2, 1, 1, 2, 4)
    holder = layer if build is nn.DynamicCapsules else layer.routing
    assert (holder.iterations, holder.leaky, holder.detach) == (3, False, False)
    holder.iterations, holder.leaky = 2, True
    for name in ("weight", "bias"):
        prune.identity(holder, name)
    holder.bias_orig.data.normal_()
    holder.weight_mask[:, 0] = 0
    matrices = (holder.weight_orig * holder.weight_mask).unflatten(0, (-1, 2))
    options = {"iterations": 2, "leaky": True, "bias": holder.bias_orig}
    expected = ops.dynamic_routing(u[:, 0, 0], matrices[len(matrices) // 2], **options)
    assert_close(layer(u).view(2, 3, 5), expected)


@pytest.mark.parametrize("build", [nn.DynamicCapsules, nn.ConvDynamicCapsules])
def test_a_reset_dynamic_layer_is_a_fresh_one(build):
    used = build(2, 4, 3, 5, bias=True)
    for parameter in used.parameters():
        parameter.data.fill_(1)
    torch.manual_seed(1)
    used.reset_parameters()
    torch.manual_seed(1)
    assert_close(used.state_dict(), build(2, 4, 3, 5, bias=True).state_dict(), rtol=0, atol=0)


def test_dynamic_routing_sees_autocast_so_that_a_gpu_uses_tensor_cores(monkeypatch):
    route, seen = ops.dynamic._on_backend, []
    monkeypatch.setattr(ops.dynamic, "_on_backend", lambda *a: seen.append(a[-2]) or route(*a))
    layer, u = nn.DynamicCapsules(2, 4, 3, 5), torch.randn(2, 2, 4)
    with torch.autocast("cpu"):
        layer(u)
    layer(u)
    assert seen == [True, False]


def test_the_papers_layers_run_on_the_meta_device():
    with torch.device("meta"):
        model = torch.nn.Sequential(
            NormalisedConvolution(1, 3, Window.of(2, 3, 1, "same")),
            nn.PrimaryCapsules(3, 2, 4, kernel_size=3),
            nn.ConvAttentionCapsules(2, 4, 2, 4, dropout=0.5),
            nn.ConvDynamicCapsules(2, 4, 2, 4),
            nn.DynamicCapsules(18, 4, 3, 4),
        )
        capsules, labels = model(torch.rand(2, 1, 7, 7)), torch.tensor([0, 1])
        scores = nn.CapsuleHead(4, 3)(capsules).norm(dim=2)
        loss = ops.margin_loss(scores, labels) + ops.spread_loss(scores, labels)
        (loss + nn.MaskedDecoder(3, 4, (1, 7, 7))(capsules).sum()).backward()
    assert all(parameter.grad.is_meta for parameter in model.parameters())
