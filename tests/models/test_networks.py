import pytest
import torch
from support.networks import narrow
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

from torchcaps import TorchcapsError, capsule_loss, create_model, ops, register_routing
from torchcaps.models import list_models
from torchcaps.models.loss import shrink
from torchcaps.nn import list_routings
from torchcaps.nn.routing.dynamic import DynamicRouting
from torchcaps.ops import squash

every_model = pytest.mark.parametrize("name", list_models())
capsule_models = pytest.mark.parametrize("name", ["capsnet", "ar-capsnet"])


def count(name, *arguments, **options):
    with torch.device("meta"):
        return sum(p.numel() for p in create_model(name, *arguments, **options).parameters())


def test_the_networks_have_the_papers_parameters():
    assert count("capsnet") == 8_215_568
    assert count("capsnet", decoder=False) == 6_804_224
    assert count("ar-capsnet") == 5_312_528
    assert count("ar-capsnet", (1, 40, 40), capsule_size=16) == 3_500_832
    assert count("ar-capsnet", (3, 32, 32), depth=4) == 9_566_336
    assert count("efficient-capsnet", decoder=False) == 161_824
    assert count("efficient-capsnet") == 161_824 + 1_411_344
    assert count("efficient-capsnet", (1, 36, 36), decoder=False) == 154_656
    assert count("efficient-capsnet", (1, 36, 36)) == 154_656 + 1_936_144


def test_the_small_network_stays_small():
    assert count("ar-capsnet-small", decoder=False) == 432_384
    assert count("ar-capsnet-small", (3, 224, 224), decoder=False) < 600_000
    assert count("ar-capsnet-small", (1, 28, 280), 100, decoder=False) < 13_000_000


@pytest.mark.parametrize("shape", [(1, 28, 28), (1, 36, 36), (3, 224, 224), (2, 500)])
def test_the_small_capsnet_and_its_control_have_one_encoder(shape):
    capsules, control = (create_model(name, shape) for name in ("capsnet-small", "cnn-small"))
    control.stages.load_state_dict(capsules.stem.state_dict())
    images = torch.rand(2, *shape)
    assert torch.equal(control.stages(images), capsules.stem(images))
    assert count("capsnet-small", shape, decoder=False) < 1_000_000


def test_sharpness_multiplies_the_routing_logits_and_nothing_else():
    sharp, images = narrow("capsnet-small", sharpness=20.0, iterations=2), torch.rand(2, 1, 28, 28)
    u = sharp.primary(sharp.stem(images)).flatten(1, -2)
    votes = torch.einsum("bik,ijkd->bijd", u, sharp.classes.weight)
    couplings = (20 * votes * squash(votes.sum(1, keepdim=True) / 10)).sum(3).softmax(2)
    assert_close(sharp(images).capsules, squash((couplings[..., None] * votes).sum(1)))


@capsule_models
@pytest.mark.parametrize("shape", [(1, 28, 28), (1, 36, 36), (1, 40, 40), (3, 24, 24), (3, 32, 32)])
def test_nothing_is_adapted_on_the_papers_inputs(name, shape):
    with torch.device("meta"):
        assert create_model(name, shape).config.adaptations() == []


@every_model
def test_scores_depend_on_neither_the_batch_nor_earlier_calls(name):
    model, images = narrow(name).eval(), torch.rand(33, 1, 28, 28)
    if name == "capsnet":
        model.classes.weight.data.normal_(std=50)
        assert model.trace(images).couplings[0][-1].amax(-1).mean() > 0.3
    alone, _, again = (model(images[index, None]).scores for index in (7, 8, 7))
    assert torch.equal(alone, again)
    assert_close(model(images).scores[7:8], alone)


@every_model
@pytest.mark.parametrize("batch", [0, 2])
def test_blank_images_and_empty_batches_give_finite_gradients(name, batch):
    model, images, labels = narrow(name), torch.zeros(batch, 1, 28, 28), torch.arange(batch)
    capsule_loss(model(images, labels), images, labels).backward()
    assert all(parameter.grad.isfinite().all() for parameter in model.parameters())


@every_model
@pytest.mark.parametrize(
    "shape", [(3, 40, 24), (1, 16, 16), (2, 1, 5), (2, 70), (1, 3), (1, 6, 9, 7)]
)
def test_any_input_shape_works(name, shape):
    options = {"capsule_size": 12} if "caps" in name else {}
    model, images, labels = (
        narrow(name, shape, 7, **options),
        torch.rand(2, *shape),
        torch.arange(2),
    )
    out = model(images, labels)
    assert out.scores.shape == (2, 7) and capsule_loss(out, images, labels) > 0
    assert not options or out.capsules.shape == (2, 7, 12)
    assert model.decoder is None or out.reconstruction.shape == images.shape


def test_a_crop_and_a_mean_change_only_what_the_first_layer_sees():
    model = narrow("capsnet", (3, 32, 36), crop=4, input_mean=0.5)
    plain, images = narrow("capsnet", (3, 24, 28)), torch.rand(2, 3, 32, 36)
    plain.decoder = model.decoder
    plain.load_state_dict(model.state_dict())
    expected = plain(images[..., 4:28, 4:32] - 0.5).capsules
    out = model(images, torch.arange(2))
    assert_close(out.capsules, expected)
    assert_close(model.trace(images).output.capsules, expected)
    assert out.reconstruction.shape[2:] == model.config.reconstruction_size
    assert model.config.adaptations()[:2] == [
        "the network sees the middle 24×28 pixels",
        "0.5 is subtracted from every pixel",
    ]


def test_a_score_is_a_capsules_length():
    model, capsules = narrow("capsnet"), torch.zeros(2, 10, 16)
    capsules[0, 3, :2] = torch.tensor([0.57, 0.76])
    model.classes.register_forward_hook(lambda *_: capsules)
    scores = model(torch.rand(2, 1, 28, 28)).scores
    assert scores[0, 3].item() == pytest.approx(0.95) and scores.count_nonzero() == 1
    out = narrow("ar-capsnet")(torch.rand(2, 1, 28, 28))
    assert_close(out.scores, out.capsules.norm(dim=2) / 32**0.5)


@pytest.mark.parametrize(
    ("name", "growth"), [("capsnet", 0.392), ("efficient-capsnet", 0.392), ("ar-capsnet", 0.3)]
)
def test_a_reconstruction_off_by_one_everywhere(name, growth):
    images, labels = torch.rand(3, 1, 28, 28), torch.arange(3)
    out = narrow(name)(images)
    exact, off = (out._replace(reconstruction=images + error) for error in (0, 1))
    assert capsule_loss(exact, images, labels) == capsule_loss(out, images, labels)
    difference = capsule_loss(off, images, labels) - capsule_loss(exact, images, labels)
    assert difference.item() == pytest.approx(growth, rel=1e-5)
    overridden = capsule_loss(
        off, images, labels, m_plus=0, absent_weight=0, reconstruction_weight=1
    )
    assert overridden.item() == pytest.approx(784)


def test_the_cnns_loss_is_cross_entropy():
    images, labels = torch.rand(3, 1, 28, 28), torch.arange(3)
    out = narrow("cnn")(images, labels)
    assert out.capsules is None and out.reconstruction is None
    assert_close(capsule_loss(out, images, labels), -out.scores.diagonal().log().mean())
    out, present = narrow("cnn", multi_label=True)(images), torch.eye(10)[:3] + torch.eye(10)[5:8]
    expected = torch.nn.functional.binary_cross_entropy(out.scores, present) * 10
    assert_close(capsule_loss(out, images, present), expected)


@every_model
def test_the_loss_needs_only_outputs_gathered_from_several_devices(name):
    model, images, labels = narrow(name).eval(), torch.rand(5, 1, 28, 28), torch.arange(5)
    whole, parts = model(images, labels), map(model, images.split(3), labels.split(3))
    fields = zip(*parts, strict=True)
    gathered = type(whole)(*(None if pair[0] is None else torch.cat(pair) for pair in fields))
    gathered = tree_map_only(torch.Tensor, torch.Tensor.detach, gathered)
    assert_close(capsule_loss(gathered, images, labels), capsule_loss(whole, images, labels))


@capsule_models
def test_each_object_can_have_its_own_picture_and_target(name):
    model, images, objects = narrow(name), torch.rand(2, 1, 28, 28), torch.tensor([[4, 1], [0, 9]])
    out, labels = model(images, objects=objects), torch.eye(10)[objects].sum(1)
    assert_close(out.reconstruction[:, 1], model.decode(out.capsules, objects[:, 1]))
    plain = capsule_loss(out._replace(reconstruction=None), images, labels)
    assert capsule_loss(out, images, labels, targets=out.reconstruction) == plain
    with pytest.raises(ValueError, match=r"expected shape \[2, 2, 1, H, W\]"):
        capsule_loss(out, images, labels)


def test_the_target_shrinks_with_the_reconstruction():
    model, images = narrow("capsnet", reconstruction_size=(7, 14)), torch.rand(1, 1, 28, 28)
    out, labels = model(images), torch.tensor([0])
    small = out._replace(reconstruction=torch.nn.functional.avg_pool2d(images, (4, 2)))
    assert model.decode(out.capsules).shape == (1, 1, 7, 14)
    assert_close(capsule_loss(small, images, labels), capsule_loss(out, images, labels))


@capsule_models
def test_the_decoder_can_be_left_out(name):
    model = narrow(name, decoder=False)
    out = model(torch.rand(1, 1, 28, 28), torch.tensor([0]))
    assert out.reconstruction is None
    with pytest.raises(ValueError, match="no decoder"):
        model.decode(out.capsules)


@every_model
def test_a_trace_shows_the_same_forward_pass(name):
    model, images = narrow(name).eval(), torch.rand(2, 1, 28, 28)
    trace = model.trace(images)
    assert_close(trace.output.scores, model(images).scores)
    assert len(trace.couplings) == (3 if name.startswith("ar-") else bool(model.capsule_size))
    if name.startswith("ar-"):
        assert_close(trace.features.tanh(), trace.output.capsules)


def test_a_trace_obeys_the_hooks_of_the_last_layer_and_its_activation():
    model, images = narrow("ar-capsnet").eval(), torch.rand(2, 1, 28, 28)
    plain = model(images).capsules
    couplings = model.classes(model.forward_features(images), return_couplings=True)[1]
    model.classes.activation.register_forward_hook(lambda _, __, out: out * 2)
    model.classes.register_forward_hook(lambda _, __, out: out + 1)
    trace = model.trace(images)
    assert_close(trace.output.capsules, plain * 2 + 1)
    assert_close(trace.features.tanh(), plain)
    assert_close(trace.couplings[-1][:, 0, 0], couplings)


@pytest.mark.parametrize("name", ["cnn", "pooled-head"])
def test_without_capsules_a_trace_has_what_the_last_layer_reads(name):
    model = narrow(name).eval()
    trace = model.trace(torch.rand(2, 1, 28, 28))
    assert_close(model.classes(trace.features), trace.output.logits)


@every_model
def test_the_head_on_the_features_is_the_whole_network(name):
    model, images, labels = narrow(name).eval(), torch.rand(2, 1, 28, 28), torch.arange(2)
    features = model.forward_features(images)
    assert features.requires_grad
    assert_close(model.forward_head(features, labels), model(images, labels), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"bias": True, "iterations": 2, "shared": True}])
def test_a_copy_of_dynamic_routing_gives_the_same_capsnet(options):
    register_routing("copy")(type("Copy", (DynamicRouting,), {}))
    # So dark that any scaling of short capsules would show.
    images, labels, results = torch.rand(2, 1, 28, 28) / 10, torch.arange(2), []
    for routing in ("dynamic", "copy"):
        torch.manual_seed(1)
        model = narrow("capsnet", routing=routing, **options)
        out = model(images, labels)
        capsule_loss(out, images, labels).backward()
        results.append([out, *((weight, weight.grad) for weight in model.parameters())])
    assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("routing", ["dynamic", "class-attention"])
def test_capsnets_capsules_start_away_from_zero_whether_votes_are_summed_or_averaged(routing):
    scores = narrow("capsnet", routing=routing, channels=32)(torch.rand(4, 1, 28, 28)).scores
    assert 1e-5 < scores.mean() < 0.9


@every_model
def test_bytes_and_other_shapes_are_named(name):
    with pytest.raises(TypeError, match="divide by 255"):
        narrow(name)(torch.zeros(1, 1, 28, 28, dtype=torch.uint8))
    with pytest.raises(ValueError, match=r"\[B, 1, 28, 28\], received \[1, 28, 28\]"):
        narrow(name)(torch.zeros(1, 28, 28))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("capsule", {}, "unknown model 'capsule': expected one of capsnet"),
        ("capsnet", {"depth": 2}, "capsnet has no option 'depth'"),
        ("capsnet", {"iterations": 0}, "iterations: expected a whole number that is at least 1"),
        ("capsnet", {"leaky": "no"}, "leaky: expected true or false, received 'no'"),
        ("capsnet", {"crop": 14}, "crop: 14 at each edge leaves nothing of 28×28"),
        ("capsnet", {"input_shape": (28,)}, "input_shape: expected the channels and 1, 2 or 3"),
        ("capsnet", {"routing": "nothing"}, "unknown routing 'nothing'"),
        ("capsnet", {"routing": "em", "leaky": True}, "'em' has no option 'leaky'"),
        ("capsnet", {"routing": "self-routing", "iterations": 3}, "has no option 'iterations'"),
        ("capsnet", {"channels": 100_000}, "with channels=100000 it would have more than"),
        ("capsnet", {"stem_channels": 10**18}, "with stem_channels=1000000000000000000 it"),
        ("capsnet", {"stem_padding": (10**6, 10**6)}, r"with stem_padding=\(1000000, 1000000\)"),
        ("capsnet", {"iterations": 10**6}, "iterations: expected .* at most 1000"),
        ("ar-capsnet", {"depth": 10**6}, "with depth=1000000 it would have more than"),
        ("cnn", {"hidden": 10**30}, "with hidden=10+ it would have more"),
        ("ar-capsnet", {"dropout": 1.5}, "dropout: expected at least 0 and below 1"),
    ],
)
def test_a_wrong_option_is_named(name, options, message):
    with pytest.raises(TorchcapsError, match=message):
        create_model(name, **options)


@pytest.mark.parametrize("size", [(7, 14), (5, 11), (28, 3), (30, 28)])
def test_shrinking_is_adaptive_average_pooling(size):
    images = torch.rand(2, 3, 28, 28)
    assert_close(shrink(images, size), torch.nn.functional.adaptive_avg_pool2d(images, size))


@pytest.mark.parametrize("routing", list_routings())
def test_capsnet_takes_each_routing_with_its_papers_loss(routing):
    model = narrow("capsnet", routing=routing)
    images, labels = torch.rand(3, 1, 28, 28), torch.arange(3)
    out = model(images)
    expected = {
        "self-routing": lambda: -out.scores.diagonal().log().mean(),
        "inverted-dot": lambda: -out.scores.diagonal().log().mean(),
        "em": lambda: ops.spread_loss(out.scores, labels, 0.9),
    }.get(routing, lambda: ops.margin_loss(out.scores, labels))()
    assert_close(capsule_loss(out, images, labels), expected)
    assert capsule_loss(model(images, labels), images, labels) > expected
    losses = {"self-routing": "cross-entropy", "inverted-dot": "cross-entropy", "em": "spread"}
    assert model.loss == losses.get(routing, "margin")
    assert model.trace(images).couplings[0].shape[1:] == (3, 6, 6, 2, 10)
    assert model.config.iterations == {"dynamic": 3, "em": 3, "inverted-dot": 2}.get(routing)


def test_a_decoder_can_draw_a_signal_below_zero():
    model = narrow("capsnet", (1, 40))
    assert model.decode(torch.randn(2, 10, 16)).min() < 0
