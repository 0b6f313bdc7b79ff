import pytest
import torch
from support.runs import TINY

from torchcaps import create_model
from torchcaps.inference.precision import computing_in, without_tf32
from torchcaps.inference.scoring import forward_batches, score

FLAGS = (torch.backends.cuda.matmul, torch.backends.cudnn.conv, torch.backends.mkldnn.matmul)


def settings():
    return [each.fp32_precision for each in FLAGS]


@pytest.fixture(params=["default", "older switch", "newer switch"])
def _users_settings(request):
    with without_tf32("float32"):  # Restores what this fixture changes.
        torch.backends.cudnn.allow_tf32 = True
        if request.param == "older switch":
            torch.set_float32_matmul_precision("medium")
        elif request.param == "newer switch":
            torch.backends.cuda.matmul.fp32_precision = "tf32"
        yield


@pytest.mark.usefixtures("_users_settings")
def test_float32_has_no_tf32_and_the_settings_come_back():
    before = settings()
    assert "tf32" in before
    with pytest.raises(KeyError), computing_in("float32", torch.device("cpu")):
        assert settings() == ["ieee"] * 3
        assert not torch.backends.cudnn.allow_tf32 and not torch.backends.cuda.matmul.allow_tf32
        raise KeyError
    assert settings() == before and torch.backends.cudnn.allow_tf32
    with computing_in("bfloat16", torch.device("cpu")):
        assert settings() == before and torch.is_autocast_enabled("cpu")


def test_scoring_ignores_the_callers_autocast_and_holds_nothing_between_batches():
    model, images = create_model("cnn", (1, 12, 12), 2, **TINY["cnn"]), torch.rand(5, 1, 12, 12)
    expected, sizes = model.eval()(images).scores.detach(), []
    with torch.autocast("cpu"):
        found = score(model.train(), images, batch_size=2, progress=sizes.append)
    torch.testing.assert_close(found, expected)
    assert sizes == [2, 2, 1]
    batches = forward_batches(model, [(images, "first"), (images, "second")])
    assert next(batches)[2] == "first" and model.training and torch.is_grad_enabled()


def test_no_way_of_scoring_passes_more_volumes_at_once_than_fit(monkeypatch):
    monkeypatch.setattr("torchcaps.inference.scoring._MAX_BATCH_VALUES", 2 * 6**3)
    model, volumes = create_model("cnn", (1, 6, 6, 6), 2, **TINY["cnn"]), torch.rand(5, 1, 6, 6, 6)
    expected, sizes = model.eval()(volumes), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    ((out, _, _),) = forward_batches(model, [(volumes, None)])
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(score(model, volumes), expected.scores)
    assert sizes == [2, 2, 1] * 2
