"""DICOM pictures, and volumes of several frames or a folder of slices, with the extra `medical`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.data import limits
from torchcaps.data.io.dicom_codecs import add_plugin
from torchcaps.data.io.dicom_frames import Frame
from torchcaps.data.io.formats import (
    UnsupportedError,
    format_of,
    optional_library,
    register_format,
)
from torchcaps.data.io.image import FIRST_FRAME
from torchcaps.data.io.orientation import UNORIENTED, oriented
from torchcaps.data.listing import Listing
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE, Sample
from torchcaps.errors import TorchcapsError
from torchcaps.messages import reading

_SUFFIXES = (".dcm", ".dicom", ".ima")  # old files have no signature
_SIGNATURE = rb".{128}DICM"
_UNEVEN = 0.2  # of the usual step between slices; positions are rounded, but not this much
_THICKER = 5  # times the least step, up to which a scanner changes it within a series
_GAPS = "the slices have gaps"
_ONE_EACH = "give each volume a folder of its own"


@register_format(dims=2, suffixes=_SUFFIXES, signature=_SIGNATURE)
@register_format(dims=3, suffixes=_SUFFIXES, signature=_SIGNATURE, folders=True)
def read_dicom(path: Path, request: Request) -> Sample:
    """The first frame, or for a volume all frames or slices, in the order of their positions."""
    with optional_library("pydicom", "medical", f"{path} is a DICOM file") as pydicom:
        if path.is_dir():
            return _read_series(pydicom, path)
        dataset = pydicom.dcmread(path, force=True)
        if not _is_image(dataset):
            raise TorchcapsError(f"{path} holds no DICOM image")
        count = _frame_count(dataset)
        if request.dims == 3:
            _check_size(path, count, dataset)
            frames = [Frame(dataset, index) for index in range(count)]
            stored = _volume(frames, list(_decoded(pydicom, frames)))
            sample, flaw = _by_position(stored, frames)
            sample = replace(sample, shown=None if sample is stored else stored.values)
            return sample.with_caveat(flaw) if flaw else sample
        limits.check_values(path, (dataset.Rows, dataset.Columns), 2)
        frame = Frame(dataset)
        (values,) = _decoded(pydicom, [frame])
        return Sample(
            values,
            scale=BYTE if values.dtype == np.uint8 else None,
            window=frame.window,
            spacing=tuple(frame.spacing[-2:]) or None,
            caveats=(FIRST_FRAME,) if count > 1 else (),
            **_about(dataset),
        )


def is_series(listing: Listing, dims: int) -> bool:
    """Whether a folder's own files are the DICOM slices of a volume, by the first one's header."""
    if dims != 3 or listing.is_file:
        return False
    for file in _dicom_files(listing):
        library = optional_library("pydicom", "medical", f"{file} is a DICOM file")
        with library as pydicom, suppress(TorchcapsError), reading(file):
            header = pydicom.dcmread(file, force=True, stop_before_pixels=True)
            if _is_image(header):
                return _frame_count(header) == 1
    return False


def _dicom_files(listing: Listing) -> Iterator[Path]:
    for file in listing.files:
        if (found := format_of(file, 3)) and found.read is read_dicom:
            yield file


def _read_series(pydicom: Any, folder: Path) -> Sample:
    frames: list[Frame] = []
    for file in _dicom_files(Listing(folder)):
        with reading(file):
            dataset = pydicom.dcmread(file, force=True)
            if _is_image(dataset):  # and no report or outline
                frames.append(Frame(dataset))
                _check_size(folder, len(frames), dataset)
    if not frames:
        raise TorchcapsError(f"{folder} is a folder without DICOM slices")
    datasets = [frame.dataset for frame in frames]
    kinds = {(each.get("SeriesInstanceUID"), each.Rows, each.Columns) for each in datasets}
    if len(kinds) > 1 or max(map(_frame_count, datasets)) > 1:
        raise UnsupportedError(f"{folder} holds several DICOM series: {_ONE_EACH}")
    if not _has_positions(frames):
        numbers = {each.get("InstanceNumber") for each in datasets} - {None, ""}
        if len(numbers) < len(frames):
            raise UnsupportedError(
                f"{folder}: the slices state neither their positions nor their numbers, so their "
                "order is unknown; save them as one NIfTI or NPY file"
            )
        frames.sort(key=lambda frame: frame.dataset.InstanceNumber)
    planes = [plane for frame in frames for plane in _decoded(pydicom, [frame])]
    sample, flaw = _by_position(_volume(frames, planes), frames)
    if flaw:
        error = TorchcapsError if flaw.startswith(_GAPS) else UnsupportedError  # a loss is damage
        raise error(f"{folder}: {flaw}; restore any that are missing, and {_ONE_EACH}")
    return sample if sample.affine is not None else sample.with_caveat(UNORIENTED)


def _is_image(dataset: Any) -> bool:
    return "Rows" in dataset and "Columns" in dataset


def _frame_count(dataset: Any) -> int:
    return int(dataset.get("NumberOfFrames") or 1)


def _check_size(path: Path, count: int, dataset: Any) -> None:
    limits.check_values(path, (count, dataset.Rows, dataset.Columns, dataset.SamplesPerPixel), 3)


def _about(dataset: Any) -> dict[str, Any]:
    patient = str(dataset.get("PatientID") or "")
    return {"patient": patient or None, "modality": dataset.get("Modality") or None}


def _decoded(pydicom: Any, frames: Sequence[Frame]) -> Iterator[np.ndarray]:
    """The values [C,H,W] of a file's first frame, or of all its frames."""
    dataset = frames[0].dataset
    if "TransferSyntaxUID" not in dataset.file_meta:
        uid, (is_implicit, is_little) = pydicom.uid, dataset.original_encoding
        explicit = uid.ExplicitVRLittleEndian if is_little else uid.ExplicitVRBigEndian
        dataset.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else explicit
        )
    syntax = dataset.file_meta.TransferSyntaxUID
    add_plugin(pydicom, syntax)
    try:
        pydicom.pixels.get_decoder(syntax)
    except NotImplementedError as error:
        raise UnsupportedError(
            f"{dataset.filename} is compressed as {syntax.name}, which pydicom does not decode: "
            "export it without compression"
        ) from error
    with reading(dataset.filename):
        stored = pydicom.pixels.pixel_array(dataset, index=0 if len(frames) == 1 else None)
    stored = stored.reshape(len(frames), dataset.Rows, dataset.Columns, -1)
    for frame, plane in zip(frames, stored, strict=True):
        values = frame.values(pydicom, plane.squeeze(-1) if plane.shape[-1] == 1 else plane)
        yield np.atleast_3d(values).transpose(2, 0, 1)


def _volume(frames: Sequence[Frame], planes: Sequence[np.ndarray]) -> Sample:
    first = frames[0]
    # A window is chosen for each slice, and rescaled values are in units that files share.
    is_raw = all(frame.rescaling == (1, 0) for frame in frames)
    return Sample(
        np.stack(planes, axis=1),
        window=first.full_range if is_raw else None,
        spacing=tuple(first.spacing) if len(first.spacing) == 3 else None,
        **_about(first.dataset),
    )


def _has_positions(frames: Sequence[Frame]) -> bool:
    return all(len(frame.position) == 3 and len(frame.directions) == 6 for frame in frames)


def _by_position(stored: Sample, frames: Sequence[Frame]) -> tuple[Sample, str | None]:
    """The volume in the usual orientation, if its frames say how; and why they form no grid."""
    if len(frames) < 2 or not _has_positions(frames):
        return stored, None
    directions = np.array([frame.directions for frame in frames])
    if np.ptp(directions, axis=0).max() > 0.01:
        return stored, "the slices are not parallel"
    across, down = directions[0].reshape(2, 3)
    normal, positions = np.cross(across, down), np.array([frame.position for frame in frames])
    if not normal.any():
        return stored, None
    dataset = frames[0].dataset
    if dataset is frames[-1].dataset and not np.ptp(positions, axis=0).any():
        if stored.spacing is None:  # One position for all frames is that of the first.
            return stored, None
        positions += np.arange(len(frames))[:, None] * stored.spacing[0] * normal
    order = np.argsort(positions @ normal, kind="stable")
    steps = np.diff(positions[order] @ normal)
    if steps.min() < 1e-4:
        return stored, "several slices lie at one position"
    values, flaw = stored.values[:, order], None
    if np.ptp(steps) > _UNEVEN * np.median(steps):
        if _has_gaps(steps, frames):
            flaw = f"{_GAPS}, and lie {steps.min():.3g} to {steps.max():.3g} mm apart"
        else:
            values = _evenly_spaced(values, steps)
    plane = frames[0].spacing[-2:]
    height, width = plane or (1, 1)
    first, last = positions[order[[0, -1]]]
    affine = np.eye(4)
    step = (last - first) / (values.shape[1] - 1)
    affine[:3] = np.transpose([step, down * height, across * width, first])
    affine[:2] *= -1  # DICOM's axes run left and posterior
    turned = oriented(np.moveaxis(values, 0, -1), affine)
    spacing = turned.spacing if plane else None
    return replace(stored, values=turned.values, affine=turned.affine, spacing=spacing), flaw


def _has_gaps(steps: np.ndarray, frames: Sequence[Frame]) -> bool:
    """Whether uneven steps mean lost slices, and not a scanner that went on with another step."""
    numbers = {frame.dataset.get("InstanceNumber") for frame in frames} - {None, ""}
    if numbers and max(numbers) - min(numbers) >= len(frames):
        return True
    padded = np.pad(steps, 1)
    stands_out = steps > (1 + _UNEVEN) * np.maximum(padded[:-2], padded[2:])
    return bool(stands_out.any() or steps.max() > _THICKER * steps.min())


def _evenly_spaced(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Slices [C,D,H,W] that lie these steps apart, interpolated at the least one, in their type."""
    depths = np.cumsum([0, *steps])
    wanted = np.linspace(0, depths[-1], round(depths[-1] / steps.min()) + 1)
    planes = []
    for place in np.interp(wanted, depths, np.arange(len(depths))):
        below, share = int(place), place % 1
        plane = (1 - share) * values[:, below] + share * values[:, math.ceil(place)]
        planes.append((plane if values.dtype.kind == "f" else plane.round()).astype(values.dtype))
    return np.stack(planes, axis=1)
