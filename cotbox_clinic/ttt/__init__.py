"""The CoTBox-TTT algorithm. Independent of DICOM, the database and the model families."""
