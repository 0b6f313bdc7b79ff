import math

import pytest
import torch
from numpy.testing import assert_allclose
from support.analysis import noise, own, stacked, tiny

from torchcaps import TorchcapsError
from torchcaps.analysis import trace_routing


@pytest.mark.parametrize(("leaky", "choices"), [(False, 3), (True, 4)])
def test_dynamic_routing_starts_even_and_sharpens(leaky, choices):
    model, images = tiny("capsnet", (1, 24, 30), leaky=leaky), noise(2, (1, 24, 30))
    model.classes.weight.data *= 1000
    routing = trace_routing(model, images)
    assert [stage.shape for stage in routing.maps] == [(2, 4, 7, 3)] * 3
    assert routing.choices.tolist() == [choices] * 3
    assert_allclose(routing.maps[0], 1 / choices, rtol=1e-5)
    assert_allclose(routing.entropy[:, 0], math.log(choices), rtol=1e-5)
    assert_allclose(routing.largest[:, 0], 1 / choices, rtol=1e-5)
    assert (routing.largest[:, 2] > routing.maps[2].max((1, 2, 3))).all()
    assert (routing.entropy[:, 2] < 0.9 * routing.entropy[:, 0]).all()


@torch.no_grad()
def test_attention_is_over_the_input_channels_of_each_layer():
    model, images = tiny("ar-capsnet", depth=2), noise(2)
    model.layers[0].attention_weight.zero_()
    model.classes.attention_weight.mul_(100)
    routing = trace_routing(model, images)
    assert [stage.shape[1:] for stage in routing.maps] == [(4, 4, 2, 2)] * 2 + [(1, 1, 3, 2)]
    assert_allclose(routing.entropy[:, 0], math.log(2), rtol=1e-5)
    last = torch.distributions.Categorical(model.trace(images).couplings[-1])
    assert_allclose(routing.entropy[:, 2], last.entropy().mean((1, 2, 3)), atol=1e-5)


def test_a_cnn_has_no_routing():
    with pytest.raises(TorchcapsError, match="no routing"):
        trace_routing(tiny("cnn"), noise(1))


def test_each_layer_of_a_users_network_is_read_as_it_describes_itself():
    routing = trace_routing(own(stacked), noise(2))
    assert [stage["kind"] for stage in routing.stages] == ["em"] * 3 + ["class-attention"]
    assert [stage.shape[1:] for stage in routing.maps] == [(3, 3, 2, 18)] * 3 + [(3, 3, 3)]
    # Untrained class attention is even over its 18 inputs, not over the 3 classes.
    assert routing.choices.tolist() == [2, 2, 2, 18]
    assert_allclose(routing.entropy[:, 3], math.log(18), rtol=1e-5)
    assert_allclose(routing.maps[3], 1 / 18, rtol=1e-5)


def test_capsules_without_a_grid_keep_each_input():
    routing = trace_routing(tiny("efficient-capsnet"), noise(2))
    assert (routing.kind, routing.maps[0].shape) == ("self-attention", (2, 3, 2))
    assert_allclose(routing.maps[0].sum(1), 1, rtol=1e-5)
