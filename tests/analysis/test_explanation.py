import numpy as np
import pytest
from PIL import Image
from support.analysis import noise, tiny

from torchcaps import TorchcapsError
from torchcaps.analysis import Evidence
from torchcaps.analysis.drawing import draw
from torchcaps.analysis.explanation import Explainer


def peak(grid, place, extent):
    maps = np.zeros((1, *grid), np.float32)
    maps[0][place] = 1
    return Evidence(maps=maps, method="votes", classes=[0], scores=[1], extent=extent)


def orange_centre(picture):
    pixels = np.asarray(picture).astype(float)
    orange = (pixels[..., 0] - pixels[..., 2]).clip(min=0)
    return [(orange * (index + 0.5)).sum() / orange.sum() for index in np.indices(orange.shape)]


def test_a_cell_is_drawn_where_it_lies_on_the_image():
    found = peak((6, 6), (1, 4), ((7.5, 19.5), (7.5, 19.5)))
    picture = draw(np.zeros((1, 28, 28)), 280, found)
    assert orange_centre(picture) == pytest.approx([105, 165], abs=0.5)


def test_evidence_runs_along_a_signal():
    picture = draw(np.zeros((2, 100)), 500, peak((10,), 7, ((0, 100),)))
    assert orange_centre(picture)[1] == pytest.approx(375, abs=1)


def test_slices_go_through_the_strongest_evidence():
    volume = np.zeros((1, 8, 8, 8))
    volume[0, 1, 7, 3] = 1
    picture = draw(volume, 248, peak((4, 4, 4), (0, 3, 1), ((0, 8),) * 3), tint=False)
    slices = [np.asarray(picture)[:, left : left + 80, 0] for left in (0, 84, 168)]
    assert [(np.argwhere(each)[0] // 10).tolist() for each in slices] == [[7, 3], [1, 3], [1, 7]]


@pytest.mark.parametrize(
    ("name", "shape", "method"),
    [
        ("capsnet", (3, 20, 40), "votes"),
        ("cnn", (2, 50), "gradient × input"),
        ("cnn", (1, 6, 8, 10), "gradient × input"),
    ],
)
def test_the_caption_names_the_class_and_the_method(tmp_path, name, shape, method):
    model = tiny(name, shape)
    model.class_names = ["a", "b", "猫\x1b"]
    (path,) = Explainer(tmp_path / "new").write(model, noise(1, shape), ["in/x.nii.gz"], [2])
    assert path == tmp_path / "new" / "x.evidence.png"
    with Image.open(path) as picture:
        assert picture.width >= 448
        assert picture.text["Description"].startswith(r"猫\x1b (score 0.")
        assert method in picture.text["Description"]


def test_no_name_leaves_the_folder_or_replaces_a_file(tmp_path):
    folder, model = tmp_path / "out", tiny("cnn")
    explainer = Explainer(folder)
    (folder / "x.evidence.png").write_text("an input")
    names = ["a/x.png", "b/x.jpg", "../../x", r"C:\x.png", "..", "", "nul.png", "é" * 300, "x-2"]
    paths = [path for _ in range(2) for path in explainer.write(model, noise(9), names)]
    assert len(set(paths)) == 18
    assert set(tmp_path.rglob("*")) == {folder, folder / "x.evidence.png", *paths}
    assert (folder / "x.evidence.png").read_text() == "an input"
    with pytest.raises(TorchcapsError, match="is a file"):
        Explainer(paths[0])
