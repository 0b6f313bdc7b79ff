"""The one orientation of all volumes whose files say how they lie in the patient."""

import numpy as np

from torchcaps.data.io.formats import optional_library
from torchcaps.data.sample import Sample

UNORIENTED = "no orientation is recorded, so left and right may be swapped"


def oriented(stored: np.ndarray, affine: np.ndarray) -> Sample:
    """Axial slices from the feet up, seen from above, with the face at the top.

    Args:
        stored: Three axes in any order and direction, then the channels.
        affine: From a place along those axes to millimetres right, anterior and superior.
    """
    with optional_library("nibabel", "medical", "a scan has to be turned") as nibabel:
        turn = nibabel.orientations.io_orientation(affine)
        values = nibabel.orientations.apply_orientation(stored, turn).T[:, :, ::-1]
        affine = affine @ nibabel.orientations.inv_ornt_aff(turn, stored.shape[:3])
    # That is from (right, anterior, superior), whose order and middle axis are now reversed.
    affine = affine @ [[0, 0, 1, 0], [0, -1, 0, values.shape[2] - 1], [1, 0, 0, 0], [0, 0, 0, 1]]
    spacing = tuple(np.linalg.norm(affine[:3, :3], axis=0).tolist())
    return Sample(values, spacing=spacing, affine=affine)
