"""Data set readers and training examples."""
