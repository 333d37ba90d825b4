"""Verdicts, and the verification and withdrawal of reports."""
