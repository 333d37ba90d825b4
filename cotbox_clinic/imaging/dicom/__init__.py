"""Reading DICOM files and their attributes within fixed limits."""
