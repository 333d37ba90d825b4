"""Encoders of the DICOM objects that are sent."""
