"""JSON Schemas, generated from the code by `python -m cotbox_clinic.schemas`."""
