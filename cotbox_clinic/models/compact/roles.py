"""The compact model's heads as the episode's grounder and as a prior on the language model's answer."""

import math
from collections import defaultdict
from collections.abc import Sequence

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from cotbox_clinic.domain.boxes import NormalizedBox, PixelBox
from cotbox_clinic.domain.calibration import sigmoid
from cotbox_clinic.domain.questions import Intent, Polarity, parse_question
from cotbox_clinic.models.cache import LruCache, compute_pixel_key
from cotbox_clinic.models.compact.features import compute_gray_pixels
from cotbox_clinic.models.compact.heads import Heads, ImageFeatures
from cotbox_clinic.models.compact.localizer import QUERY_WIDTH, merge_proposals
from cotbox_clinic.models.vlm.decoding import DecodingStrategy
from cotbox_clinic.models.vlm.families.smolvlm import SmolVLM
from cotbox_clinic.ttt.protocols import BOX_PROMPT_TOKENS

BINS = 256
_LAPLACE_SCALE = 0.02
_WHOLE_IMAGE_BOX = NormalizedBox(0.0, 0.0, 1.0, 1.0)

# Ensemble coefficients, selected on held-out questions.
HALF_WEIGHT_COUNT = 3
"""The answer classifier's prior has weight 0.5 for a wording that occurred this many times in training."""
FINDING_PRIOR_WEIGHT = 0.6
PRIOR_SCALE = 1.3
PRIOR_FLOOR = 0.01
LANGUAGE_WEIGHT = 0.27
CLASSIFIER_WEIGHT = 0.46


class CompactModel:
    def __init__(self, backbone: SmolVLM, heads: Heads) -> None:
        self.backbone = backbone
        self.heads = heads.to(backbone.device)
        self.image_features: LruCache[ImageFeatures] = LruCache(capacity=8)
        self.answer_tokens = {answer: tuple(backbone.tokenize_answer(answer)) for answer in heads.answers}

    def create_soft_prompt(self) -> Tensor:
        return torch.zeros(BOX_PROMPT_TOKENS, QUERY_WIDTH, device=self.backbone.device)

    def create_session(self, view: Image, question: str) -> "HeadGroundingSession":
        return HeadGroundingSession(self.heads, self.encode_image(view), self.heads.classify_target(question))

    def encode_image(self, view: Image) -> ImageFeatures:
        def compute_features() -> ImageFeatures:
            cells = self.heads.projection(self.backbone.get_features(view))
            return self.heads.encode_image(cells, compute_gray_pixels(view, cells.shape[-1]).to(cells.device))

        return self.image_features.get_or_compute(compute_pixel_key(view), compute_features)

    def create_answer_prior(self, view: Image, question: str) -> "AnswerPrior":
        features = self.encode_image(view)
        parsed = parse_question(question)
        is_presence = parsed.intent is Intent.PRESENCE and not parsed.side and parsed.qualifiers in ((), ("sign",))
        if features.radiograph and is_presence and parsed.finding_id in self.heads.findings:
            # Far more training radiographs have finding labels than questions, so the finding classifier decides.
            log_odds = features.findings[self.heads.findings.index(parsed.finding_id)].item()
            log_odds = -log_odds if parsed.polarity is Polarity.NEGATIVE else log_odds
            return AnswerPrior(
                self,
                {"yes": sigmoid(log_odds), "no": sigmoid(-log_odds)},
                log_odds,
                FINDING_PRIOR_WEIGHT,
                is_closed=True,
            )
        # The answer classifier beats the language model on frequent wordings, and is far worse on unseen ones.
        training_count = self.heads.get_training_count(question)
        prior_weight = training_count / (training_count + HALF_WEIGHT_COUNT)
        probabilities = dict(
            zip(self.heads.answers, self.heads.classify_answer(features, question).tolist(), strict=True)
        )
        log_odds = (
            prior_weight * CLASSIFIER_WEIGHT * math.log((probabilities["yes"] + 1e-9) / (probabilities["no"] + 1e-9))
        )
        return AnswerPrior(self, probabilities, log_odds, prior_weight)


class HeadGroundingSession:
    """The question selects a query, to which the soft prompt is added. A box is four tokens: its quantized corners."""

    def __init__(self, heads: Heads, features: ImageFeatures, target_log_probabilities: Tensor) -> None:
        self._localizer = heads.locator
        self._maps = features.maps
        self._whole_or_part = torch.stack([target_log_probabilities[0], target_log_probabilities[1:].logsumexp(0)])
        self._target_weights = pad(target_log_probabilities[1:].softmax(0), (1, 0))[None]

    @torch.no_grad()
    def predict_box(self, prompt: Tensor) -> NormalizedBox | None:
        if self._whole_or_part.argmax() == 0:
            return _WHOLE_IMAGE_BOX
        x1, y1, x2, y2 = (merge_proposals(*self._propose_boxes(prompt)) * BINS).round().long().tolist()
        return PixelBox(x1, y1, x2, y2).to_normalized(BINS, BINS) if x1 < x2 and y1 < y2 else None

    def compute_loss(self, box: NormalizedBox, prompt: Tensor) -> Tensor:
        """The model is a mixture of the whole image and the cells' proposals, with Laplace-distributed corners."""
        scores, corners = self._propose_boxes(prompt)
        weights = torch.cat([self._whole_or_part[:1], self._whole_or_part[1] + scores.log_softmax(0)])
        errors = torch.cat([corners.new_tensor([_WHOLE_IMAGE_BOX.corners]), corners]) - corners.new_tensor(box.corners)
        per_corner = -errors.abs() / _LAPLACE_SCALE + math.log(math.tanh(1 / (2 * _LAPLACE_SCALE * BINS)))
        return -(weights + per_corner.sum(1)).logsumexp(0) / 4

    def _propose_boxes(self, prompt: Tensor) -> tuple[Tensor, Tensor]:
        scores, corners = self._localizer.propose_boxes(self._maps, self._target_weights, prompt.mean(0))
        return scores[0], corners[0]


class AnswerPrior(DecodingStrategy):
    """Adds a logit bias derived from the answer classifier's `probabilities`.

    A token's bias increases with the total probability of the known answers that continue with it. The yes/no log-odds
    are `log_odds + (1 - prior_weight) * LANGUAGE_WEIGHT * language_model_log_odds`, with `prior_weight` in [0, 1]. If
    `is_closed`, only known answers can be generated.
    """

    def __init__(
        self,
        compact: CompactModel,
        probabilities: dict[str, float],
        log_odds: float,
        prior_weight: float,
        is_closed: bool = False,
    ) -> None:
        super().__init__(compact.backbone)
        self._probabilities = {
            compact.answer_tokens[answer]: probability for answer, probability in probabilities.items()
        }
        self._yes_no = [compact.answer_tokens[word][0] for word in ("yes", "no")]
        self._log_odds, self._prior_weight = log_odds, prior_weight
        self._default_bias = -1e4 if is_closed else 0.0
        self.draft = compact.answer_tokens[max(probabilities, key=probabilities.__getitem__)][:-1]

    def adjust_logits(self, reply: Sequence[int], logits: Tensor) -> Tensor:
        prefix, next_token_probabilities = tuple(reply), defaultdict[int, float](float)
        for answer_tokens, probability in self._probabilities.items():
            if len(answer_tokens) > len(prefix) and answer_tokens[: len(prefix)] == prefix:
                next_token_probabilities[answer_tokens[len(prefix)]] += probability
        bias = torch.full_like(logits, self._default_bias)
        logit_bias = (logits.new_tensor(list(next_token_probabilities.values())) / PRIOR_FLOOR).log1p()
        bias[list(next_token_probabilities)] = self._prior_weight * PRIOR_SCALE * logit_bias
        scores = logits + bias
        if not reply:
            yes, no = logits[self._yes_no]
            odds = (1 - self._prior_weight) * LANGUAGE_WEIGHT * (yes - no) + self._log_odds
            yes_no_logits = scores[self._yes_no].logsumexp(0) + logsigmoid(torch.stack([odds, -odds]))
            scores = scores.index_put((torch.tensor(self._yes_no, device=scores.device),), yes_no_logits)
        return scores
