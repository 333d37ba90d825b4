"""Errors raised for a file that cannot be rendered."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cotbox_clinic.errors import ClinicError, InvalidInputError


class DicomReadError(InvalidInputError):
    """Raised where the path is unknown. The message is stored in trails, so it must omit patient identifiers."""

    remedy = "Copy or export it again from its source."


class NotAnImageError(DicomReadError):
    """The file is intact, but is not an image that can be examined."""

    remedy = "Give a DICOM image instead."


class ArchiveError(NotAnImageError):
    """The file is an archive, which may contain DICOM files."""

    remedy = "Extract it, and give the resulting file or directory."


class UnsupportedFileError(DicomReadError):
    """The file exceeds a limit or has an unsupported encoding."""

    remedy = "Export it in another form; docs/imaging.md lists the encodings and limits."


class UnreadableFileError(InvalidInputError):
    """A read error with its `path`. `damaged` is False for an intact file that is not an image."""

    def __init__(self, path: Path, reason: str, damaged: bool = True, remedy: str = DicomReadError.remedy) -> None:
        super().__init__(path, reason, damaged, remedy)
        self.path, self.reason, self.damaged, self.remedy = path, reason, damaged, remedy

    def __str__(self) -> str:
        return f"{self.path}: {self.reason}. {self.remedy}"


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Raise a DicomReadError, or any exception that is not a ClinicError, as an UnreadableFileError for `path`."""
    try:
        yield
    except DicomReadError as error:
        raise UnreadableFileError(path, str(error), not isinstance(error, NotAnImageError), error.remedy) from error
    except ClinicError:
        raise
    except MemoryError as error:
        raise UnreadableFileError(
            path, "there is not enough memory to read it", remedy="Free some, and try again."
        ) from error
    except Exception as error:
        # pydicom parses values lazily and raises many exception types. Its messages quote values, so they are omitted.
        if reason := getattr(error, "strerror", None):
            raise UnreadableFileError(path, reason, remedy="Check the path and its permissions.") from error
        raise UnreadableFileError(path, f"the file is damaged ({type(error).__name__})") from error
