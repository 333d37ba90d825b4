"""Radiographic projections. This is the only definition of a frontal view."""

import re

FRONTAL_VIEWS = ("PA", "AP", "FRONTAL")

# In order of precedence: "AP decubitus" is a decubitus view.
_SPECIAL_PATTERNS = {
    "OBLIQUE": re.compile(r"\b(OBL|OBLI[QC]\w*|[LR][AP]O|[LR]LO|SCHRÄG|SCHRAEG)\b"),
    "DECUBITUS": re.compile(r"\b(DECUB\w*|DÉCUB\w*|[LR]LD)\b"),
    "LORDOTIC": re.compile(r"\b(LORDO\w*|APICAL|AXIAL)\b"),
}
_LATERAL_PATTERN = re.compile(r"\b(LAT|LATERAL|LATERALE|LL|RL|PROFIL|SEITLICH)\b")
_FRONTAL_PATTERNS = {
    "PA": re.compile(r"\b(PA|POSTERO ?ANTERIOR|POSTERIOR ANTERIOR)\b"),
    "AP": re.compile(r"\b(AP|ANTERO ?POSTERIOR|ANTERIOR POSTERIOR)\b"),
    "FRONTAL": re.compile(r"\bFRONTAL\b"),
}
# Words that a View Position may contain without naming a projection.
_NEUTRAL_PATTERN = re.compile(
    r"\b(CHEST|THORAX|VIEW|PROJECTION|ERECT|UPRIGHT|STANDING|SITTING|SEMI|SEMIERECT|SUPINE|PORT|PORTABLE|MOBILE|BEDSIDE"
    r"|GRID|INSP|INSPIRATION|LANDSCAPE|PORTRAIT|UNKNOWN|UNSPECIFIED|NONE|\d+)\b"
)


def _normalize_text(text: str) -> str:
    joined = re.sub(r"\b([AP])[./-]([AP])\b", r"\1\2", text.upper())
    return " ".join(re.findall(r"[^\W_]+", joined))


def find_named_view(description: str) -> str:
    """Return the view that a free-text `description` names, or "" if it names none.

    The result is OBLIQUE, DECUBITUS, LORDOTIC, LATERAL or one of `FRONTAL_VIEWS`. "Chest PA and lateral" describes a
    study and not one image, so it returns "".
    """
    text = _normalize_text(description)
    special, frontal = (
        next((view for view, pattern in patterns.items() if pattern.search(text)), "")
        for patterns in (_SPECIAL_PATTERNS, _FRONTAL_PATTERNS)
    )
    if special or not _LATERAL_PATTERN.search(text):
        return special or frontal
    return "" if frontal else "LATERAL"


def is_frontal_view(view_position: str) -> bool:
    """Return True if `view_position` names a PA, AP or frontal projection and no other projection."""
    remainder = _NEUTRAL_PATTERN.sub("", _normalize_text(view_position))
    for pattern in _FRONTAL_PATTERNS.values():
        remainder = pattern.sub("", remainder)
    return find_named_view(view_position) in FRONTAL_VIEWS and not remainder.strip()


def is_unknown_view(view_position: str) -> bool:
    """Return True if `view_position` names no projection, so that only the pixels can determine it."""
    return not _NEUTRAL_PATTERN.sub("", _normalize_text(view_position)).strip()


def is_non_frontal_view(view_position: str) -> bool:
    """Return True if `view_position` names any projection other than a frontal one, including an unrecognized one."""
    return not is_unknown_view(view_position) and not is_frontal_view(view_position)
