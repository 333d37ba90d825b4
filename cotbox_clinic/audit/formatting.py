"""Human-readable formatting of a trail, shared by `audit show` and the review pages."""

import re
from collections import Counter
from collections.abc import Iterable

from cotbox_clinic.audit.chain.append import JsonObject
from cotbox_clinic.audit.query.dates import format_local_time
from cotbox_clinic.domain.boxes import NormalizedBox

Section = dict[str, str]

EPOCH_HEADINGS = ("Epoch", "Box", "Box on the crop", "Box loss", "On the image", "On the crop", "Answer loss")
# Event keys that repeat the trail's own fields, or that only `--json` prints.
HIDDEN_EVENT_KEYS = (
    "page",
    "sha256",
    "report_path",
    "patient_id",
    "patient_name",
    "accession_number",
    "study_instance_uid",
)


def format_trail_sections(trail: JsonObject) -> dict[str, Section]:
    """Return label-value pairs by section title. Empty values and sections are omitted."""
    subject, requester = trail["subject"], trail["requester"]
    image, model, examination, report = (trail[key] or {} for key in ("image", "model", "examination", "report"))
    unadapted, metadata = examination.get("unadapted"), image.get("kind", {})
    sections = {
        "Request": {
            "Trail": trail["trail_id"],
            "Asked": format_local_time(trail["asked_at"], "%Y-%m-%d %H:%M:%S %Z"),
            "By": f"{requester['who']} at {requester['address']}, through {requester['via']}",
            "Question": trail["question"],
        },
        "Patient": {
            "Purged": trail["purged"] and "the identifiers and the image were erased",
            "Name": format_person_name(subject.get("patient_name", "")),
            "Id": subject.get("patient_id"),
            "Accession": subject.get("accession_number"),
            "Study date": re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", subject.get("study_date", "")),
            "Study": subject.get("study_instance_uid"),
            "Read from": subject.get("source"),
        },
        "Image": {
            "Kind": " ".join(filter(None, (metadata.get(key) for key in ("modality", "body_part", "view_position")))),
            "Scanner": image.get("scanner"),
            "Instance": subject.get("sop_instance_uid"),
            "Size": image and f"{image['columns']} x {image['rows']}, frame {image['frame']}",
            "Examined": image and f"{image['frames_examined']} of {image['frames_in_series']} in its series",
            "Screening": _format_screening(image.get("screening", [])),
            "Pixel hash": subject.get("pixel_sha256"),
            "Rendering": format_key_values(image.get("rendering", {})),
        },
        "Model": {
            "Name": model and f"{model['name']}{'' if model['calibrated'] else ' (uncalibrated)'}",
            "Loaded from": model.get("source") != model.get("name") and model.get("source"),
            "Weights": model and f"{model['weights']} at {model['revision']}",
            "Adapter hash": model.get("adapter_sha256"),
            "Grounder": format_key_values(model.get("grounder") or {}),
            "Run in": model and f"{model['precision']} on {model['device']}",
            "Settings": format_key_values(examination.get("settings", {})),
            "Versions": format_key_values(trail["versions"]),
        },
        "Result": {
            "Status": trail["status"].replace("_", " "),
            "Reason": trail["reason"],
            "Error": subject.get("error"),
            "Unadapted": unadapted and f"{unadapted['answer']} (raw probability {unadapted['probability']:.2f})",
            "Answer": trail["answer"],
            "Withheld": trail["answer"] is None and examination.get("raw_answer"),
            "Confidence": trail["confidence"] is not None and f"{trail['confidence']:.2f}",
            "Box": trail["box"] and f"{trail['box']} in stored pixels",
            "Report": report.get("sop_instance_uid"),
            "Report file": report.get("path"),
            "Report hash": report.get("sha256"),
            "Seconds": ", ".join(f"{stage} {seconds:.2f}" for stage, seconds in trail["seconds"].items()),
        },
    }
    filtered = {title: {key: str(text) for key, text in section.items() if text} for title, section in sections.items()}
    return {title: section for title, section in filtered.items() if section}


def format_epoch_rows(trail: JsonObject) -> list[tuple[str, ...]]:
    """Return one row per epoch with the columns `EPOCH_HEADINGS`. Boxes are in stored pixels."""
    return [
        (
            str(number),
            *(str(list(to_pixel_corners(trail, epoch[key]))) if epoch[key] else "-" for key in ("box", "crop_box")),
            "-" if epoch["box_loss"] is None else f"{epoch['box_loss']:.4f}",
            epoch["teacher_on_image"],
            epoch["teacher_on_crop"] or "-",
            "-" if epoch["answer_loss"] is None else f"{epoch['answer_loss']:.4f}",
        )
        for number, epoch in enumerate(get_epochs(trail), 1)
    ]


def get_epochs(trail: JsonObject) -> list[JsonObject]:
    return list(trail["examination"]["epochs"]) if trail["examination"] else []


def to_pixel_corners(trail: JsonObject, box: JsonObject) -> tuple[int, int, int, int]:
    return NormalizedBox(**box).to_pixels(trail["image"]["columns"], trail["image"]["rows"]).corners


def format_event_rows(events: Iterable[JsonObject]) -> list[tuple[str, ...]]:
    """Return (time, kind, actor, details) for each event."""
    return [
        (
            format_local_time(event["recorded_at"], "%Y-%m-%d %H:%M:%S"),
            event["kind"].replace("_", " "),
            event["actor"],
            format_key_values(
                {
                    key: value
                    for key, value in (event["details"] | event["private"]).items()
                    if key not in HIDDEN_EVENT_KEYS
                }
            ),
        )
        for event in events
    ]


def format_person_name(name: str) -> str:
    """Format a DICOM person name as "Family, Given"."""
    groups = (group.strip("^ ").replace("^", ", ", 1).replace("^", " ") for group in name.split("="))
    return " = ".join(group for group in groups if group) if "^" in name else name


def format_key_values(values: JsonObject) -> str:
    return ", ".join(
        f"{key.replace('_', ' ')} {_format_value(value)}" for key, value in values.items() if value is not None
    )


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        return f"({format_key_values(value)})"
    return ("yes" if value else "no") if isinstance(value, bool) else str(value)


def _format_screening(frames: list[JsonObject]) -> str:
    answers = Counter(frame["glance"]["answer"] for frame in frames)
    return ", ".join(f"{answer} on {count} frame(s)" for answer, count in answers.most_common())
