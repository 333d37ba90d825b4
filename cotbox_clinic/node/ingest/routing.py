"""Matching an image against the configured rules, and the job plan that each rule produces."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, datetime
from typing import Literal

from pydicom import Dataset

from cotbox_clinic.config import Config, Rule
from cotbox_clinic.domain.inference import FrozenModel
from cotbox_clinic.domain.question_limits import validate_questions
from cotbox_clinic.errors import ClinicError, InvalidInputError
from cotbox_clinic.imaging.metadata import RADIOGRAPH_MODALITIES
from cotbox_clinic.imaging.windows import parse_window
from cotbox_clinic.node.ingest.conditions import (
    STUDY_DATE_TAGS,
    Alternatives,
    Condition,
    compile_patterns,
    find_study_date,
    get_attribute_values,
    parse_condition,
    split_alternatives,
)

CHEST_RULE = Rule(
    name="chest radiographs",
    match={"Modality": RADIOGRAPH_MODALITIES, "BodyPartExamined": ("CHEST",)},
    questions=("Is there a pleural effusion?", "Is there cardiomegaly?", "Is there a pneumothorax?"),
)
# The values of these attributes identify no patient, so they may appear in the log and the permanent audit record.
PUBLIC_KEYWORDS = ("Modality", "BodyPartExamined", "ViewPosition", "ImageType", "SOPClassUID", "PresentationIntentType")
MAX_VALUE_LENGTH = 64


class PlannedDestination(FrozenModel):
    name: str
    hold_for_review: bool
    also_send: tuple[Literal["presentation_state", "key_image"], ...]


class JobPlan(FrozenModel):
    """Stored with the job, so that a worker with a different config file uses the listener's settings."""

    rule: str
    questions: tuple[str, ...]
    model: str | None
    window: str | None
    priority: int
    destinations: tuple[PlannedDestination, ...]

    @property
    def summary(self) -> str:
        destination_names = ", ".join(destination.name for destination in self.destinations) or "no destination"
        return f'"{self.rule}": {" ".join(self.questions)} -> {destination_names}'


@dataclass(frozen=True)
class Mismatch:
    """The first condition of a rule that an image fails."""

    message: str
    public_message: str
    """Without values that could identify a patient."""


@dataclass(frozen=True)
class Route:
    plan: JobPlan
    senders: Alternatives
    conditions: Sequence[Condition]
    max_study_age_days: int | None

    def matches_header(self, header: Dataset, sender: str) -> bool:
        return self.find_mismatch(header, [sender], datetime.now().astimezone().date()) is None

    def find_mismatch(self, header: Dataset, senders: Sequence[str], received_on: date | None) -> Mismatch | None:
        """Return the first condition that `header` fails, or None if it matches.

        Args:
            header: The header of an image.
            senders: The AE titles that have sent the image. One match is sufficient.
            received_on: The date on which the study's age is measured. None ignores the conditions on its date.
        """
        prefix = f'rule "{self.plan.rule}":'
        for condition in self.conditions:
            values = get_attribute_values(header, condition.tag)
            if condition.accepts_values(values) or (received_on is None and condition.tag in STUDY_DATE_TAGS):
                continue
            message = (
                f"{prefix} {condition.name} is {values[-1][:MAX_VALUE_LENGTH]!r}, expected {condition.description}"
            )
            is_public = condition.name in PUBLIC_KEYWORDS
            return Mismatch(message, message if is_public else f"{prefix} {condition.name} does not match")
        if not self.senders.match_any(senders):
            message = f"{prefix} sender {senders[0]!r} does not match"
            return Mismatch(message, message)
        if received_on and self.max_study_age_days is not None and (dated_attribute := find_study_date(header)):
            keyword, study_date = dated_attribute
            if (age_days := (received_on - study_date).days) > self.max_study_age_days:
                limit = f"older than max_study_age_days = {self.max_study_age_days}"
                message = f"{prefix} {keyword} is '{study_date:%Y%m%d}' ({age_days} days), {limit}"
                return Mismatch(message, f"{prefix} {keyword} is {limit}")
        return None


def match_routes(
    routes: Sequence[Route], header: Dataset, senders: Sequence[str], received_on: date | None
) -> tuple[int | None, list[Mismatch]]:
    """Return the index of the first route that `header` matches, or None and the mismatch of each route."""
    mismatches = []
    for index, route in enumerate(routes):
        if (mismatch := route.find_mismatch(header, senders, received_on)) is None:
            return index, []
        mismatches.append(mismatch)
    return None, mismatches


def compile_routes(config: Config) -> list[Route]:
    """Return the routes of `config` in order of precedence. Raises InvalidInputError for an invalid rule."""
    catch_all_rules = [Rule(name="every study", questions=config.node.questions)] if config.node.questions else []
    routes = []
    for rule in catch_all_rules or config.rules or [CHEST_RULE]:
        try:
            routes.append(_compile_route(rule, config))
        except ClinicError as error:
            raise InvalidInputError(f'The rule "{rule.name}": {error}') from None
    return routes


def _compile_route(rule: Rule, config: Config) -> Route:
    if rule.window is not None:
        parse_window(rule.window)
    peers = {name: config.get_peer(name) for name in (config.node.send_to if rule.send_to is None else rule.send_to)}
    plan = JobPlan(
        rule=rule.name,
        questions=validate_questions(rule.questions),
        model=rule.model,
        window=rule.window,
        priority=rule.priority,
        destinations=tuple(
            PlannedDestination(name=name, hold_for_review=peer.hold_for_review, also_send=peer.also_send)
            for name, peer in peers.items()
        ),
    )
    senders = compile_patterns([item for pattern in rule.sender or ["*"] for item in split_alternatives(pattern)])
    conditions = [parse_condition(key, patterns) for key, patterns in rule.match.items()]
    return Route(plan, Alternatives(senders), conditions, rule.max_study_age_days)
