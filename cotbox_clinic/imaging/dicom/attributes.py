"""Tolerant reading of attributes, which may be absent, empty, multi-valued or malformed."""

import math
from collections.abc import MutableSequence
from typing import Any

from pydicom import Dataset
from pydicom.datadict import dictionary_VM, keyword_dict
from pydicom.errors import BytesLengthException
from pydicom.tag import BaseTag

from cotbox_clinic.imaging import limits
from cotbox_clinic.imaging.errors import UnsupportedFileError

GB2312_ESCAPE = "\x1b$)A"  # pydicom decodes ISO 2022 IR 58 but leaves this in the text.


def read_values(dataset: Dataset, keyword: str) -> list[Any]:
    """Return the values of `keyword`, or [] if it is absent, empty or unparsable.

    Raises:
        UnsupportedFileError: The encoded value is longer than `limits.MAX_VALUE_BYTES`.
    """
    tag = BaseTag(keyword_dict[keyword])
    if tag not in dataset:
        return []
    if getattr(dataset.get_item(tag, keep_deferred=True), "length", 0) > limits.MAX_VALUE_BYTES:
        raise UnsupportedFileError(f"its {keyword} is longer than the limit of {limits.MAX_VALUE_BYTES >> 20} MiB")
    try:
        value = dataset[tag].value
    except (BytesLengthException, NotImplementedError, OverflowError, TypeError, ValueError):
        return []
    if isinstance(value, MutableSequence):
        return list(value)
    return [] if value is None or value == "" else [value]


def read_text(dataset: Dataset, keyword: str) -> str:
    """Return the values of `keyword` joined by backslashes, without padding or GB2312_ESCAPE."""
    return "\\".join(str(value) for value in read_values(dataset, keyword)).replace(GB2312_ESCAPE, "").strip(" \0")


def read_numbers(dataset: Dataset, keyword: str) -> list[float]:
    """Return the values of `keyword`, or [] unless all are finite numbers."""
    tokens = [str(value) for value in read_values(dataset, keyword) if value != ""]
    if len(tokens) == 1 and "," in tokens[0]:
        tokens = _split_at_commas(tokens[0], dictionary_VM(keyword))
    try:
        numbers = [float(token.replace(",", ".")) for token in tokens]
    except ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def _split_at_commas(value: str, multiplicity: str) -> list[str]:
    """Split a `value` without backslashes at the commas that separate values, and keep its decimal commas.

    `multiplicity` is the attribute's VM in the data dictionary, such as "2" or "1-n".
    """
    parts = value.split(",")
    if ";" in value:
        return value.split(";")
    if not multiplicity.isdigit():
        return parts if "." in value or len(parts) > 2 else [value]
    if len(parts) == 2 * int(multiplicity):
        return [f"{whole},{fraction}" for whole, fraction in zip(parts[::2], parts[1::2], strict=True)]
    return parts if len(parts) == int(multiplicity) else [value]


def read_integer(dataset: Dataset, keyword: str, default: int = 0) -> int:
    numbers = read_numbers(dataset, keyword)
    return int(numbers[0]) if numbers else default


def read_first_item(dataset: Dataset, keyword: str) -> Dataset:
    """Return the first item of the sequence `keyword`, or an empty data set."""
    return next((item for item in read_values(dataset, keyword) if isinstance(item, Dataset)), Dataset())
