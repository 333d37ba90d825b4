"""How long the light commands take from a cold process, beside importing the two libraries that they cannot do without.

python benchmarks/startup.py [--repeats N] [--trails N] [--json]
"""

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from made_up_trails import fill_database
from timing import measure_comparison_row, print_rows

from cotbox_clinic.database import connect_database

COMMAND = Path(sys.executable).with_name("cotbox-clinic")
BASELINE = (sys.executable, "-c", "import sqlalchemy, typer")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=15)
    parser.add_argument("--trails", type=int, default=1000, help="in the database that is listed")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        engine = connect_database(f"sqlite:///{home}/clinic.db")
        fill_database(engine, range(options.trails), options.trails)
        engine.dispose()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("COTBOX_")}
        run = partial(subprocess.run, env=environment | {"COTBOX_HOME": home}, stdout=subprocess.DEVNULL, check=True)
        rows = (
            measure_comparison_row(
                line, partial(run, [COMMAND, *line.split()]), partial(run, BASELINE), options.repeats
            )
            for line in ("--help", "audit list")
        )
        print_rows(rows, options.json)


if __name__ == "__main__":
    main()
