"""Conversion of arbitrary text to valid DICOM values. Every object is written in UTF-8."""

import unicodedata


def escape_invalid_characters(text: str, *, keep_line_breaks: bool = True) -> str:
    """Replace the characters that DICOM forbids with escape sequences such as `\\x07`."""
    return "".join(
        ascii(character)[1:-1]
        if unicodedata.category(character) in ("Cc", "Cs") and not (keep_line_breaks and character in "\r\n")
        else character
        for character in text
    )


def truncate_to_line(text: str, max_bytes: int) -> str:
    """Collapse whitespace and truncate to `max_bytes`. Validators and archives count bytes, not characters."""
    encoded = escape_invalid_characters(" ".join(text.split()), keep_line_breaks=False).encode()
    return (encoded if len(encoded) <= max_bytes else encoded[: max_bytes - 3] + b"...").decode(errors="ignore")


def to_single_value(text: str) -> str:
    """Escape invalid characters and replace backslashes, which would separate values."""
    return escape_invalid_characters(text, keep_line_breaks=False).replace("\\", "/")


def to_long_string(text: str) -> str:
    """Return a valid LO value."""
    return to_single_value(truncate_to_line(text, 64))
