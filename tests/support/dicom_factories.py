"""Synthetic DICOM data sets. Keyword arguments are attributes by DICOM keyword; None removes the attribute."""

import random

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

PATCH_VALUE = 4095
PATIENT = {"PatientName": "Test^Patient", "PatientID": "P001", "PatientBirthDate": "19700101", "PatientSex": "O"}


def make_item(**attributes):
    return set_attributes(Dataset(), **attributes)


def set_attributes(dataset, **attributes):
    for keyword, value in attributes.items():
        if value is None:
            dataset.pop(keyword, None)
        else:
            setattr(dataset, keyword, value)
    return dataset


def make_gradient(rows=64, columns=64, patch=None):
    """Return a 12-bit gradient up to 2000, with a white `patch` (x1, y1, x2, y2) that the fake predictor detects."""
    pixels = np.add.outer(np.linspace(0, 1000, rows), np.linspace(0, 1000, columns)).astype(np.uint16)
    if patch:
        x1, y1, x2, y2 = patch
        pixels[y1:y2, x1:x2] = PATCH_VALUE
    return pixels


def make_study_attributes(**attributes):
    """Return the attributes that the files of one study share, as in `make_radiograph(**study)`."""
    return {"StudyInstanceUID": uid.generate_uid(), **attributes}


def make_instance(**attributes):
    """Return an instance without pixel data, in a new study and series."""
    dataset = make_item(
        **PATIENT,
        SOPClassUID=uid.BasicTextSRStorage,
        Modality="SR",
        SOPInstanceUID=uid.generate_uid(),
        SeriesInstanceUID=uid.generate_uid(),
        StudyInstanceUID=uid.generate_uid(),
        StudyDate="20240102",
        StudyTime="120000",
        StudyID="1",
        AccessionNumber="A001",
        ReferringPhysicianName="",
        Manufacturer="Test",
        SeriesNumber=1,
        InstanceNumber=1,
    )
    set_attributes(dataset, **attributes)
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def make_image(pixels, color=False, **attributes):
    """`pixels` is ([frames,] rows, columns), with a last axis of 3 if `color`."""
    *frames, rows, columns = pixels.shape[:-1] if color else pixels.shape
    bits = 8 * pixels.itemsize
    defaults = {
        "SOPClassUID": uid.SecondaryCaptureImageStorage,
        "Modality": "OT",
        "Rows": rows,
        "Columns": columns,
        "NumberOfFrames": frames[0] if frames else None,
        "SamplesPerPixel": 3 if color else 1,
        "PlanarConfiguration": 0 if color else None,
        "PhotometricInterpretation": "RGB" if color else "MONOCHROME2",
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": attributes.get("BitsStored", bits) - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.tobytes(),
    }
    return make_instance(**defaults | attributes)


def _make_twelve_bit_image(pixels, **attributes):
    defaults = {"BitsStored": 12, "WindowCenter": 2048, "WindowWidth": 4096, "ImageType": ["ORIGINAL", "PRIMARY"]}
    return make_image(pixels, **defaults | attributes)


def make_radiograph(rows=64, columns=64, patch=None, **attributes):
    """A PA chest radiograph."""
    defaults = {
        "SOPClassUID": uid.ComputedRadiographyImageStorage,
        "Modality": "CR",
        "BodyPartExamined": "CHEST",
        "ViewPosition": "PA",
    }
    return _make_twelve_bit_image(make_gradient(rows, columns, patch), **defaults | attributes)


def make_ct_slice(z=0.0, rows=64, columns=64, patch=None, **attributes):
    defaults = {
        "SOPClassUID": uid.CTImageStorage,
        "Modality": "CT",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "ImagePositionPatient": [0, 0, z],
        "ImageOrientationPatient": [1, 0, 0, 0, 1, 0],
        "PixelSpacing": [1, 1],
        "RescaleSlope": 1,
        "RescaleIntercept": -1024,
        "WindowCenter": 1024,
    }
    return _make_twelve_bit_image(make_gradient(rows, columns, patch), **defaults | attributes)


def write_ct_series(directory, slices=10, patch_on=(), patch=(10, 20, 22, 28), **attributes):
    """Save a series whose file names and Instance Numbers are shuffled; return its paths in geometric order.

    The slices at the indices `patch_on`, counted from 0 in that order, have the patch.
    """
    shared = (
        make_study_attributes(SeriesInstanceUID=uid.generate_uid(), FrameOfReferenceUID=uid.generate_uid()) | attributes
    )
    numbers = random.Random(slices).sample(range(1, slices + 1), slices)
    return [
        save_dataset(
            make_ct_slice(2.5 * index, patch=patch if index in patch_on else None, InstanceNumber=number, **shared),
            directory / f"{shared['SeriesInstanceUID'][-8:]}-{number:05}.dcm",
        )
        for index, number in enumerate(numbers)
    ]


def make_cine(frames=5, patch_on=(), patch=(10, 20, 22, 28), rows=64, columns=64, **attributes):
    """Return a multi-frame image. The frames at the 0-based indices `patch_on` have the patch."""
    pixels = np.stack([make_gradient(rows, columns, patch if index in patch_on else None) for index in range(frames)])
    defaults = {"SOPClassUID": uid.XRayAngiographicImageStorage, "Modality": "XA"}
    return _make_twelve_bit_image(pixels, **defaults | attributes)


def make_enhanced_ct(z_positions, **attributes):
    """Return an Enhanced CT image with a frame at each of `z_positions`."""
    defaults = {
        "SOPClassUID": uid.EnhancedCTImageStorage,
        "Modality": "CT",
        "SharedFunctionalGroupsSequence": [
            make_item(PlaneOrientationSequence=[make_item(ImageOrientationPatient=[1, 0, 0, 0, 1, 0])])
        ],
        "PerFrameFunctionalGroupsSequence": [
            make_item(PlanePositionSequence=[make_item(ImagePositionPatient=[0, 0, z])]) for z in z_positions
        ],
    }
    return make_cine(len(z_positions), **defaults | attributes)


def make_slide(tiles=4, **attributes):
    """A whole-slide image, one row of tiles."""
    defaults = {
        "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
        "Modality": "SM",
        "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
        "TotalPixelMatrixRows": 32,
        "TotalPixelMatrixColumns": 32 * tiles,
    }
    return make_image(np.full((tiles, 32, 32, 3), (200, 120, 180), np.uint8), color=True, **defaults | attributes)


def save_dataset(dataset, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
