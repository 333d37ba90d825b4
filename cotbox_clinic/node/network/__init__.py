"""The DICOM and DICOMweb protocols."""
