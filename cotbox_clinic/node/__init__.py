"""The DICOM node: networking, ingest, the job queue, the outbox and process management."""
