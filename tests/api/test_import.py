import subprocess
import sys
from pathlib import Path

# Libraries add warning filters of their own on import, so they are imported before the settings are first read.
PROGRAM = """
import gc, logging, os, signal, sys, threading, warnings

modules = set(sys.modules)
import cotbox_clinic
assert {name.partition(".")[0] for name in set(sys.modules) - modules} - sys.stdlib_module_names == {"cotbox_clinic"}

import highdicom, numpy, pydicom, sqlalchemy
from PIL import Image

def read_settings():
    return {
        "pydicom": (pydicom.config.settings.reading_validation_mode, pydicom.config.settings.writing_validation_mode),
        "pydicom_flags": {name: value for name, value in vars(pydicom.config).items() if isinstance(value, bool)},
        "warnings": list(warnings.filters),
        "logging": [(log.level, log.propagate, list(log.handlers)) for log in map(logging.getLogger, ("", "pydicom"))],
        "environment": dict(os.environ),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "gc": (gc.isenabled(), gc.get_freeze_count()),
        "numpy": numpy.geterr(),
        "pillow": Image.MAX_IMAGE_PIXELS,
        "threads": threading.active_count(),
    }

before = read_settings()
from cotbox_clinic import *
assert not os.path.exists(os.environ["COTBOX_HOME"])
Client()
assert not (changed := {name: value for name, value in read_settings().items() if value != before[name]}), changed
assert not {"torch", "transformers"} & set(sys.modules)
"""


def test_import_loads_no_torch_and_changes_no_process_wide_setting():
    result = subprocess.run([sys.executable, "-c", PROGRAM], cwd=Path(__file__).parents[2], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
