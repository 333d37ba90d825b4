"""Reading a TOML file that a user wrote, with errors that name the cause and quote no value."""

import re
import tomllib
import unicodedata
from pathlib import Path
from typing import Any

from cotbox_clinic.errors import InvalidInputError


def read_toml(path: Path) -> dict[str, Any]:
    """Raise InvalidInputError if `path` is not valid TOML in UTF-8, and OSError if it cannot be read."""
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise InvalidInputError(f"{path} is not valid TOML: {error}{_describe_character(text, str(error))}") from None


def _describe_character(text: str, error: str) -> str:
    """Name the character at the error's position if it is typical of text pasted from a web page or an email."""
    position = re.search(r"at line (\d+), column (\d+)", error)
    character = text.split("\n")[int(position[1]) - 1][int(position[2]) - 1 :][:1] if position else ""
    if character == "`":
        return ". Remove the Markdown code fence or backquote there."
    if character.isascii():
        return ""
    return f". The character there is {unicodedata.name(character, ascii(character))}; retype it in plain ASCII."
