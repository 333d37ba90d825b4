"""The small networks of a tuned adapter, and their weight file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from cotbox_clinic.models.compact import answer_classifier
from cotbox_clinic.models.compact.features import Projection
from cotbox_clinic.models.compact.finding_classifier import FindingClassifier
from cotbox_clinic.models.compact.localizer import Localizer, compute_presence_logit
from cotbox_clinic.models.compact.text_features import HashedEmbeddingBag, hash_terms, hash_wording

_TARGET_CLASSIFIER_WIDTH = 48

# The output channels of a weight file that lists no findings, as version 0.1.0 wrote it. The order must not change.
DEFAULT_FINDINGS = (
    "pleural_effusion", "pneumothorax", "cardiomegaly", "atelectasis", "consolidation", "pulmonary_edema", "emphysema",
    "fibrosis", "hernia", "infiltration", "mass", "nodule", "pleural_thickening", "pneumonia",
)  # fmt: skip


@dataclass(frozen=True)
class ImageFeatures:
    """The heads' outputs for one image, independent of the question."""

    maps: Tensor
    appearance: Tensor
    facts: Tensor
    """(targets, facts): each target's presence probability, and its center, size and area weighted by it."""
    findings: Tensor
    radiograph: bool


class Heads(nn.Module):
    def __init__(
        self,
        tower_width: int,
        targets: list[str],
        answers: list[str],
        asked: dict[str, int],
        findings: Sequence[str] = DEFAULT_FINDINGS,
    ) -> None:
        """`targets[0]` is the whole image. `asked` counts the training questions by `hash_wording`.

        `findings` has the catalog id of each output channel of the finding classifier. The names of the parameters and
        submodules are stored in the weight file.
        """
        super().__init__()
        self.targets, self.answers, self.asked = targets, answers, asked
        self.findings = list(findings)
        self.projection = Projection(tower_width)
        self.reader = nn.Sequential(
            HashedEmbeddingBag(_TARGET_CLASSIFIER_WIDTH, dropout=0.1),
            nn.GELU(),
            nn.Linear(_TARGET_CLASSIFIER_WIDTH, len(targets)),
        )
        self.locator = Localizer(len(targets))
        self.scorer = FindingClassifier(len(findings))
        self.choosers = nn.ModuleList(
            answer_classifier.AnswerNetwork(len(targets), len(answers), len(findings))
            for _ in range(answer_classifier.MEMBERS)
        )

    @torch.no_grad()
    def encode_image(self, cells: Tensor, pixels: Tensor) -> ImageFeatures:
        maps = self.locator(cells, pixels)
        scores, corners = self.locator.propose_boxes(maps, torch.eye(len(self.targets), device=maps.device))
        best = corners[range(len(corners)), scores.argmax(-1)].clamp(0, 1)
        centers, sizes = best[:, :2] + best[:, 2:] - 1, best[:, 2:] - best[:, :2]
        shape = torch.cat(
            [torch.ones_like(sizes[:, :1]), 4 * centers, 3 * sizes, 3 * sizes.prod(1, True).sqrt()], dim=1
        )
        appearance = cells.mean((1, 2))
        radiograph = bool(self.scorer.radiograph(appearance) > 0)
        facts = compute_presence_logit(scores).sigmoid()[:, None] * shape
        findings = self.scorer(cells[None])[0] * radiograph
        return ImageFeatures(maps, 3 * appearance, facts, findings, radiograph)

    @torch.no_grad()
    def classify_target(self, question: str) -> Tensor:
        """Return the log-probability that `question` is about each target."""
        logits: Tensor = self.reader([hash_terms(question)])[0]
        return logits.log_softmax(0)

    def get_training_count(self, question: str) -> int:
        return self.asked.get(hash_wording(question), 0)

    def build_classifier_inputs(self, features: ImageFeatures, question: str) -> tuple[Tensor, ...]:
        return self.classify_target(question).exp(), features.appearance, features.facts, features.findings

    @torch.no_grad()
    def classify_answer(self, features: ImageFeatures, question: str) -> Tensor:
        """Return the probability of each of `answers`."""
        inputs = [tensor[None] for tensor in self.build_classifier_inputs(features, question)]
        return torch.stack([member([hash_terms(question)], *inputs)[0].softmax(0) for member in self.choosers]).mean(0)

    def save_weights(self, path: Path) -> None:
        weights = {
            name: tensor.half() if tensor.dim() > 1 and tensor.is_floating_point() else tensor
            for name, tensor in self.state_dict().items()
        }
        names = json.dumps(
            {"targets": self.targets, "answers": self.answers, "asked": self.asked, "findings": self.findings}
        )
        save_file({name: tensor.contiguous() for name, tensor in weights.items()}, path, metadata={"names": names})

    @classmethod
    def from_file(cls, path: Path) -> "Heads":
        with safe_open(path, "pt") as file:
            names = json.loads(file.metadata()["names"])
        weights = load_file(path)
        heads = cls(weights["projection.mean"].shape[-1], **names)
        heads.load_state_dict(weights)
        return heads.eval().requires_grad_(False)
