"""NIfTI volumes, through the extra `medical`."""

from pathlib import Path

import numpy as np

from torchcaps.data import limits
from torchcaps.data.io.formats import optional_library, register_format
from torchcaps.data.request import Request
from torchcaps.data.sample import Sample, Shape
from torchcaps.errors import TorchcapsError

_MILLIMETRES = {1: 1e3, 3: 1e-3}  # by the header's code: metres and microns
_UNORIENTED = "no orientation is recorded, so left and right may be swapped"


def _size(path: Path) -> Shape:
    with optional_library("nibabel", "medical", f"{path} is a NIfTI file") as nibabel:
        return tuple(map(int, nibabel.load(path).shape))


@register_format(dims=3, suffixes=[".nii", ".nii.gz"], size=_size)
def read_nifti(path: Path, request: Request) -> Sample:
    """Axial slices from the feet up, seen from above, with the face at the top.

    A fourth axis holds the channels.
    """
    with optional_library("nibabel", "medical", f"{path} is a NIfTI file") as nibabel:
        image = nibabel.load(path, mmap=False)
        limits.check_values(path, image.shape, 3)
        if len(image.shape) < 3 or sum(size > 1 for size in image.shape[3:]) > 1:
            raise TorchcapsError(f"{path} has shape {image.shape}, but --dims 3 needs one volume")
        if image.get_data_dtype().kind not in "buif":
            raise TorchcapsError(f"{path} holds {image.get_data_dtype()}, not plain intensities")
        turn = nibabel.orientations.io_orientation(image.affine)
        stored = image.get_fdata(dtype=np.float32).reshape(*image.shape[:3], -1)
        values = nibabel.orientations.apply_orientation(stored, turn).T[:, :, ::-1]
        affine = image.affine @ nibabel.orientations.inv_ornt_aff(turn, image.shape[:3])
    # That is from (right, anterior, superior), whose order and middle axis are now reversed.
    affine = affine @ [[0, 0, 1, 0], [0, -1, 0, values.shape[2] - 1], [1, 0, 0, 0], [0, 0, 0, 1]]
    affine[:3] *= _MILLIMETRES.get(int(image.header["xyzt_units"]) % 8, 1)
    is_oriented = image.header["sform_code"] or image.header["qform_code"]
    return Sample(
        values,
        spacing=tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist()),
        affine=affine if is_oriented else None,
        caveats=() if is_oriented else (_UNORIENTED,),
    )
