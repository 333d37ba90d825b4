"""A model's files, in a directory or on the model hub. Files on disk need no network call. Imports no torch."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub

from cotbox_clinic.errors import ModelLoadError

CONFIG_FILENAME = "config.json"
_WEIGHT_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_CONFIG_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model")
_HUB_TIMEOUT_SECONDS = 15
_SAMPLES_PER_FILE = 256


@dataclass(frozen=True)
class ModelCheckpoint:
    name: str
    """A hub id or a directory."""
    revision: str = "main"
    base: Path = Path()
    """The directory against which a relative `name` is resolved."""
    with_code: bool = False

    def __str__(self) -> str:
        return str(self.local_directory or self.name)

    @property
    def local_directory(self) -> Path | None:
        directory = self.base / Path(self.name).expanduser()
        return directory.resolve() if directory.is_dir() else None

    def find_downloaded_directory(self) -> Path | None:
        if self.local_directory:
            return self.local_directory
        try:
            directory = self._download_snapshot(_WEIGHT_PATTERNS[0], local_files_only=True)
        except (OSError, ValueError):
            return None
        return directory if _list_weight_files(directory) else None

    def download_files(self) -> Path:
        """Return the checkpoint's directory, downloading the files if they are not on disk."""
        if directory := self.find_downloaded_directory():
            return directory
        with self._translate_hub_errors():
            return self._download_snapshot(self._hub_weight_pattern)

    @cached_property
    def config(self) -> dict[str, Any]:
        """The contents of config.json. No other file is downloaded."""
        if directory := self.find_downloaded_directory():
            path = directory / CONFIG_FILENAME
        else:
            with self._translate_hub_errors():
                path = Path(hub.hf_hub_download(self.name, CONFIG_FILENAME, revision=self._hub_info.sha))
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise ModelLoadError(f"Cannot read {path}: {error}. Check that the directory contains a model.") from error

    def overflows_in_float16(self) -> bool:
        """Gemma's activations exceed the float16 maximum, alone or as another model's text decoder."""
        configs = self.config, self.config.get("text_config") or {}
        return any("gemma" in str(config.get("model_type")) for config in configs)

    def get_vision_tower(self) -> "ModelCheckpoint | None":
        """Return the vision tower if it is a separate checkpoint, as in the original LLaVA layout."""
        name = self.config.get("mm_vision_tower")
        return ModelCheckpoint(name, base=self.local_directory or self.base) if name else None

    def estimate_parameter_count(self) -> float:
        """Return an estimate that does not require downloading the weights."""
        if directory := self.find_downloaded_directory():
            byte_count = sum(path.stat().st_size for path in _list_weight_files(directory))
        elif self._hub_info.safetensors:
            return self._hub_info.safetensors.total
        else:
            files = self._hub_info.siblings or []
            byte_count = sum(file.size or 0 for file in files if fnmatch(file.rfilename, self._hub_weight_pattern))
        return byte_count / (4 if "float32" in (self.config.get("dtype"), self.config.get("torch_dtype")) else 2)

    def get_version(self) -> str:
        """Return the hub commit or, for a local directory, a hash of blocks sampled evenly from the weight files."""
        if not self.local_directory:
            return self.download_files().name
        digest = hashlib.sha256()
        for path in _list_weight_files(self.local_directory):
            size = path.stat().st_size
            with path.open("rb") as file:
                for sample in range(_SAMPLES_PER_FILE):
                    file.seek(size * sample // _SAMPLES_PER_FILE)
                    digest.update(file.read(4096))
        return f"local-{digest.hexdigest()[:16]}"

    def _download_snapshot(self, weights: str, local_files_only: bool = False) -> Path:
        # Subdirectories contain exports for other runtimes, often larger than the model.
        return Path(
            hub.snapshot_download(
                self.name,
                revision=self.revision,
                allow_patterns=[*_CONFIG_PATTERNS, weights, *(["*.py"] if self.with_code else [])],
                ignore_patterns=["*/*"],
                local_files_only=local_files_only,
            )
        )

    @cached_property
    def _hub_info(self) -> "hub.ModelInfo":
        """Requested before any download, because this call fails at once if the hub is unreachable."""
        with self._translate_hub_errors():
            return hub.model_info(self.name, revision=self.revision, files_metadata=True, timeout=_HUB_TIMEOUT_SECONDS)

    @property
    def _hub_weight_pattern(self) -> str:
        for pattern in _WEIGHT_PATTERNS:
            if any(fnmatch(file.rfilename, pattern) for file in self._hub_info.siblings or []):
                return pattern
        raise ModelLoadError(f"{self.name} has no weights in safetensors or PyTorch format.")

    @contextmanager
    def _translate_hub_errors(self) -> Iterator[None]:
        from huggingface_hub import errors

        try:
            yield
        except ModelLoadError:
            raise
        except errors.OfflineModeIsEnabled as error:
            raise ModelLoadError(
                f"{self.name} is not downloaded, and HF_HUB_OFFLINE is set. Unset it, or copy the model cache here."
            ) from error
        except errors.GatedRepoError as error:
            raise ModelLoadError(
                f"{self.name} is gated. Accept its terms on the model hub, then set HF_TOKEN or run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise ModelLoadError(f"{self.name} has no revision {self.revision!r} on the model hub.") from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise ModelLoadError(
                f"{self.name} is neither a directory nor a model on the hub. Check its spelling; if it is private, "
                "set HF_TOKEN."
            ) from error
        except Exception as error:  # The hub's HTTP client, a proxy and a full disk share no base class.
            cause = (str(error).strip() or type(error).__name__).splitlines()[0][:160]
            raise ModelLoadError(
                f"Cannot download {self.name} from the model hub: {cause}\n"
                "Check the connection, or run `cotbox-clinic models download` elsewhere and copy the model cache here."
            ) from error


def _list_weight_files(directory: Path) -> list[Path]:
    """Return the weight files, or an empty list if an interrupted download left a shard missing."""
    for pattern in _WEIGHT_PATTERNS:
        files = sorted(directory.glob(pattern))
        if files and ("-of-" not in files[0].stem or files[0].stem.endswith(f"-of-{len(files):05}")):
            return files
    return []
