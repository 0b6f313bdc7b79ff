"""What every file format and every layout promises."""

import nibabel
import numpy as np
import pytest
import tifffile
import torch
from support import layouts as examples
from support.datasets import as_bytes, label_names, noise, save_picture
from support.medical import write_dicom, write_nifti

from torchcaps import TorchcapsError
from torchcaps.data import Sample, load_data, register_format
from torchcaps.data.inputs import Inputs
from torchcaps.data.io import formats
from torchcaps.data.listing import Listing
from torchcaps.data.request import Request
from torchcaps.data.sources.layouts import LAYOUTS

SHAPES = {1: (2, 40), 2: (1, 6, 10), 3: (1, 5, 6, 10)}


def write_recording(path, values):
    np.savetxt(path, values.T, "%d", ",", header="left,right", comments="")


# How to write values [C, ...] for a format's function, and the file's ending.
WRITERS = {
    "read_picture": (".png", lambda path, values: save_picture(path, values[0])),
    "read_tiff": (".tif", lambda path, values: tifffile.imwrite(path, values[0].astype("u2"))),
    "read_tiff_stack": (".tif", lambda path, values: tifffile.imwrite(path, values[0])),
    "read_dicom": (
        ".dcm",
        lambda path, values: write_dicom(path, values[0], BitsStored=8),
    ),
    "read_nifti": (".nii.gz", lambda path, values: write_nifti(path, values[0], "LPI")),
    "read_npy": (".npy", np.save),
    "read_recording": (".csv", write_recording),
}


def named(each):
    return f"{each.read.__name__}-{each.dims}"


every_format = pytest.mark.parametrize("kind", formats.FORMATS, ids=named)
written_formats = pytest.mark.parametrize(
    "kind", [each for each in formats.FORMATS if each.read.__name__ in WRITERS], ids=named
)


def write(kind, folder, seed=0):
    suffix, writer = WRITERS[kind.read.__name__]
    values = noise(1, *SHAPES[kind.dims], seed=seed)[0]
    folder.mkdir(exist_ok=True)
    writer(path := folder / f"one{suffix}", values)
    return path, values


@every_format
@pytest.mark.parametrize("content", [b"", b"<html>\0\xff</html>", None])
def test_an_empty_foreign_or_missing_file_is_named(kind, content, tmp_path):
    for suffix in kind.suffixes or [".tif"]:
        path = tmp_path / f"bad{suffix.upper()}"
        if content is not None:
            path.write_bytes(content)
        assert formats.is_input_file(path, kind.dims)
        with pytest.raises(formats.UnreadableError, match=path.name):
            formats.read_file(path, Request(dims=kind.dims))


@written_formats
def test_a_format_gives_what_was_written(kind, tmp_path):
    path, values = write(kind, tmp_path)
    request = Request(dims=kind.dims)
    assert np.array_equal(kind.read(path, request).values, values)
    assert np.array_equal(formats.read_file(path, request).values, values)
    assert kind.dims != 2 or formats.read_size(path, request) == values.shape[1:]


@written_formats
@pytest.mark.filterwarnings("ignore:.*nearly black")
def test_training_and_predicting_get_the_same_inputs(kind, tmp_path):
    paths = [write(kind, tmp_path / label, seed)[0] for seed, label in enumerate("ab")]
    data = load_data(tmp_path, dims=kind.dims, image_size=4)
    trained = data.train.images(slice(None))
    assert trained.std() > 0.01 and not torch.equal(*trained)
    [(predicted, _)] = Inputs(paths, data.preprocessing).batches(2)
    assert torch.equal(predicted, trained)
    assert torch.equal(data.preprocessing(paths[1]), trained[1])


@written_formats
def test_a_cut_file_is_named_or_skipped(kind, tmp_path):
    for seed, label in enumerate("abc"):
        path, _ = write(kind, tmp_path / label, seed)
    path.write_bytes(path.read_bytes()[:9])
    with pytest.raises(TorchcapsError, match=f"--skip-damaged.*c/{path.name}"):
        load_data(tmp_path, dims=kind.dims)
    with pytest.warns(match="skipped 1|nearly black"):
        assert load_data(tmp_path, dims=kind.dims, skip_damaged=True).class_names == ("a", "b")


def test_a_format_of_ones_own_is_one_function(tmp_path):
    @register_format(dims=1, suffixes=[".f32"])
    def read_floats(path, request):
        return Sample(np.fromfile(path, "<f4")[None])

    for label, values in {"down": [1, -1], "up": [-1, 1]}.items():
        (tmp_path / label).mkdir()
        np.float32(values).tofile(tmp_path / label / "a.F32")
    (tmp_path / "labels.csv").write_text("file,label\nup/a.F32,x\ndown/a.F32,y\n")
    data = load_data(tmp_path, dims=1)
    assert data.train.images(slice(None)).tolist() == [[[-1, 1]], [[1, -1]]]
    assert [item.values.tolist() for item in Inputs(tmp_path / "up", data.preprocessing)] == [
        [[-1, 1]]
    ]


@pytest.mark.parametrize("axes", ["RAS", "LPI", "SAL"])
def test_nifti_keeps_its_millimetres(axes, tmp_path):

    stored = np.zeros((4, 5, 6), np.int16)
    stored[1, 2, 3] = 1
    affine = np.array([[1, 0, 0, 10], [0, 2, 0, 20], [0, 0, 3, 30], [0, 0, 0, 1.0]])
    codes = nibabel.orientations.axcodes2ornt
    turn = nibabel.orientations.ornt_transform(codes("RAS"), codes(axes))
    nibabel.save(nibabel.Nifti1Image(stored, affine).as_reoriented(turn), tmp_path / "a.nii")
    sample = formats.read_file(tmp_path / "a.nii", Request(dims=3))
    assert sample.spacing == (3, 2, 1)
    assert (sample.affine @ [*np.argwhere(sample.values[0])[0], 1]).tolist() == [11, 24, 39, 1]


def test_dicom_and_imagej_keep_their_millimetres_and_patient(tmp_path):
    volume = noise(1, 5, 6, 10)[0]
    tags = {"PixelSpacing": [0.5, 0.25], "SliceThickness": 3, "PatientID": "p7", "Modality": "MR"}
    sample = formats.read_file(write_dicom(tmp_path / "a.dcm", volume, **tags), Request(dims=3))
    assert (sample.spacing, sample.patient, sample.modality) == ((3, 0.5, 0.25), "p7", "MR")
    stated = {"spacing": 3, "unit": "mm", "axes": "ZYX"}
    tifffile.imwrite(tmp_path / "a.tif", volume, imagej=True, resolution=(4, 2), metadata=stated)
    assert formats.read_file(tmp_path / "a.tif", Request(dims=3)).spacing == (3, 0.5, 0.25)


WRITTEN = [(name, *each) for name, examples in examples.EXAMPLES.items() for each in examples]
written_layouts = pytest.mark.parametrize(
    ("name", "writer", "images"), WRITTEN, ids=[each[1].__name__ for each in WRITTEN]
)


@pytest.mark.parametrize("layout", [each for _, each in LAYOUTS], ids=lambda each: each.__name__)
def test_a_layout_declines_what_it_does_not_know(layout, tmp_path):
    (tmp_path / "notes.odt").write_text("nothing")
    for path in (tmp_path, tmp_path / "notes.odt"):
        assert layout(Listing(path), Request()) is None


@written_layouts
def test_a_layout_lists_what_was_written(name, writer, images, tmp_path):
    [layout] = [each for _, each in LAYOUTS if each.__name__ == name]
    manifest = layout(Listing(writer(tmp_path)), Request())["train"]
    assert len({manifest.name(index) for index in range(len(manifest))}) == len(images)
    assert manifest.notes and all(file.is_file() for file in manifest.files)
    data = load_data(tmp_path)
    assert np.array_equal(as_bytes(data.train), images)
    assert label_names(data) == list(map(str, examples.LABELS))


@written_layouts
@pytest.mark.parametrize("memory", ["0", "256"])
def test_the_fingerprint_is_the_released_one(name, writer, images, memory, tmp_path, monkeypatch):
    """Interrupted runs and comparisons know their data by it."""
    monkeypatch.setenv("TORCHCAPS_DATA_MEMORY_MB", memory)
    released = {3: "d6be2efbb52b2c3e212f039da1d077df", 1: "1d3bbbb1dc0a323fcb3550417f10d973"}
    assert load_data(writer(tmp_path)).fingerprint() == released[images.shape[1]]


@pytest.mark.parametrize(
    ("several", "grouped", "validation", "fold"),
    [
        (False, False, [2, 4, 14, 15, 16, 17], [0, 2, 4, 9, 13, 16, 20, 23]),
        (False, True, [6, 7, 14, 15, 22, 23], [6, 7, 12, 13, 18, 19, 20, 21]),
        (True, False, [1, 4, 7, 16, 17, 20], [2, 4, 9, 11, 13, 15, 22, 23]),
        (True, True, [4, 5, 6, 7, 20, 21], [4, 5, 10, 11, 12, 13, 14, 15]),
    ],
)
def test_a_seed_gives_the_released_splits(several, grouped, validation, fold):
    labels = np.random.RandomState(0).rand(24, 4) < 0.4 if several else examples.LABELS
    data = load_data((examples.GREY, labels, np.arange(24) // 2 if grouped else None))
    held_out = data.with_validation(0.25, seed=3).validation
    assert list(map(held_out.name, range(len(held_out)))) == [f"index {n}" for n in validation]
    assert data.fold_indices(3, seed=3)[0].tolist() == fold
