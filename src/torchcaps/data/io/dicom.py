"""DICOM pictures, and volumes of several frames, through the extra `medical`."""

from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.data import limits
from torchcaps.data.io.formats import optional_library, register_format
from torchcaps.data.io.image import FIRST_FRAME
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE, Sample
from torchcaps.errors import TorchcapsError

_SUFFIXES = (".dcm", ".dicom", ".ima")  # old files have no signature
_SIGNATURE = rb".{128}DICM"


@register_format(dims=2, suffixes=_SUFFIXES, signature=_SIGNATURE)
@register_format(dims=3, suffixes=_SUFFIXES, signature=_SIGNATURE)
def read_dicom(path: Path, request: Request) -> Sample:
    """The first frame, or for a volume all of them: rescaled, and with high values white."""
    with optional_library("pydicom", "medical", f"{path} is a DICOM file") as pydicom:
        dataset, is_volume = _dataset(pydicom, path), request.dims == 3
        frames = int(dataset.get("NumberOfFrames") or 1)
        shape = (frames if is_volume else 1, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel)
        limits.check_values(path, shape if is_volume else shape[1:3], request.dims)
        try:
            stored = pydicom.pixels.pixel_array(dataset, index=None if is_volume else 0)
        except (RuntimeError, NotImplementedError) as error:
            raise TorchcapsError(
                f"{path} is compressed as {dataset.file_meta.TransferSyntaxUID.name}, which "
                f"pydicom could not decode: {' '.join(str(error).split())}"
            ) from error
        values = np.moveaxis(_shown(pydicom, dataset, stored).reshape(*shape[:3], -1), -1, 0)
        return Sample(
            values if is_volume else values[:, 0],
            scale=BYTE if values.dtype == np.uint8 and not is_volume else None,
            spacing=_spacing(dataset, request.dims),
            patient=str(dataset.get("PatientID") or "") or None,
            modality=dataset.get("Modality") or None,
            caveats=(FIRST_FRAME,) if frames > 1 and not is_volume else (),
        )


def _dataset(pydicom: Any, path: Path) -> Any:
    dataset = pydicom.dcmread(path, force=True)
    if "Rows" not in dataset or "Columns" not in dataset:
        raise TorchcapsError(f"{path} holds no DICOM image")
    if "TransferSyntaxUID" not in dataset.file_meta:
        uid, (is_implicit, is_little) = pydicom.uid, dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        syntax = uid.ImplicitVRLittleEndian if is_implicit else explicit
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def _tags(dataset: Any, sequence: str) -> Any:
    """Where some tags are: files of several frames keep them in a sequence of this name."""
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(groups, [])[:1]:
            if group.get(sequence):
                return group.get(sequence)[0]
    return dataset


def _spacing(dataset: Any, dims: int) -> tuple[float, ...] | None:
    tags = _tags(dataset, "PixelMeasuresSequence")
    try:
        down, across = tags.PixelSpacing
        depth = tags.get("SpacingBetweenSlices") or tags.get("SliceThickness")
        return tuple(abs(float(side)) for side in (depth, down, across)[-dims:])
    except (AttributeError, TypeError, ValueError):  # absent, or not as the standard has it
        return None


def _shown(pydicom: Any, dataset: Any, values: np.ndarray) -> np.ndarray:
    kind = dataset.PhotometricInterpretation
    if kind == "PALETTE COLOR":
        colours = pydicom.pixels.apply_color_lut(values, dataset)[..., :3]
        return (colours >> 8).astype(np.uint8) if colours.dtype == np.uint16 else colours
    if not kind.startswith("MONOCHROME"):
        return values
    bits, tags = dataset.get("BitsStored"), _tags(dataset, "PixelValueTransformationSequence")
    slope = float(tags.get("RescaleSlope") or 1)
    intercept = float(tags.get("RescaleIntercept") or 0)
    if table := dataset.get("ModalityLUTSequence"):
        values = pydicom.pixels.apply_modality_lut(values, dataset)
        bits, slope, intercept = table[0].LUTDescriptor[2], 1, 0
    if kind == "MONOCHROME1":  # mirrored within the range that the file's bits can hold
        values = 2**bits - 1 - values if values.dtype.kind == "u" else -1 - values
    if (slope, intercept) == (1, 0):
        return values
    rescaled = values.astype(np.float64) * slope + intercept
    return rescaled.astype(np.int32 if slope % 1 == intercept % 1 == 0 else np.float32)
