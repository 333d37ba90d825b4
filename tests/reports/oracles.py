"""Readers and validators that share no code with the product."""

import subprocess

from pydicom import dcmread

from tests.support.prerequisites import require_executable


def run_executable(name, *arguments):
    completed = subprocess.run(
        [require_executable(name), *map(str, arguments)], capture_output=True, text=True, errors="replace"
    )
    return completed.returncode, completed.stdout + completed.stderr


def get_validation_errors(path):
    """Return the errors of dciodvfy and, for an SR, of dsrdump."""
    status, output = run_executable("dciodvfy", path)
    errors = [line for line in output.splitlines() if line.startswith(("Error", "Abort"))]
    if dcmread(path, stop_before_pixels=True).Modality == "SR":
        dsrdump_status, output = run_executable("dsrdump", path)
        errors += [line for line in output.splitlines() if line.startswith(("E:", "F:"))]
        status = status or dsrdump_status
    return errors or ([f"exit status {status}"] if status else [])


def find_content_items(parent, meaning):
    """Return the content items at any depth whose concept name has the Code Meaning `meaning`."""
    return [
        match
        for child in parent.get("ContentSequence", [])
        for match in [child] * (child.ConceptNameCodeSequence[0].CodeMeaning == meaning)
        + find_content_items(child, meaning)
    ]


def read_content_values(parent, meaning):
    return [
        item.get("TextValue") or item.ConceptCodeSequence[0].CodeMeaning for item in find_content_items(parent, meaning)
    ]


def read_regions(report):
    """Each SCOORD as (SOP Instance UID, frame number or None, (x1, y1, x2, y2))."""
    regions = []
    for region in find_content_items(report, "Image Region"):
        x, y = region.GraphicData[::2], region.GraphicData[1::2]
        image = region.ContentSequence[0].ReferencedSOPSequence[0]
        box = min(x), min(y), max(x), max(y)
        regions.append((image.ReferencedSOPInstanceUID, image.get("ReferencedFrameNumber"), box))
    return regions
