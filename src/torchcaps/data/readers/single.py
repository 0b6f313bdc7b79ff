"""A file that holds one recording or one volume."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from torchcaps.data import bands, limits, medical, pictures, signals, volumes
from torchcaps.data.kinds import NOUNS, dims_advice, has_input_suffix
from torchcaps.data.pixels import Shape, check_numeric, extremes, image_pixels
from torchcaps.data.preprocessing import arranged
from torchcaps.data.readers.files import suffix
from torchcaps.data.readers.npz import StoredArray
from torchcaps.data.remarks import remark
from torchcaps.data.summary import note
from torchcaps.errors import TorchcapsError
from torchcaps.messages import format_list

_MAX_LAYOUTS_NOTED = 5


def declared_shape(path: Path) -> Shape | None:
    """The shape in a file's header, if it has one that can be read."""
    with suppress(TorchcapsError):
        if suffix(path) == ".npy":
            return StoredArray(path).shape()
        if suffix(path) == ".nii":
            return medical.nifti_shape(path)
        if pictures.has_image_suffix(path.name):
            return pictures.read_header(path)[:2]
    return None


class FileReader:
    """Reads the files of one set, channels first, and says once how their columns were used."""

    def __init__(
        self,
        dims: int,
        expected: Shape | None,
        channels_last: bool | None,
        channel_names: tuple[str, ...],
    ) -> None:
        self._dims, self._expected, self._last = dims, expected, channels_last
        self._channel_names = channel_names
        self._noted: set[str] = set()

    def __call__(self, path: Path) -> tuple[np.ndarray, bool]:
        """The values, and whether they are those of an 8-bit picture."""
        dims = self._dims
        if not has_input_suffix(path.name, dims) and (advice := dims_advice([path], dims)):
            raise TorchcapsError(f"{path} is not a {NOUNS[dims]}{advice}")
        if dims == 2:
            return image_pixels(path, path)
        if suffix(path) == ".npy":
            values = self._array(path)
        else:
            values = self._columns(path) if dims == 1 else _read_volume(path)
        if dims == 1:
            return signals.without_padding(values, path), False
        extremes(values, path)
        return values, False

    def _array(self, path: Path) -> np.ndarray:
        stored = StoredArray(path, dims=self._dims)
        limits.check_values(path, stored.shape(), self._dims)
        array = stored.whole()
        check_numeric(array.dtype, path)
        return arranged(array[None], path, self._dims, self._expected, self._last)[0]

    def _columns(self, path: Path) -> np.ndarray:
        from torchcaps.data.readers.table.recording import Recording  # tables list such files

        recording = Recording(path)
        values = recording.read()
        self._channel_names = self._channel_names or recording.channel_names
        _check_headings(path, recording.channel_names, self._channel_names)
        if (uses := recording.describe()) not in self._noted:
            self._noted.add(uses)
            if len(self._noted) <= _MAX_LAYOUTS_NOTED:
                note(f"Recordings: {uses}.")
        return values


def first_headings(files: Sequence[Path]) -> tuple[str, ...]:
    """The channels' headings in the first table among these recordings that can be read."""
    from torchcaps.data.readers.table.recording import Recording  # tables list such files

    for path in files:
        if suffix(path) != ".npy":
            with suppress(TorchcapsError):
                return Recording(path).channel_names
    return ()


def _check_headings(path: Path, names: tuple[str, ...], expected: tuple[str, ...]) -> None:
    if len(names) != len(expected) or names == expected:
        return
    if any(name != due and name in expected for name, due in zip(names, expected, strict=True)):
        raise TorchcapsError(
            f"{path} has its channels in the order {format_list(names, 12)}, "
            f"but earlier recordings have {format_list(expected, 12)}"
        )
    remark(f"channels under other headings are taken for {format_list(expected, 12)}", path)


def _read_volume(path: Path) -> np.ndarray:
    if suffix(path) == ".nii":
        volume = medical.read_nifti(path)
    elif (kind := pictures.container(path)) == "DICOM":
        volume = medical.read_dicom(path, volume=True)
    elif kind == "TIFF":
        volume = bands.read_tiff_volume(path)
    else:
        raise TorchcapsError(f"{path} is not a NIfTI, NPY, TIFF or DICOM file, or is damaged")
    return volumes.as_volumes(volume[None], path, last=False)[0]
