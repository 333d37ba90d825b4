"""Background tasks, process supervision and metrics."""
