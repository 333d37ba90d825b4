"""The filter options of `audit list`, `audit stats` and `audit export`."""

from typing import Annotated

from typer import Option

from cotbox_clinic.cli.options import add_option_group
from cotbox_clinic.errors import UsageError

# The metavar (None for a boolean flag) and the help text of each filter.
FILTERS = {
    "patient": ("ID|NAME", "A patient ID, or a family name with or without given names."),
    "accession": ("NUMBER", "An accession number."),
    "study": ("UID", "A Study Instance UID."),
    "report": ("UID", "A report's SOP Instance UID."),
    "since": ("DATE", "Asked on or after: 2026-03-14, 14 Mar 2026, 2026-03, yesterday, 7d."),
    "until": ("DATE", "Asked on or before."),
    "on": ("DATE", "Asked on that day, or in that month or year."),
    "modality": ("CODE", "CR, DX, CT, ..."),
    "sender": ("NAME", "The sender's AE title, or the account that asked."),
    "question": ("TEXT", "Any part of the question."),
    "answer": ("TEXT", "The whole answer."),
    "status": ("STATUS", "answered, indeterminate, out_of_scope or failed."),
    "model": ("NAME", "The model's name."),
    "min_confidence": ("P", "Inclusive lower bound: 0.8 or 80%."),
    "max_confidence": ("P", "Inclusive upper bound."),
    "verdict": ("VERDICT", "agree, disagree or none."),
    "changed": (None, "Adaptation changed the answer."),
    "disagreed": (None, "The image and the crop gave different answers in some epoch."),
}


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _build_annotation(name: str) -> object:
    metavar, help_text = FILTERS[name]
    option = Option(_format_flag(name), metavar=metavar, help=help_text)
    return Annotated[str | None, option] if metavar else Annotated[bool | None, option]


def _collect_filters(values: dict[str, str | bool | None]) -> dict[str, str]:
    for name, value in values.items():
        # An unset shell variable must not widen an export from one patient to all.
        if isinstance(value, str) and not value.strip():
            raise UsageError(f"{_format_flag(name)} is empty. Give it a value, or omit it.")
    return {name: str(value) for name, value in values.items() if value}


add_filter_options = add_option_group("filters", {name: _build_annotation(name) for name in FILTERS}, _collect_filters)
