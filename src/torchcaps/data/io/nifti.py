"""NIfTI volumes, through the extra `medical`."""

import json
import math
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from torchcaps.data import limits
from torchcaps.data.io.formats import optional_library, register_format
from torchcaps.data.io.orientation import UNORIENTED, oriented
from torchcaps.data.request import Request
from torchcaps.data.sample import BYTE, Sample, Shape
from torchcaps.errors import TorchcapsError

_MILLIMETRES = {1: 1e3, 3: 1e-3}  # by the header's code: metres and microns


def _size(path: Path) -> Shape:
    with optional_library("nibabel", "medical", f"{path} is a NIfTI file") as nibabel:
        return tuple(map(int, nibabel.load(path).shape))


@register_format(dims=3, suffixes=[".nii", ".nii.gz"], size=_size)
def read_nifti(path: Path, request: Request) -> Sample:
    """One volume, in the usual orientation. A fourth axis holds the channels."""
    with optional_library("nibabel", "medical", f"{path} is a NIfTI file") as nibabel:
        image = nibabel.load(path, mmap=False)
        limits.check_values(path, image.shape, 3)
        if len(image.shape) < 3 or sum(size > 1 for size in image.shape[3:]) > 1:
            raise TorchcapsError(f"{path} has shape {image.shape}, but --dims 3 needs one volume")
        if image.get_data_dtype().kind not in "buif":
            raise TorchcapsError(f"{path} holds {image.get_data_dtype()}, not plain intensities")
        # nibabel allocates what the header declares before it reads.
        size = math.prod(image.shape) * image.get_data_dtype().itemsize
        ratio = limits.DEFLATE_RATIO if path.suffix.casefold() == ".gz" else 1
        if size > path.stat().st_size * ratio:
            raise TorchcapsError(f"{path} is cut short: it declares {size:,} bytes of data")
        stored = image.get_fdata(dtype=np.float32).reshape(*image.shape[:3], -1)
    affine = image.affine.copy()
    affine[:3] *= _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1)
    sample = replace(oriented(stored, affine), modality=_modality(path, image.header))
    if image.get_data_dtype() == np.uint8 and (image.dataobj.slope, image.dataobj.inter) == (1, 0):
        sample = replace(sample, window=BYTE)
    if image.header["sform_code"] or image.header["qform_code"]:
        return sample
    return replace(sample, affine=None, caveats=(UNORIENTED,))


def _modality(path: Path, header: Any) -> str | None:
    """As dcm2niix leaves it: in a JSON file beside the scan, or as an echo time in the header."""
    sidecar = path.with_name(path.name.removesuffix(".gz")).with_suffix(".json")
    with suppress(OSError, ValueError, KeyError, TypeError):
        return str(json.loads(sidecar.read_bytes())["Modality"])
    return "MR" if header["descrip"].item().startswith(b"TE=") else None
