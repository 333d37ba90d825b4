"""The audit trail at size: the first page of every filter, and the memory of `export` and `verify`.

python benchmarks/trails.py [--trails N] [--database URL] [--repeats N] [--json]

The full size is --trails 1000000, which takes some minutes and 7 GB of disk. Without --database it uses a temporary
SQLite file. Memory is read from /proc, and is set beside that of the same command at a tenth of the trails.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial

from made_up_trails import fill_database, make_synthetic_trail
from sqlalchemy import Engine, select
from timing import Row, build_comparison_row, build_single_row, measure_seconds, print_rows

from cotbox_clinic.audit.query.planner import SortOrder
from cotbox_clinic.audit.query.search import search_trails
from cotbox_clinic.audit.tables import head
from cotbox_clinic.database import connect_database

PAGE_SIZE = 51
STREAMING_COMMANDS = ("export --format csv", "export --format jsonl", "verify")
# A child's rusage starts from its parent's peak, so the command reports its own.
PEAK_MEMORY_SCRIPT = """
import atexit, sys
from cotbox_clinic.cli import main
atexit.register(lambda: print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr))
main()
"""


def generate_filters(total: int) -> Iterator[dict[str, str]]:
    """Each filter with values that match many trails, few and none; then some pairs."""
    trail = make_synthetic_trail(total // 2, total)
    subject = trail.subject
    values = {
        "patient": (subject.patient_id, subject.patient_name.partition("^")[0], "nobody"),
        "accession": (subject.accession_number,),
        "study": (subject.study_instance_uid,),
        "report": (trail.report.sop_instance_uid,),
        "since": ("2021", "2025-06", "2025-12-29"),
        "until": ("2021-01-02", "2021-06", "2025"),
        "on": ("2023-03-14", "2023-03", "2023"),
        "modality": ("cr", "MG", "US"),
        "sender": ("PACS1", "portable"),
        "question": ("effusion", "is", "lesion", "lesion 17?", "fracture"),
        "answer": ("no", "right lower lobe"),
        "status": ("answered", "out_of_scope", "failed"),
        "model": ("compact", "retired", "trial"),
        "min_confidence": ("0.5", "0.9", "0.98", "0.9849", "0.9899", "0.999"),
        "max_confidence": ("0.1", "0.55", "0.7", "0.9751", "0.99"),
        "verdict": ("none", "agree", "disagree"),
        "changed": ("yes",),
        "disagreed": ("yes",),
    }
    yield {}
    yield from ({name: value} for name, filter_values in values.items() for value in filter_values)
    yield {"verdict": "none", "question": "effusion"}
    yield {"verdict": "none", "patient": subject.patient_id}
    yield {"verdict": "none", "on": "2023-03-14"}
    yield {"verdict": "none", "question": "is", "since": "2025"}
    yield {"verdict": "none", "status": "out_of_scope"}
    yield {"verdict": "none", "max_confidence": "0.6"}
    yield {"modality": "CR", "since": "2025-12"}


def fetch_first_page(engine: Engine, filters: dict[str, str], order: SortOrder) -> None:
    """Includes filter parsing and JSON decoding."""
    with engine.connect() as connection:
        list(search_trails(connection, filters, order, PAGE_SIZE))


def measure_first_pages(engine: Engine, total: int, repeats: int) -> Iterator[Row]:
    rows = []
    for filters in generate_filters(total):
        for order in ("newest", "least_certain"):
            samples = [
                1000 * measure_seconds(partial(fetch_first_page, engine, filters, order)) for _ in range(repeats)
            ]
            label = " ".join(f"{name}={value}" for name, value in filters.items())
            rows.append(build_single_row(f"{label or 'no filter'}, {order}", samples, "ms"))
    yield from rows
    slowest = max(rows, key=lambda row: row["ours"]["median"])
    yield slowest | {"name": f"slowest first page ({slowest['name']})"}


def measure_command(arguments: str, url: str, home: str) -> tuple[float, float]:
    """Return the command's peak memory in MB and its duration in seconds."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("COTBOX_")}
    environment |= {"COTBOX_HOME": home, "COTBOX_DATABASE_URL": url}
    started = time.perf_counter()
    command = [sys.executable, "-c", PEAK_MEMORY_SCRIPT, "audit", *arguments.split()]
    result = subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return int(result.stderr.split()[-1]) / 1024, time.perf_counter() - started


def run_benchmark(url: str, home: str, total: int, repeats: int) -> Iterator[Row]:
    engine = connect_database(url)
    with engine.connect() as connection:
        if connection.scalar(select(head.c.position)):
            sys.exit("That database holds records. Give an empty one: synthetic trails cannot be removed.")
    fill_database(engine, range(total // 10), total)
    baseline = {arguments: measure_command(arguments, url, home) for arguments in STREAMING_COMMANDS}
    fill_database(engine, range(total // 10, total), total)
    if engine.dialect.name != "sqlite":
        with engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
            connection.exec_driver_sql("VACUUM ANALYZE")  # As autovacuum would have, over five years.
    engine.dispose()  # The searches get fresh connections, with the product's own settings.
    yield from measure_first_pages(engine, total, repeats)
    for arguments in STREAMING_COMMANDS:
        megabytes, duration = measure_command(arguments, url, home)
        yield build_comparison_row(f"{arguments}: memory, beside a tenth", [(megabytes, baseline[arguments][0])], "MB")
        yield build_single_row(f"{arguments}: {total:,} trails", [duration])
    engine.dispose()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--trails", type=int, default=30_000)
    parser.add_argument("--database", metavar="URL", help="an empty database, which is left full")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        url = options.database or f"sqlite:///{home}/clinic.db"
        print_rows(run_benchmark(url, home, options.trails, options.repeats), options.json)


if __name__ == "__main__":
    main()
