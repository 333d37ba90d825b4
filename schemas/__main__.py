"""Generate the JSON Schema files in this directory."""

import json
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from cotbox_clinic.audit.export.tabular import ExportedTrail
from cotbox_clinic.config import Config
from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.trail import Result, Trail
from cotbox_clinic.models.adapter import Manifest

SCHEMA_TYPES: dict[str, Any] = {
    "adapter": Manifest,
    "box": NormalizedBox,
    "config": Config,
    "export": ExportedTrail,
    "result": Result,
    "trail": Trail,
}


def generate_schemas() -> dict[Path, str]:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return {
        Path(__file__).with_name(f"{name}.json"): json.dumps(dialect | TypeAdapter(schema_type).json_schema(), indent=2)
        + "\n"
        for name, schema_type in SCHEMA_TYPES.items()
    }


if __name__ == "__main__":
    for path, text in generate_schemas().items():
        path.write_text(text, encoding="utf-8")
