"""Small DICOM and NIfTI files."""

import nibabel
import numpy as np
import pydicom


def write_dicom(path, pixels, **tags):
    """Grey pixels [H,W] or frames [D,H,W], in 12 bits of 16."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    dataset.set_pixel_data(pixels.astype(np.uint16), "MONOCHROME2", tags.get("BitsStored", 12))
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_nifti(path, volume, axes="RAS"):
    """A volume [D,H,W] as torchcaps shows it, stored with its axes running towards `axes`."""
    image = nibabel.Nifti1Image(volume[:, ::-1].T, np.eye(4))
    path.parent.mkdir(parents=True, exist_ok=True)
    codes = nibabel.orientations.axcodes2ornt
    turn = nibabel.orientations.ornt_transform(codes("RAS"), codes(axes))
    nibabel.save(image.as_reoriented(turn), path)
    return path
