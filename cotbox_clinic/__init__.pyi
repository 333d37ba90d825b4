from cotbox_clinic.api import (
    Client,
    ModelLoader,
    ModelSettings,
    Predictor,
    Result,
    SkippedFilesWarning,
    StudiesFailedError,
    TrailSummary,
)
from cotbox_clinic.errors import (
    ClinicError,
    ConflictError,
    InvalidInputError,
    ModelLoadError,
    NotFoundError,
    TransientError,
    UsageError,
)

__version__: str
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
