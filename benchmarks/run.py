"""Every row of docs/performance.md, one benchmark after the other. Run it on a machine that does nothing else."""

import argparse
import subprocess
import sys
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", help="A chest radiograph, as DICOM.")
    parser.add_argument("--json", action="store_true")
    args = parser.parse_args()
    for script, *arguments in (
        ["episode.py", args.file, "--repeats", "3"],
        ["episode.py", args.file, "--grounder", "smolvlm"],
        ["question.py", args.file],
        ["store.py"],
        ["imaging.py"],
        ["queueing.py", "--studies", "10000"],
        ["startup.py"],
        ["trails.py", "--trails", "1000000"],
    ):
        print(script, *arguments, file=sys.stderr, flush=True)
        command = [sys.executable, Path(__file__).with_name(script), *arguments, *["--json"] * args.json]
        subprocess.run(command, check=True)


if __name__ == "__main__":
    main()
