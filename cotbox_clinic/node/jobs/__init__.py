"""The job queue, and the execution of one job."""
