"""Tuning the answerer: a LoRA on the language model and the connector, over the frozen tower's features."""

import random
from collections.abc import Iterator

import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn.functional import cross_entropy

from cotbox_clinic.models.vlm.families.smolvlm import SmolVLM
from cotbox_clinic.training.data.examples import Example
from cotbox_clinic.training.trainer import Schedule, Trainer
from cotbox_clinic.ttt.protocols import ANSWER_PROMPT_TOKENS

RANK = 16
SCALE = 2
_QUESTIONS_PER_STEP = 14
_QUESTIONS_PER_ROW = 24
_FINDING_IMAGES_PER_EPOCH = 160
_CROP_SHARE_PER_EPOCH = 0.3

Row = tuple[int, list[tuple[str, str]]]
"""An example's index, and the questions and answers that are packed after its image."""


def train_lora(backbone: SmolVLM, examples: list[Example], epochs: int, trainer: Trainer) -> dict[str, Tensor]:
    """Return `NAME.A` and `NAME.B` for each tuned layer, whose weight update is B @ A. The model is unchanged."""
    examples = [example for example in examples if example.questions or _has_balanced_findings(example)]
    patches = [backbone.get_features(example.load_view())[-1].clone() for example in examples]
    instruction = backbone.embed_tokens(
        backbone.tokenize_instruction(backbone.manifest.prompts.answer, ANSWER_PROMPT_TOKENS)
    )
    torch.manual_seed(trainer.seed)
    targets = r".*(text_model.*_proj|modality_projection\.proj)"
    tuned = get_peft_model(backbone.model, LoraConfig(r=RANK, lora_alpha=RANK * SCALE, target_modules=targets))
    for module in tuned.modules():
        if isinstance(module, LoraLayer):
            module.cast_input_dtype_enabled = False  # Autocast does it, without a copy in float32.

    def compute_losses(rows: list[Row]) -> Iterator[Tensor]:
        count = sum(len(questions) for _, questions in rows)
        for index, questions in rows:
            with trainer.autocast():
                shared = torch.cat([backbone.embed_prefix(patches[index]), instruction])
                loss = _compute_packed_loss(backbone, shared, questions)
            yield loss / count

    trainer.train_stage(
        "answerer", tuned, Schedule(epochs, 5e-4), lambda rng: _create_batches(examples, rng), compute_losses
    )
    weights = {}
    for name, module in backbone.model.named_modules():
        if hasattr(module, "lora_A"):
            weights[f"{name}.A"] = module.lora_A["default"].weight.detach()
            weights[f"{name}.B"] = module.lora_B["default"].weight.detach() * SCALE
    tuned.unload()
    return weights


def _has_balanced_findings(example: Example) -> bool:
    """Only images with a finding give balanced answers. Crops are already in matched pairs."""
    return any(example.findings.values()) or bool(example.findings and example.crop_to)


def _create_batches(examples: list[Example], rng: random.Random) -> list[list[Row]]:
    """Return batches of every whole-image question, a fraction of the crops, and newly sampled finding questions."""
    chosen = [
        index for index, example in enumerate(examples) if not example.crop_to or rng.random() < _CROP_SHARE_PER_EPOCH
    ]
    rows: list[Row] = []
    for index in chosen:
        questions = rng.sample(examples[index].questions, len(examples[index].questions))
        rows += [
            (index, questions[start : start + _QUESTIONS_PER_ROW])
            for start in range(0, len(questions), _QUESTIONS_PER_ROW)
        ]
    labeled = [index for index in chosen if _has_balanced_findings(examples[index])]
    for index in rng.sample(labeled, min(_FINDING_IMAGES_PER_EPOCH, len(labeled))):
        rows.append((index, examples[index].sample_finding_questions(rng)))
    rng.shuffle(rows)
    batches: list[list[Row]] = []
    for row in rows:
        if not batches or sum(len(questions) for _, questions in batches[-1]) >= _QUESTIONS_PER_STEP:
            batches.append([])
        batches[-1].append(row)
    return batches


def _compute_packed_loss(backbone: SmolVLM, shared: Tensor, questions: list[tuple[str, str]]) -> Tensor:
    """Return the loss of `questions` packed in one sequence. Each attends only to `shared` and to itself."""
    start = len(shared)
    tokens: list[int] = []
    segment_ids, positions = [0] * start, list(range(start))
    label_positions: list[int] = []
    labels: list[int] = []
    weights: list[float] = []
    for number, (question, answer) in enumerate(questions, 1):
        question_tokens, reply = backbone.tokenize_question(question), backbone.tokenize_answer(answer)
        input_tokens = question_tokens + reply[:-1]
        label_positions += range(len(segment_ids) + len(question_tokens) - 1, len(segment_ids) + len(input_tokens))
        labels += reply
        weights += [len(reply) ** -0.5] * len(reply)  # Long answers count for more, but not in proportion.
        tokens += input_tokens
        segment_ids += [number] * len(input_tokens)
        positions += range(start, start + len(input_tokens))
    # Few distinct lengths let the CPU's matrix library reuse its compiled kernels.
    padding = [0] * (-len(segment_ids) % 16)

    def to_tensor(values: list[int] | list[float]) -> Tensor:
        return torch.tensor(values, device=backbone.device)

    segments = to_tensor(segment_ids + padding)
    visible = ((segments[:, None] == segments) | (segments == 0)).tril()  # (tokens, tokens)
    mask = torch.zeros_like(visible, dtype=shared.dtype).masked_fill(~visible, -torch.inf)
    hidden = backbone.model.get_decoder()(
        inputs_embeds=torch.cat([shared, backbone.embed_tokens(tokens + padding)])[None],
        attention_mask=mask[None, None],
        position_ids=to_tensor(positions + padding)[None],
        use_cache=False,
    ).last_hidden_state[0]
    logits = backbone.model.get_output_embeddings()(hidden[label_positions])
    return (cross_entropy(logits.float(), to_tensor(labels), reduction="none") * to_tensor(weights)).sum()
