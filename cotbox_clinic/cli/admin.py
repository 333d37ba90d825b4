"""`init`, `doctor` and `backup`."""

from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from cotbox_clinic.cli.context import open_database, tolerate_invalid_dicom
from cotbox_clinic.cli.options import ConfigFile
from cotbox_clinic.cli.output import print_line
from cotbox_clinic.errors import ClinicError, ConflictError

app = typer.Typer()


@app.command("init")
def write_config_file(config_file: ConfigFile = None) -> None:
    """Write a commented config file."""
    from cotbox_clinic.config import get_config_path

    path = get_config_path(config_file)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    try:
        path.touch(mode=0o600, exist_ok=False)
    except FileExistsError:
        raise ConflictError(f"{path} exists already. Edit it, or name another file with --config.") from None
    path.write_bytes((files("cotbox_clinic") / "config.toml").read_bytes())
    flag = f" --config {config_file}" if config_file else ""
    print(f"Wrote {path}. Edit it, then run `cotbox-clinic doctor{flag}`.")


@app.command("doctor")
@tolerate_invalid_dicom()
def run_diagnostics(
    no_worker: Annotated[bool, Option("--no-worker", help="Skip the model, as `listen --no-worker` does.")] = False,
    config_file: ConfigFile = None,
) -> None:
    """Check the config, database, workers, disks, port, certificates, peers and model, and say how to fix each."""
    from cotbox_clinic.config import get_config_path, load_config
    from cotbox_clinic.logs import configure_logging, format_error
    from cotbox_clinic.services.diagnostics import iterate_checks

    configure_logging("WARNING")
    config, path = load_config(config_file), get_config_path(config_file)
    print("ok    config:", path if path.exists() else f"there is no {path}, so the defaults apply")
    failed_checks = []
    for name, run_check in iterate_checks(config, with_model=not no_worker):
        try:
            line = f"ok    {name}: {run_check()}"
        except (ClinicError, OSError) as error:
            line = f"FAIL  {name}: {format_error(error)}"
            failed_checks.append(name)
        print_line(line)
    if failed_checks:
        raise ClinicError(f"Fix the failed checks ({', '.join(failed_checks)}), then run `doctor` again.")


@app.command("backup")
def run_backup(
    directory: Annotated[Path, Argument(metavar="DIR", help="A new directory.")], config_file: ConfigFile = None
) -> None:
    """Copy the database, the reports, the spool and the config file. The node may be running."""
    from cotbox_clinic.config import get_config_path
    from cotbox_clinic.services.backup import create_backup

    with open_database(config_file) as (config, engine):
        create_backup(config, engine, get_config_path(config_file), directory)
    print(f"The backup in {directory} is complete. It contains patient data.")
