"""The predictor protocol, with its settings and result types. Imports no torch."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.orientation import Orientation
from cotbox_clinic.domain.questions import ParsedQuestion

if TYPE_CHECKING:
    from PIL.Image import Image

AnswerStatus = Literal["answered", "indeterminate", "out_of_scope"]
Precision = Literal["float32", "bfloat16", "float16"]


class FrozenModel(BaseModel):
    """An immutable model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class ModelSettings(FrozenModel):
    """The `[model]` table of the config file. Unset values are selected for the machine and the model."""

    name: str | None = Field(None, description="An adapter's name, a hub id or a directory. Unset: the default model.")
    grounder: str | None = Field(None, description="The model that draws the boxes, if another than `name`.")
    device: str | None = Field(None, description="cpu, cuda, cuda:1, mps, ...")
    precision: Precision | None = None
    recipe: Literal["default", "paper"] = "default"
    epochs: int | None = Field(None, ge=0, le=1000, description="0 answers without adaptation.")
    trust_remote_code: tuple[str, ...] = Field((), description="Models whose own code may run.")


class EpisodeSettings(FrozenModel):
    """The settings of test-time adaptation. The defaults are the paper's."""

    epochs: int = Field(20, ge=0)
    evidence_consistency: bool = True
    ema_teacher: bool = True
    box_learning_rate: float = Field(1e-3, ge=0)
    answer_learning_rate: float = Field(5e-4, ge=0)
    teacher_momentum: float = Field(0.9, ge=0, lt=1)
    max_answer_tokens: int = Field(128, ge=1)
    patience: int | None = Field(
        None, ge=1, description="Stop after this many epochs in a row that changed neither the box nor the answer."
    )
    canonical_wording: bool = Field(
        False, description="Give the model one wording for all equivalent questions. Always set for a calibrated model."
    )


class ModelIdentity(FrozenModel):
    name: str
    source: str | None = Field(None, description="The model name that loads it again.")
    weights: str = Field(description="Hub id or directory of the frozen weights.")
    revision: str
    adapter_sha256: str
    grounder: "ModelIdentity | None" = Field(None, description="Set when another model draws the boxes.")
    precision: Precision
    device: str
    calibrated: bool


class ImageMetadata(FrozenModel):
    """An image's header attributes. An absent attribute is empty."""

    modality: str = ""
    body_part: str = ""
    view_position: str = ""
    orientation: Orientation = Field(
        Orientation.IDENTITY, description="The transform from stored pixels to the conventional display orientation."
    )
    age_years: int | None = Field(None, description="The patient's age at the study, in whole years, capped at 90.")
    plane: Literal["", "axial", "coronal", "sagittal", "oblique"] = Field(
        "", description="The plane of a CT or MR slice, from Image Orientation (Patient)."
    )
    sex: Literal["", "female", "male"] = ""


class InputCheck(FrozenModel):
    """The pixel check of a chest radiograph, made after the header's orientation has been applied."""

    fault: Literal["not_frontal_chest", "uncertain_orientation", "uncertain_polarity", "lungs_cut_off"] | None = None
    orientation: Orientation = Field(Orientation.IDENTITY, description="The further transform that makes it upright.")
    is_negative: bool = Field(False, description="The polarity was reversed, and the model was given the inverse.")
    is_side_certain: bool = Field(True, description="False if the image appears mirrored, as dextrocardia also does.")


class Epoch(FrozenModel):
    """One epoch of adaptation. A value is null if an ablation or a failed grounding skipped its step."""

    box: NormalizedBox | None
    crop_box: NormalizedBox | None = Field(description="The grounder's second box, drawn on the crop.")
    box_loss: float | None
    teacher_on_image: str
    teacher_on_crop: str | None
    answer_loss: float


class BaselinePrediction(FrozenModel):
    """The unadapted model's answer on the whole image. It is fast enough to screen the frames of a series."""

    answer: str
    probability: float = Field(description="The model's raw probability of that answer.")
    yes_probability: float | None = Field(description="Null unless the answer is yes or no.")


class InferenceResult(FrozenModel):
    """The result of one question about one image."""

    status: AnswerStatus
    reason: str | None = Field(description="Why no answer is given.")
    raw_answer: str | None = Field(description="The model's text, even when withheld. Null out of scope.")
    confidence: float | None = Field(description="Null when the model is not calibrated.")
    box: NormalizedBox | None
    unadapted: BaselinePrediction | None
    epochs: tuple[Epoch, ...]
    settings: EpisodeSettings
    reason_code: str | None = Field(None, description="The identifier of the policy rule that withheld the answer.")
    finding: str | None = Field(None, description="The catalog id of the finding asked about.")
    probability: float | None = Field(None, description="The calibrated probability that the finding is present.")
    input_check: InputCheck | None = None
    parsed_question: ParsedQuestion | None = None
    reported_answer: str | None = Field(None, description="The answer, if it is derived from the box and not the text.")
    side_boxes: dict[Literal["left", "right"], NormalizedBox] = Field(
        {}, description="A box for each side of the patient on which the finding is present."
    )

    @property
    def answer(self) -> str | None:
        return (self.reported_answer or self.raw_answer) if self.status == "answered" else None


class Predictor(Protocol):
    """A loaded model. Not thread-safe. Consecutive questions about one view share cached computation."""

    @property
    def identity(self) -> ModelIdentity: ...

    @property
    def settings(self) -> EpisodeSettings: ...

    def select_predictor(self, view: "Image", question: str, kind: ImageMetadata) -> "Predictor":
        """Return the predictor that answers `question`. A single model returns itself."""

    def get_out_of_scope_reason(self, view: "Image", kind: ImageMetadata) -> str | None:
        """Return the reason why the image is outside the model's scope, or None if it is in scope."""

    def predict_baseline(self, view: "Image", question: str) -> BaselinePrediction:
        """Return the unadapted answer. Unlike the other methods, this expects `view` to be oriented already."""

    def predict_answer(
        self,
        view: "Image",
        question: str,
        kind: ImageMetadata,
        settings: EpisodeSettings | None = None,
        on_epoch: Callable[[Epoch], None] | None = None,
    ) -> InferenceResult:
        """Check the scope, run the episode and apply the policy. Replay passes `settings` to override the defaults."""
