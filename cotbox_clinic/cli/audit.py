"""`audit list`, `show`, `stats` and `export`."""

import sys
from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from cotbox_clinic.cli import audit_integrity, audit_purge
from cotbox_clinic.cli.audit_options import add_filter_options
from cotbox_clinic.cli.context import open_database
from cotbox_clinic.cli.options import ConfigFile, Json, Limit, TrailId, resolve_limit
from cotbox_clinic.cli.output import print_json_lines, print_message, print_table
from cotbox_clinic.errors import UsageError
from cotbox_clinic.services.local_user import get_current_user

if TYPE_CHECKING:
    from cotbox_clinic.audit.statistics import ProportionEstimate

app = typer.Typer()
audit_app = typer.Typer(help="Search, export, verify, replay and purge the audit trail.", no_args_is_help=True)
app.add_typer(audit_app, name="audit")
audit_app.add_typer(audit_integrity.app)
audit_app.add_typer(audit_purge.app)


class Grouping(StrEnum):
    MONTH = "month"
    SCANNER = "scanner"
    QUESTION = "question"
    MODEL = "model"


class ExportFormat(StrEnum):
    CSV = "csv"
    JSONL = "jsonl"
    DATASET = "dataset"


@audit_app.command("list")
@add_filter_options
def list_trails(
    *,
    limit: Limit = None,
    least_certain: Annotated[bool, Option("--least-certain", help="Order by ascending confidence.")] = False,
    as_json: Json = False,
    config_file: ConfigFile = None,
    filters: dict[str, str],
) -> None:
    """List trails, newest first."""
    from cotbox_clinic.audit.formatting import format_person_name
    from cotbox_clinic.audit.query.dates import format_local_time
    from cotbox_clinic.audit.query.search import search_trails, summarize_trail

    limit = resolve_limit(limit, as_json)
    query_limit = limit + 1 if limit and not as_json else limit  # The extra row shows whether more match.
    with open_database(config_file) as (_, engine), engine.connect() as connection:
        trails = search_trails(connection, filters, "least_certain" if least_certain else "newest", query_limit)
        if as_json:
            print_json_lines(map(summarize_trail, trails))
            return
        rows = [
            (
                summary["trail_id"][:12],
                format_local_time(summary["asked_at"]),
                "(purged)" if summary["purged"] else summary["patient_id"] or "-",
                _truncate_text(format_person_name(summary["patient_name"] or "-"), 24),
                summary["modality"] or "-",
                _truncate_text(summary["question"], 40),
                _truncate_text(summary["answer"] or f"({summary['status'].replace('_', ' ')})", 24),
                "-" if summary["confidence"] is None else f"{summary['confidence']:.2f}",
                summary["verdict"] or "-",
            )
            for summary in map(summarize_trail, trails)
        ]
    if not rows:
        print("No trail matches." if filters else "There are no trails yet.")
        return
    headings = ("Trail", "Asked", "Patient", "Name", "Modality", "Question", "Answer", "Confidence", "Verdict")
    print_table([headings, *rows[:limit]])
    if limit and len(rows) > limit:
        print(f"These are the first {limit}. Narrow the search, or raise --limit.")


@audit_app.command("show")
def show_trail(trail_id: TrailId, as_json: Json = False, config_file: ConfigFile = None) -> None:
    """Show one trail, with its adaptation epochs and later events."""
    from cotbox_clinic.audit import formatting
    from cotbox_clinic.audit.query.search import list_trail_events, resolve_trail
    from cotbox_clinic.database import begin_read_snapshot

    with open_database(config_file) as (_, engine), begin_read_snapshot(engine) as connection:
        trail = resolve_trail(connection, trail_id)
        events = list_trail_events(connection, trail)
    if as_json:
        print_json_lines([trail | {"events": events}])
        return
    for title, section in formatting.format_trail_sections(trail).items():
        if title == "Result" and (epoch_rows := formatting.format_epoch_rows(trail)):
            print("Adaptation")
            print_table([formatting.EPOCH_HEADINGS, *epoch_rows], indent="  ")
        print(title)
        print_table([(label.ljust(12), text) for label, text in section.items()], indent="  ")
    if events:
        print("Afterwards")
        print_table(formatting.format_event_rows(events), indent="  ")


@audit_app.command("stats")
@add_filter_options
def show_statistics(
    *,
    groupings: Annotated[list[Grouping] | None, Option("--by", case_sensitive=False, help="Default: all.")] = None,
    as_json: Json = False,
    config_file: ConfigFile = None,
    filters: dict[str, str],
) -> None:
    """Count trails, abstentions, agreement with reviewers and turnaround."""
    from cotbox_clinic.audit.statistics import compute_statistics

    with open_database(config_file) as (_, engine), engine.connect() as connection:
        statistics = compute_statistics(connection, filters)
    sections = [statistics[name] for name in dict.fromkeys(["all", *(groupings or Grouping)])]
    if as_json:
        print_json_lines(asdict(row) for rows in sections for row in rows)
        return
    if not statistics["all"]:
        print("No trail matches.")
        return
    headings = ("Trails", "Out of scope", "Failed", "Abstained (95% CI)", "Agreed (95% CI)", "Median s", "90% s")
    table: list[tuple[object, ...]] = []
    for rows in sections:
        table += [("",) * 8, (rows[0].by.capitalize() if table else "", *headings)]
        for row in rows:
            counts = (row.trails, row.out_of_scope, row.failed)
            proportions = map(_format_proportion, (row.abstention, row.agreement))
            times = ("-" if seconds is None else f"{seconds:g}" for seconds in (row.median_seconds, row.p90_seconds))
            table.append((_truncate_text(row.group or "(unknown)", 40), *counts, *proportions, *times))
    print_table(table[1:])


@audit_app.command("export")
@add_filter_options
def run_export(
    *,
    output_path: Annotated[
        Path | None, Option("--out", metavar="PATH", help="A new file or directory. Default: standard output.")
    ] = None,
    export_format: Annotated[
        ExportFormat | None,
        Option("--format", case_sensitive=False, help="Default: jsonl if --out ends in .jsonl or .json, else csv."),
    ] = None,
    identifiers: Annotated[bool, Option(help="Whether to include patients' names, IDs and UIDs.")] = True,
    as_json: Annotated[bool, Option("--json", help="The same as --format jsonl; with a data set, its counts.")] = False,
    config_file: ConfigFile = None,
    filters: dict[str, str],
) -> None:
    """Write trails as CSV or JSON Lines, or the reviewed ones as a data set for `eval site` and `tune`."""
    from cotbox_clinic.services.export import export_dataset, export_trails

    if export_format is ExportFormat.DATASET:
        if not output_path:
            raise UsageError("--format dataset writes a directory. Name it with --out.")
        with open_database(config_file) as (_, engine):
            counts = export_dataset(engine, filters, output_path, actor=get_current_user())
        if as_json:
            print_json_lines([counts])
        else:
            print(", ".join(f"{count} in {split}" for split, count in counts.items()))
        return
    implies_json = as_json or (output_path and output_path.suffix.lower() in (".jsonl", ".json"))
    as_csv = export_format is ExportFormat.CSV if export_format else not implies_json
    with open_database(config_file) as (_, engine):
        destination = output_path or sys.stdout.fileno()
        trail_count = export_trails(
            engine, filters, destination, as_csv=as_csv, include_identifiers=identifiers, actor=get_current_user()
        )
    if output_path:
        print_message(f"Wrote {trail_count} trail(s) to {output_path}.")


def _truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 3]}..."


def _format_proportion(estimate: "ProportionEstimate | None") -> str:
    if not estimate:
        return "-"
    return f"{estimate.count}/{estimate.total} {estimate.rate:.0%} ({estimate.low:.0%}-{estimate.high:.0%})"
