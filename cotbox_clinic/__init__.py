"""Answer questions about DICOM studies, with an evidence box, a Structured Report and an audit trail for each answer.

`Client` is the entry point. The public names are imported on first use, so importing the package loads no library.
Type checkers read them from `__init__.pyi`.
"""

from importlib import import_module

__version__ = "0.1.0"
__all__ = [
    "Client",
    "ClinicError",
    "ConflictError",
    "InvalidInputError",
    "ModelLoadError",
    "ModelLoader",
    "ModelSettings",
    "NotFoundError",
    "Predictor",
    "Result",
    "SkippedFilesWarning",
    "StudiesFailedError",
    "TrailSummary",
    "TransientError",
    "UsageError",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    errors = import_module("cotbox_clinic.errors")
    return getattr(errors if hasattr(errors, name) else import_module("cotbox_clinic.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
