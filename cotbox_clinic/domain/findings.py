"""The catalog of findings, read from findings.toml."""

import tomllib
from importlib import resources
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from cotbox_clinic.domain.text import Phrase, expand_phrases, split_words

AnatomicSite = Literal["lung", "pleura", "heart", "diaphragm", "chest", "abdomen"]


class FindingCode(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    value: str
    scheme: str = "SCT"
    meaning: str


class Finding(BaseModel):
    """A disease or a device that a question can name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    id: str
    name: str
    question: str = Field(description='The canonical presence question. Default: "is there {wordings[0]}?".')
    wordings: tuple[str, ...] = Field(description='Noun phrases that fit "is there ...?". Training asks these.')
    synonyms: tuple[str, ...] = Field((), description="Further phrases that state the finding.")
    absence_synonyms: tuple[str, ...] = Field((), description="Phrases that state its absence.")
    exclusions: tuple[str, ...] = Field((), description="Phrases that contain a synonym and name something else.")
    signs: tuple[str, ...] = Field((), description="Phrases that suggest the finding and are not equivalent to it.")
    absence_signs: tuple[str, ...] = Field((), description="Phrases that suggest its absence.")
    labels: tuple[str, ...] = Field((), description="Its labels in data sets, where they differ from `name`.")
    code: FindingCode | None = None
    site: AnatomicSite | None = Field(None, description="None if it can be in any organ.")
    has_side: bool = True

    @property
    def is_thoracic(self) -> bool:
        return self.site not in (None, "abdomen")

    @property
    def phrases(self) -> list[Phrase]:
        return expand_phrases(self.name, *self.wordings, *self.synonyms)


def _load_catalog() -> dict[str, Finding]:
    entries = tomllib.loads((resources.files(__package__) / "findings.toml").read_text(encoding="utf-8"))
    return {
        finding_id: Finding(**{"id": finding_id, "question": f"is there {entry['wordings'][0]}?", **entry})
        for finding_id, entry in entries.items()
    }


FINDINGS = _load_catalog()
"""By id. The order has no meaning: a weight file lists the ids of its own channels."""


def find_finding_by_label(label: str) -> Finding | None:
    """Return the finding that has `label` as its id, name or data set label, ignoring case and separators."""
    words = split_words(label.replace("_", " "))
    for finding in FINDINGS.values():
        if any(words == split_words(alias.replace("_", " ")) for alias in (finding.id, finding.name, *finding.labels)):
            return finding
    return None
