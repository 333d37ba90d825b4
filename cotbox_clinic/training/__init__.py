"""Data sets, metrics, evaluation, tuning and calibration."""
