import logging

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from support.analysis import Apply, linear, noise, own, stacked, tiny
from torch.nn import Conv2d, Sequential

from torchcaps import TorchcapsError, nn, ops
from torchcaps.analysis import evidence, trace_evidence

SHAPE = (1, 28, 32)


def scores_of(model, images):
    with torch.no_grad():
        return model(images).scores


@pytest.mark.parametrize("routing", ["dynamic", "class-attention", "self-attention"])
@pytest.mark.parametrize("shape", [(2, 60), SHAPE, (1, 14, 16, 14)])
def test_votes_sum_to_the_score(routing, shape):
    model, images = tiny("capsnet", shape, routing=routing), noise(3, shape)
    model.primary.convolution.weight.data *= 30
    scores, classes = scores_of(model, images), torch.tensor([2, 0, 1])
    for given, expected in ((None, scores.amax(1)), (classes, scores[range(3), classes])):
        maps = evidence(model, images, given)
        assert maps.shape == (3, *model.config.grid())
        assert_allclose(maps.reshape(3, -1).sum(1), expected, rtol=1e-5)


@torch.no_grad()
def test_each_place_gets_its_own_votes():
    model, images = tiny("capsnet", SHAPE), noise(1, SHAPE)
    model.classes.weight *= 300
    u = model.forward_features(images)[0]
    votes = torch.einsum("ik,ikd->id", u.flatten(0, 2), model.classes.weight[:, 1])
    weighted = model.trace(images).couplings[0][-1, 0, ..., 1].reshape(-1, 1) * votes
    s = weighted.sum(0)
    expected = (weighted @ s * ops.squash(s).norm() / s.dot(s)).view(u.shape[:3]).sum(2)
    assert_allclose(evidence(model, images, torch.tensor([1]))[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("after", "method"),
    [
        (lambda v: v, "votes"),
        (ops.squash, "gradient × input"),
        (lambda v: v.roll(1, 1), "gradient × input"),
        (lambda v: v * 0.99, "gradient × input"),
        (lambda v: v.norm(dim=2), "votes"),
        (lambda v: 8 * v.norm(dim=2) - 1, "gradient × input"),
    ],
)
def test_votes_count_only_if_routing_is_the_last_step(after, method):
    model = own(lambda shape, classes: stacked(shape, classes).append(Apply(after)))
    found = trace_evidence(model, noise(2))
    assert found.method == method
    assert found.maps.shape[1:] == ((3, 3) if method == "votes" else (16, 16))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("ar-capsnet", {}),
        ("efficient-capsnet", {}),
        ("capsnet", {"bias": True}),
        ("capsnet", {"routing": "em"}),
        ("capsnet", {"routing": "inverted-dot"}),
        ("capsnet", {"routing": "self-routing"}),
        ("cnn", {}),
    ],
)
def test_other_models_get_gradient_times_input_and_say_so(name, options, caplog):
    model, images = tiny(name, (3, 16, 16), **options), noise(2, (3, 16, 16)).requires_grad_()
    for parameter in model.parameters():  # Self-Routing starts with scores that are constant.
        parameter.data += 0.1 * torch.randn_like(parameter)
    out = model(images)
    best = out.scores.amax(1)
    target = best if out.logits is None else best.logit()
    expected = (torch.autograd.grad(target.sum(), images)[0] * images).sum(1).detach()
    with caplog.at_level(logging.INFO, "torchcaps"), torch.inference_mode():
        maps = evidence(model, images.clone())
    assert np.linalg.norm(maps - expected.numpy()) < 1e-3 * expected.norm()
    assert "gradient × input" in caplog.text
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_saturated_softmax_still_has_evidence():
    model, images = own(linear, classes=2), noise(1)
    layer = model.network[1]
    layer.bias.data[0] = 200
    expected = (layer.weight[0] - layer.weight[1]).detach().view(16, 16) * images[0, 0]
    assert_allclose(evidence(model, images)[0], expected, atol=1e-6)


def test_the_evidence_layer_may_be_frozen():
    def build(shape, classes):
        frozen = Sequential(Conv2d(1, 2, 4, 4), Apply(torch.Tensor.detach))
        return Sequential(frozen, *linear((2, 4, 4), classes))

    model, images = own(build), noise(1)
    with pytest.raises(TorchcapsError, match="no gradient"):
        evidence(model, images)
    model.evidence_layer, model.multi_label = "network.0", True
    terms = model.network[0](images)[0] * model.network[2].weight[1].detach().view(2, 4, 4)
    found = trace_evidence(model, images, torch.tensor([1]))
    assert_allclose(found.maps[0], terms.sum(0), atol=1e-6)
    assert found.extent == ((0, 16), (0, 16))


@pytest.mark.parametrize(
    ("options", "extent"),
    [
        ({}, ((7.5, 19.5), (7.5, 23.5))),  # A capsule sees 17 pixels, and the next 2 further on.
        ({"crop": 2}, ((9.5, 17.5), (9.5, 21.5))),
        ({"stem_padding": (4, 0)}, ((3.5, 23.5), (7.5, 23.5))),
    ],
)
def test_the_grid_lies_where_its_capsules_look(options, extent):
    model = tiny("capsnet", SHAPE, stem_channels=8, **options)
    assert trace_evidence(model, noise(1, SHAPE)).extent == extent


def test_a_head_behind_padded_layers_covers_the_image():
    def build(shape, classes):
        return Sequential(Conv2d(1, 5, 4, 2, 1), nn.CapsuleHead(5, classes, routing="dynamic"))

    found = trace_evidence(own(build), noise(1))
    assert (found.method, found.extent) == ("votes", ((0, 16), (0, 16)))


def test_bad_classes_are_refused():
    for classes in ([3], [0, 1], [-1]):
        with pytest.raises((TorchcapsError, ValueError), match="classes"):
            evidence(tiny("capsnet"), noise(1), torch.tensor(classes))


def test_a_users_network_may_name_its_evidence_layer():
    def build(shape, classes):
        layers = torch.nn.Conv2d(1, 2, 4, 4), torch.nn.Flatten(), torch.nn.Linear(32, classes)
        network = torch.nn.Sequential(*layers)
        network.evidence_layer = "0"
        return network

    assert evidence(own(build), noise(2)).shape == (2, 4, 4)
