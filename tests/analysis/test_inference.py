import pytest
import torch
from numpy.testing import assert_array_equal
from support.analysis import noise, tiny

from torchcaps import TorchcapsError, analysis

LABELS = torch.tensor([0, 2])
ANALYSES = {
    "mistakes": lambda model, images: analysis.find_mistakes(model, images, LABELS).scores,
    "reconstruction": lambda model, images: analysis.reconstruct(model, images).pictures,
    "routing": lambda model, images: analysis.trace_routing(model, images).entropy,
    "evidence": lambda model, images: analysis.trace_evidence(model, images).maps,
    "equivariance": lambda model, x: analysis.measure_equivariance(model, x, LABELS).ratios,
    "robustness": lambda model, x: analysis.measure_robustness(model, x, LABELS).accuracy["noise"],
}


@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
def test_an_analysis_inside_a_training_loop_neither_changes_it_nor_is_changed(analyse):
    model = tiny("ar-capsnet")
    expected = analyse(model, noise(2))
    model.train().stem[0].eval()
    modes = [module.training for module in model.modules()]
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()
    with torch.autocast("cpu"):
        assert_array_equal(analyse(model, noise(2)), expected)
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), random_state)
    torch.testing.assert_close(dict(model.state_dict()), weights, rtol=0, atol=0)


@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
def test_bad_images_are_refused(analyse):
    model = tiny("capsnet")
    with pytest.raises(TorchcapsError, match="at least one"):
        analyse(model, noise(0))
    with pytest.raises(TypeError, match="uint8"):
        analyse(model, noise(2).byte())


@pytest.mark.parametrize("analyse", ANALYSES.values(), ids=ANALYSES)
def test_the_default_device_is_set_aside(analyse):
    model, images = tiny("capsnet"), noise(2)
    with torch.device("meta"):
        found = analyse(model, images)
    assert_array_equal(found, analyse(model, images))
