"""DICOM pictures and NIfTI volumes, through the extra `medical`."""

import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.data import limits
from torchcaps.data.remarks import FIRST_FRAME, decoding, remark
from torchcaps.errors import TorchcapsError

DICOM_SUFFIXES = (".dcm", ".dicom", ".ima")
NIFTI_SUFFIXES = (".nii", ".nii.gz")


class MissingExtraError(TorchcapsError):
    """A file needs a package that is not installed: it is sound, and must not be skipped."""


def is_dicom(path: Path, start: bytes) -> bool:
    """By a file's first 132 bytes, or by its name: old files have no mark. An index is none."""
    marked = start[128:132] == b"DICM" and path.name.casefold() != "dicomdir"
    return marked or path.suffix.casefold() in DICOM_SUFFIXES


@contextmanager
def _library(name: str, kind: str, path: Path) -> Iterator[Any]:
    try:
        module = importlib.import_module(name)
    except ImportError as error:
        raise MissingExtraError(
            f"{path} is a {kind} file, which needs the extra 'medical': pip install {name}"
        ) from error
    with decoding(path), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of tags that break the standard, and are not used
        yield module


def _dataset(pydicom: Any, path: Path, *, pixels: bool) -> Any:
    dataset = pydicom.dcmread(path, force=True, stop_before_pixels=not pixels)
    if "Rows" not in dataset or "Columns" not in dataset:
        raise TorchcapsError(f"{path} holds no DICOM image")
    limits.check_pixels(path, (dataset.Rows, dataset.Columns))
    if "TransferSyntaxUID" not in dataset.file_meta:
        uid, (is_implicit, is_little) = pydicom.uid, dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else explicit
        )
    return dataset


def dicom_header(path: Path) -> tuple[int, int, bool]:
    """As `pictures.read_header`."""
    with _library("pydicom", "DICOM", path) as pydicom:
        dataset = _dataset(pydicom, path, pixels=False)
        is_deep = dataset.BitsAllocated > 8 or dataset.get("PixelRepresentation") == 1
        return dataset.Rows, dataset.Columns, is_deep or _rescale(dataset) != (1, 0)


def read_dicom(path: Path, *, volume: bool = False) -> np.ndarray:
    """The first frame as [C,H,W], or all as [C,D,H,W]: rescaled, and with high values white."""
    with _library("pydicom", "DICOM", path) as pydicom:
        dataset = _dataset(pydicom, path, pixels=True)
        frames = int(dataset.get("NumberOfFrames") or 1)
        shape = (frames if volume else 1, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
        if volume:
            limits.check_values(path, shape, 3)
        elif frames > 1:
            remark(FIRST_FRAME, path)
        try:
            stored = pydicom.pixels.pixel_array(dataset, index=None if volume else 0)
        except (RuntimeError, NotImplementedError) as error:
            raise TorchcapsError(
                f"{path} is compressed as {dataset.file_meta.TransferSyntaxUID.name}, which "
                f"pydicom could not decode: {' '.join(str(error).split())}"
            ) from error
        values = np.moveaxis(_shown(pydicom, dataset, stored).reshape(*shape[:3], -1), -1, 0)
        return values if volume else values[:, 0]


def _rescale(dataset: Any) -> tuple[float, float]:
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(groups, [])[:1]:  # where files of several frames keep it
            dataset = (group.get("PixelValueTransformationSequence") or [dataset])[0]
    return float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)


def _shown(pydicom: Any, dataset: Any, values: np.ndarray) -> np.ndarray:
    kind = dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(values, dataset)[..., :3]
        return (colours >> 8).astype(np.uint8) if colours.dtype == np.uint16 else colours
    if not kind.startswith("MONOCHROME"):
        return values
    bits, (slope, intercept) = dataset.get("BitsStored"), _rescale(dataset)
    if table := dataset.get("ModalityLUTSequence"):
        values = pydicom.pixels.apply_modality_lut(values, dataset)
        bits, slope, intercept = table[0].LUTDescriptor[2], 1, 0
    if kind == "MONOCHROME1":  # mirrored within the range that the file's bits can hold
        values = 2**bits - 1 - values if values.dtype.kind == "u" else -1 - values
    if (slope, intercept) == (1, 0):
        return values
    rescaled = values.astype(np.float64) * slope + intercept
    return rescaled.astype(np.int32 if slope % 1 == intercept % 1 == 0 else np.float32)


def nifti_shape(path: Path) -> tuple[int, ...]:
    """The shape that a NIfTI file declares."""
    with _library("nibabel", "NIfTI", path) as nibabel:
        return tuple(map(int, nibabel.load(path).shape))


def read_nifti(path: Path) -> np.ndarray:
    """A NIfTI file as [C,D,H,W]: axial slices from the feet up, seen from above, face at the top.

    A fourth axis holds the channels.
    """
    with _library("nibabel", "NIfTI", path) as nibabel:
        image = nibabel.load(path, mmap=False)
        limits.check_values(path, image.shape, 3)
        if len(image.shape) < 3 or sum(size > 1 for size in image.shape[3:]) > 1:
            raise TorchcapsError(f"{path} has shape {image.shape}, but --dims 3 needs one volume")
        if image.get_data_dtype().kind not in "buif":
            raise TorchcapsError(f"{path} holds {image.get_data_dtype()}, not plain intensities")
        if not (image.header["sform_code"] or image.header["qform_code"]):
            remark("no orientation is recorded, so left and right may be swapped", path)
        turn = nibabel.orientations.io_orientation(image.affine)
        values = image.get_fdata(dtype=np.float32).reshape(*image.shape[:3], -1)
        return nibabel.orientations.apply_orientation(values, turn).T[:, :, ::-1]
