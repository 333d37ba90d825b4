"""Decoding stored pixel values and converting them for display."""
