"""DICOM files that state their patients."""

from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, SecondaryCaptureImageStorage


def write_patients(root, images, labels, patients, bits=8):
    for index, (image, label, patient) in enumerate(zip(images, labels, patients, strict=True)):
        file = Dataset()
        file.file_meta = FileMetaDataset()
        file.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        file.SOPClassUID, file.PatientID = SecondaryCaptureImageStorage, patient
        file.set_pixel_data(image, "MONOCHROME2", bits)
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        file.save_as(root / f"{label}/{index}.dcm", enforce_file_format=True)
    return root
