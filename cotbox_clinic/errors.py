"""Exceptions whose messages are shown to the user unchanged: one or two lines with the cause and the remedy."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class ClinicError(Exception):
    """The base class of expected failures. The command line exits with `exit_status`."""

    exit_status = 1


class UsageError(ClinicError):
    """An argument or option is invalid."""

    exit_status = 2


class NotFoundError(ClinicError):
    """The trail, job, account or other record that was named does not exist."""


class ConflictError(ClinicError):
    """The operation is not allowed in the record's current state."""


class InvalidInputError(ClinicError):
    """A file or a setting cannot be used, and retrying will not help."""


class ModelLoadError(ClinicError):
    """A model cannot be found, downloaded or loaded."""


class TransientError(ClinicError):
    """A peer, the database or a disk is unavailable, and retrying may help."""


def format_validation_error(error: "ValidationError") -> str:
    """Return one line that names each invalid key and its error."""
    problems = []
    for problem in error.errors():
        key = ".".join(str(part) for part in problem["loc"])
        message = "unknown key" if problem["type"] == "extra_forbidden" else problem["msg"]
        message = message.removeprefix("Value error, ")
        problems.append(f"{key}: {message}" if key else message)
    return "; ".join(problems)
