"""`audit purge`."""

import json
import sys
from typing import Annotated

import typer
from typer import Option

from cotbox_clinic.cli.context import open_database, tolerate_invalid_dicom
from cotbox_clinic.cli.options import ConfigFile, Json
from cotbox_clinic.errors import UsageError
from cotbox_clinic.services.local_user import get_current_user

app = typer.Typer()


@app.command("purge")
@tolerate_invalid_dicom()
def run_purge(
    patient: Annotated[str | None, Option(metavar="ID", help="Exactly this patient ID.")] = None,
    study: Annotated[str | None, Option(metavar="UID", help="This study.")] = None,
    trail: Annotated[str | None, Option(metavar="ID", help="This trail, and the others of its report.")] = None,
    older_than: Annotated[str | None, Option(metavar="AGE", help="Everything older: 90d, 6 months, 10y.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only count the trails.")] = False,
    is_confirmed: Annotated[bool, Option("--yes", help="Do not ask for confirmation.")] = False,
    rewrite: Annotated[
        bool, Option(help="Rewrite the database, so that no copy stays in its free space. Writers wait meanwhile.")
    ] = True,
    as_json: Json = False,
    config_file: ConfigFile = None,
) -> None:
    """Permanently erase identifiers, images and reports. Answers and verdicts stay, and the chain still verifies."""
    from cotbox_clinic.services.purge import PurgeKind, PurgeSelector, count_selected_trails, purge_trails

    values: dict[PurgeKind, str | None] = {"patient": patient, "study": study, "trail": trail, "age": older_than}
    selectors = [PurgeSelector(kind, value.strip()) for kind, value in values.items() if value and value.strip()]
    if len(selectors) != 1:
        raise UsageError("Give exactly one of --patient, --study, --trail and --older-than.")
    with open_database(config_file) as (config, engine):
        trail_count = count_selected_trails(engine, selectors[0])
        if not dry_run:
            if not is_confirmed:
                _confirm_purge(trail_count)
            trail_count = purge_trails(engine, config, selectors[0], vacuum=rewrite, actor=get_current_user())
    if as_json:
        print(json.dumps({"trails": trail_count, "dry_run": dry_run}))
    else:
        print(f"{'Would erase' if dry_run else 'Erased'} the identifiers and images of {trail_count} trail(s).")


def _confirm_purge(trail_count: int) -> None:
    scope = f"the identifiers and images of {trail_count} trail(s)"
    if not sys.stdin.isatty():
        raise UsageError(f"This would permanently erase {scope}. Add --yes.")
    typer.confirm(f"Permanently erase {scope}?", abort=True, err=True)
