"""`audit verify`, `checkpoint` and `replay`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from cotbox_clinic.cli.context import open_database
from cotbox_clinic.cli.options import ConfigFile, Json, ModelOverrides, TrailId, add_model_options
from cotbox_clinic.cli.output import print_table
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.services.local_user import get_current_user

app = typer.Typer()

MAX_DIFFERENCES_SHOWN = 12


@app.command("verify")
def verify_chain(
    checkpoint_file: Annotated[
        Path | None, Option("--checkpoint", metavar="FILE", help="Also check against these saved checkpoints.")
    ] = None,
    as_json: Json = False,
    config_file: ConfigFile = None,
) -> None:
    """Check that no record was altered, removed, inserted or reordered."""
    from cotbox_clinic.audit.chain.checkpoints import create_checkpoint, read_checkpoints
    from cotbox_clinic.audit.chain.verify import describe_record, find_first_violation
    from cotbox_clinic.database import begin_read_snapshot

    checkpoints = read_checkpoints(checkpoint_file) if checkpoint_file else []
    with open_database(config_file) as (_, engine), begin_read_snapshot(engine) as connection:
        if violation := find_first_violation(connection, checkpoints):
            if as_json:
                print(json.dumps({"intact": False, **asdict(violation)}))
            record = "" if violation.position is None else f"{describe_record(connection, violation.position)} "
            raise ClinicError(f"The audit trail is not intact: {record}{violation.explanation}.")
        head = create_checkpoint(connection)
    if as_json:
        summary = {"intact": True, "records": head.position, "hash": head.hash, "checkpoints": len(checkpoints)}
        print(json.dumps(summary))
    elif checkpoints:
        pinned_count = max(checkpoint.position for checkpoint in checkpoints)
        print(f"Intact: {head.position} records, of which the checkpoints pin the first {pinned_count}.")
    else:
        print(f"Intact: {head.position} records. Only --checkpoint can show that the whole chain was not rebuilt.")


@app.command("checkpoint")
def print_checkpoint(
    output_file: Annotated[Path | None, Option("--out", metavar="FILE", help="Also append it to this file.")] = None,
    as_json: Json = False,  # A checkpoint is always JSON.
    config_file: ConfigFile = None,
) -> None:
    """Print the chain's length and last hash, to keep where the database's administrators cannot write."""
    from cotbox_clinic.audit.chain.checkpoints import create_checkpoint

    with open_database(config_file) as (_, engine), engine.connect() as connection:
        line = json.dumps(asdict(create_checkpoint(connection)))
    if output_file:
        with output_file.open("a", encoding="utf-8") as file:
            # An editor may have removed the final newline.
            file.write(f"{line}\n" if output_file.read_bytes()[-1:] in b"\n" else f"\n{line}\n")
    print(line)


@app.command("replay")
@add_model_options("name", "grounder", "device", "precision")
def run_replay(
    context: typer.Context,
    trail_id: TrailId,
    model_overrides: ModelOverrides,
    as_json: Json = False,
    config_file: ConfigFile = None,
) -> None:
    """Repeat a trail's inference on its stored image, with its model unless another is named. Exit 1 if it differs."""
    from cotbox_clinic.services.model_loader import load_model
    from cotbox_clinic.services.replay import replay_trail

    overridden_keys, model_loader = {key for key, value in model_overrides.items() if value}, context.obj or load_model
    with open_database(config_file, model=model_overrides) as (config, engine):
        actor = get_current_user()
        trail_id, result = replay_trail(engine, trail_id, config.model, overridden_keys, model_loader, actor)
    if as_json:
        print(json.dumps({"trail_id": trail_id, "same": not result.differences, **asdict(result)}))
    else:
        count = len(result.differences)
        print(f"Different in {count} values." if count else "The same result, and the same at every epoch.")
        tables = {"Differs": result.differences[:MAX_DIFFERENCES_SHOWN], "Changed since": result.changed_since}
        for title, differences in tables.items():
            if differences:
                print_table([(title, "Then", "Now"), *((each.what, each.then, each.now) for each in differences)], "  ")
        if count and not result.changed_since:
            print("The model and the libraries are unchanged. The processor or the number of threads may differ.")
    raise typer.Exit(1 if result.differences else 0)
