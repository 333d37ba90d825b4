"""The directory layout of the spool."""

from pathlib import Path

from cotbox_clinic.config import Config


def get_incoming_directory(config: Config) -> Path:
    """Return the directory of the partial files that are still being received."""
    return config.spool_dir / "incoming"


def get_arrival_directory(config: Config, arrival_id: str, is_open: bool = False) -> Path:
    """Sealing an arrival renames its directory, so that a process wrongly declared dead can no longer add files."""
    return config.spool_dir / (f"{arrival_id}.open" if is_open else arrival_id)


def get_completion_marker(config: Config, arrival_id: str, is_open: bool = False) -> Path:
    """Return the path of the empty file which tells the sealing process that the transfer ended normally."""
    return get_arrival_directory(config, arrival_id, is_open) / "complete"


def get_image_path(config: Config, arrival_id: str, file_name: str) -> Path:
    return get_arrival_directory(config, arrival_id) / file_name


def get_lock_directory(config: Config) -> Path:
    """Return the directory in which each process of this host holds a lock on its own file while it runs."""
    return config.home / "running"
