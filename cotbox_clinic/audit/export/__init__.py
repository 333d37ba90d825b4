"""Exports of trails as tables and as data sets."""
