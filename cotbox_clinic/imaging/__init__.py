"""DICOM parsing, frame selection and rendering to RGB. Independent of the models."""
