"""Searching trails."""
