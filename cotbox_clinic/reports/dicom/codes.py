"""The coded concepts of a report. They are literals because pydicom's dictionary lacks several; tests check them."""

import re

from pydicom.sr.coding import Code

from cotbox_clinic.domain.findings import FINDINGS, AnatomicSite
from cotbox_clinic.domain.inference import ImageMetadata
from cotbox_clinic.domain.questions import parse_question
from cotbox_clinic.reports.statement import Presence, Side

PRIVATE_SCHEME = "99COTBOX"

QUESTION = Code("question", PRIVATE_SCHEME, "Question")
ASKED_ABOUT = Code("asked-about", PRIVATE_SCHEME, "Finding asked about")
STATUS = Code("status", PRIVATE_SCHEME, "Answer status")
ANSWER = Code("answer", PRIVATE_SCHEME, "Answer")
CODED_ANSWER = Code("coded-answer", PRIVATE_SCHEME, "Coded answer")
REASON = Code("reason", PRIVATE_SCHEME, "Reason for no answer")
CONFIDENCE = Code("confidence", PRIVATE_SCHEME, "Confidence")
REVIEW = Code("review", PRIVATE_SCHEME, "Review")
PRESENCE = Code("presence", PRIVATE_SCHEME, "Presence of the finding")
REVIEWER_COMMENT = Code("reviewer-comment", PRIVATE_SCHEME, "Reviewer's comment")
MAIN_BOX = Code("main-box", PRIVATE_SCHEME, "Main box of a bilateral finding")
EXAMINED = Code("examined", PRIVATE_SCHEME, "Images examined")
NOTICE = Code("notice", PRIVATE_SCHEME, "Notice")
STATUSES = {
    "answered": Code("answered", PRIVATE_SCHEME, "Answered"),
    "indeterminate": Code("indeterminate", PRIVATE_SCHEME, "Indeterminate"),
    "out_of_scope": Code("out_of_scope", PRIVATE_SCHEME, "Out of scope"),
    "withdrawn": Code("withdrawn", PRIVATE_SCHEME, "Withdrawn"),
}

YES = Code("373066001", "SCT", "Yes")
NO = Code("373067005", "SCT", "No")
UNDETERMINED = Code("373068000", "SCT", "Undetermined")
REGION_OF_INTEREST = Code("C85402", "NCIt", "Imaging Region of Interest")
BOUNDED_BY = Code("75958009", "SCT", "Bounded by")
IMAGING_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
QUALITATIVE_EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
SOURCE = Code("260753009", "SCT", "Source")
FINDING_SITE = Code("363698007", "SCT", "Finding Site")
ANATOMICAL_STRUCTURE = Code("91723000", "SCT", "Anatomical Structure")
LATERALITY = Code("272741003", "SCT", "Laterality")
LATERALITIES: dict[Side, Code] = {
    "left": Code("7771000", "SCT", "Left"),
    "right": Code("24028007", "SCT", "Right"),
    "bilateral": Code("51440002", "SCT", "Bilateral"),
}
PRESENCES: dict[Presence | None, Code] = {
    "present": Code("52101004", "SCT", "Present"),
    "absent": Code("272519000", "SCT", "Absent"),
    None: UNDETERMINED,
}

LUNG = Code("39607008", "SCT", "Lung")
PLEURA = Code("3120008", "SCT", "Pleura")
HEART = Code("80891009", "SCT", "Heart")
DIAPHRAGM = Code("5798000", "SCT", "Diaphragm")
CHEST = Code("816094009", "SCT", "Chest")
ABDOMEN = Code("818981001", "SCT", "Abdomen")

CATALOGUE_SITES: dict[AnatomicSite, Code] = {
    "lung": LUNG,
    "pleura": PLEURA,
    "heart": HEART,
    "diaphragm": DIAPHRAGM,
    "chest": CHEST,
    "abdomen": ABDOMEN,
}
FINDING_CODES = {
    finding.id: Code(finding.code.value, finding.code.scheme, finding.code.meaning)
    for finding in FINDINGS.values()
    if finding.code
}
SITE_CODES = {
    r"lungs?|pulmonary": LUNG,
    r"pleura[el]?": PLEURA,
    r"heart|cardiac": HEART,
    r"(hemi)?diaphragm": DIAPHRAGM,
    r"mediastin(um|al)": Code("72410000", "SCT", "Mediastinum"),
    r"liver|hepatic": Code("10200004", "SCT", "Liver"),
    r"kidneys?|renal": Code("64033007", "SCT", "Kidney"),
    r"spleen|splenic": Code("78961009", "SCT", "Spleen"),
    r"pancrea(s|tic)": Code("15776009", "SCT", "Pancreas"),
    r"brain|cerebral": Code("12738006", "SCT", "Brain"),
    r"chest|thorax": CHEST,
    r"abdomen|abdominal": ABDOMEN,
}


def find_coded_finding(question: str, metadata: ImageMetadata) -> str | None:
    """Return the id of the finding that `question` names, if its code applies to an image with `metadata`.

    "Is there edema?" of a head CT does not ask about pulmonary edema, and a sign of a finding is not that finding.
    """
    parsed = parse_question(question)
    if parsed.finding_id not in FINDING_CODES or "sign" in parsed.qualifiers:
        return None
    finding = FINDINGS[parsed.finding_id]
    organs = find_named_sites(question) or find_named_sites(metadata.body_part)
    in_chest = any(organ in (LUNG, PLEURA, HEART, DIAPHRAGM, CHEST) for organ in organs)
    is_unlabeled_radiograph = not (organs or metadata.body_part) and metadata.modality in ("CR", "DX")
    return finding.id if not finding.is_thoracic or in_chest or is_unlabeled_radiograph else None


def find_finding_id(code_value: str) -> str | None:
    return next((finding_id for finding_id, code in FINDING_CODES.items() if code.value == code_value), None)


def find_site_code(finding_id: str | None, question: str) -> Code | None:
    """Return the site of the finding in the catalogue, or else the only site that `question` names."""
    if finding_id and (site := FINDINGS[finding_id].site):
        return CATALOGUE_SITES[site]
    sites = find_named_sites(question)
    return sites[0] if len(sites) == 1 else None


def find_named_sites(question: str) -> list[Code]:
    return [site for pattern, site in SITE_CODES.items() if re.search(rf"\b({pattern})\b", question, re.IGNORECASE)]
