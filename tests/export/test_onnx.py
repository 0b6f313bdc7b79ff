import json
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import torchcaps
from torchcaps import TorchcapsError, nn
from torchcaps.cli import main
from torchcaps.data import Preprocessing
from torchcaps.export import export_onnx, onnx_file
from torchcaps.models import list_models

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


# The two heads are exported in test_reproducing.py.
@pytest.mark.parametrize("model", [n for n in list_models() if "head" not in n], indirect=True)
def test_the_command_writes_one_file_that_serves_any_batch(model, images, tmp_path, capfd):
    model.class_names = ["cat", "Hund, groß", '"7"']
    model.preprocess = Preprocessing(model.config.input_shape, fit="crop", background="dark")
    model.familiarity_threshold = 0.25
    torchcaps.save(model, tmp_path / "run")
    out = tmp_path / "new folder" / "model.onnx"
    assert not main(["export", str(tmp_path / "run"), "--out", str(out)])
    printed = capfd.readouterr()
    assert "model.onnx" in printed.out
    assert not printed.err
    assert list(out.parent.iterdir()) == [out]
    onnx.checker.check_model(out, full_check=True)
    assert str(Path(torchcaps.__file__).parent).encode() not in out.read_bytes()

    session = onnxruntime.InferenceSession(out)
    (given,), names = session.get_inputs(), [output.name for output in session.get_outputs()]
    assert (given.name, given.shape) == ("images", ["batch", *images.shape[1:]])
    assert names == (["scores"] if "cnn" in model.name else ["scores", "capsules"])
    for batch in (images[:1], images):
        for name, array in zip(names, session.run(None, {"images": batch.numpy()}), strict=True):
            assert_close(torch.from_numpy(array), getattr(model(batch), name), rtol=0, atol=1e-5)
    metadata = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["class_names"] == model.class_names
    assert Preprocessing.from_dict(metadata["preprocessing"]) == model.preprocess
    assert (metadata["model"]["name"], metadata["multi_label"]) == (model.name, False)
    assert metadata["familiarity_threshold"] == 0.25


def test_a_model_in_training_is_exported_unchanged(capsnet, tmp_path):
    nn.set_backend(capsnet.train().double(), "cpu")
    state, out = torch.get_rng_state(), tmp_path / "model.onnx"
    out.write_text("an earlier export")
    with torch.autocast("cpu"):
        assert export_onnx(capsnet, out) <= 1e-4
    onnx.checker.check_model(out)
    assert capsnet.training and capsnet.decoder is not None
    assert (capsnet.classes.backend, capsnet.classes.weight.dtype) == ("cpu", torch.float64)
    assert torch.equal(state, torch.get_rng_state())


def test_a_wrong_translation_leaves_nothing(capsnet, tmp_path, monkeypatch):
    translate = onnx_file._translate

    def slightly_wrong(network, *arguments):
        network.model.classes.bias.add_(0.01)
        return translate(network, *arguments)

    monkeypatch.setattr(onnx_file, "_translate", slightly_wrong)
    with pytest.raises(TorchcapsError, match=r"differ from PyTorch's.*nothing was written"):
        export_onnx(capsnet, tmp_path / "new" / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_file_that_does_not_run_spares_the_earlier_one(capsnet, tmp_path, monkeypatch):
    out = tmp_path / "model.onnx"
    out.write_text("an earlier export")
    monkeypatch.setattr(onnx_file, "_translate", lambda *arguments: b"not a model")
    with pytest.raises(TorchcapsError, match="onnxruntime cannot run"):
        export_onnx(capsnet, out)
    assert out.read_text() == "an earlier export"
    assert list(tmp_path.iterdir()) == [out]


def test_a_diverged_model_is_refused(capsnet, tmp_path):
    torch.nn.init.constant_(capsnet.classes.weight, torch.nan)
    with pytest.raises(TorchcapsError, match="not finite"):
        export_onnx(capsnet, tmp_path / "model.onnx")


@pytest.mark.parametrize("package", ["onnx", "onnxscript", "onnxruntime"])
def test_the_missing_extra_is_named(capsnet, tmp_path, monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(TorchcapsError, match=rf"needs {package} .*pip install onnx"):
        export_onnx(capsnet, tmp_path / "model.onnx")


def test_a_wrong_source_or_destination_is_named(capsnet, tmp_path):
    torchcaps.save(capsnet, tmp_path)
    with pytest.raises(TorchcapsError, match="is a folder"):
        export_onnx(tmp_path, tmp_path)
    with pytest.raises(TorchcapsError, match=r"not an \.onnx file"):
        export_onnx(tmp_path, tmp_path / "model.safetensors")
    with pytest.raises(TorchcapsError, match="is not a folder"):
        export_onnx(tmp_path, tmp_path / "run.json" / "model.onnx")
    with pytest.raises(TorchcapsError, match="missing"):
        export_onnx(tmp_path / "missing", tmp_path / "model.onnx")
    with pytest.raises(TypeError, match="received Linear"):
        export_onnx(torch.nn.Linear(1, 1), tmp_path / "model.onnx")
