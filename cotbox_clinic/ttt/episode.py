"""CoTBox-TTT: adapt two soft prompts to one question about one view."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from PIL.Image import Image
from torch import Tensor

from cotbox_clinic.domain.boxes import NormalizedBox
from cotbox_clinic.domain.inference import EpisodeSettings, Epoch
from cotbox_clinic.errors import ClinicError
from cotbox_clinic.ttt.crop import mask_outside_box
from cotbox_clinic.ttt.protocols import Answerer, DecodedAnswer, Grounder


@dataclass(frozen=True)
class EpisodeResult:
    answer: DecodedAnswer
    box: NormalizedBox | None
    epochs: tuple[Epoch, ...]
    box_prompt: Tensor
    student: Tensor
    teacher: Tensor


@torch.enable_grad()
def run_episode(
    grounder: Grounder,
    answerer: Answerer,
    view: Image,
    question: str,
    settings: EpisodeSettings,
    on_epoch: Callable[[Epoch], None] | None = None,
) -> EpisodeResult:
    box_prompt = grounder.create_soft_prompt().requires_grad_()
    student = answerer.create_soft_prompt().requires_grad_()
    teacher = student.detach()
    grounding_session = grounder.create_session(view, question)
    image_session = answerer.create_session(view, question)
    epochs: list[Epoch] = []
    unchanged_epoch_count = 0

    while len(epochs) < settings.epochs and unchanged_epoch_count != settings.patience:
        # Evidence: predict a box on the image and on its crop, and train the first toward the second.
        box = grounding_session.predict_box(box_prompt)
        cropped = mask_outside_box(view, box) if box else None
        crop_box = box_loss = None
        if cropped and settings.evidence_consistency:
            crop_box = grounder.create_session(cropped, question).predict_box(box_prompt)
        if crop_box:
            box_loss = grounding_session.compute_loss(crop_box, box_prompt)
            box_prompt = _apply_sgd_step(box_prompt, box_loss, settings.box_learning_rate)

        # Answer: on each view, train the student toward the teacher's answer.
        sessions = [image_session, answerer.create_session(cropped, question)] if cropped else [image_session]
        targets = [session.generate_answer(teacher, settings.max_answer_tokens) for session in sessions]
        answer_loss = torch.stack(
            [session.compute_loss(target, student) for session, target in zip(sessions, targets, strict=True)]
        ).sum()
        student = _apply_sgd_step(student, answer_loss, settings.answer_learning_rate)
        momentum = settings.teacher_momentum if settings.ema_teacher else 0.0
        teacher = momentum * teacher + (1 - momentum) * student.detach()

        epochs.append(
            Epoch(
                box=box,
                crop_box=crop_box,
                box_loss=None if box_loss is None else box_loss.item(),
                teacher_on_image=targets[0].text,
                teacher_on_crop=targets[1].text if cropped else None,
                answer_loss=answer_loss.item(),
            )
        )
        if on_epoch:
            on_epoch(epochs[-1])
        if settings.patience:
            current = (
                grounding_session.predict_box(box_prompt),
                image_session.generate_answer(student, settings.max_answer_tokens),
            )
            unchanged_epoch_count = unchanged_epoch_count + 1 if current == (box, targets[0]) else 0

    return EpisodeResult(
        answer=image_session.generate_answer(student, settings.max_answer_tokens),
        box=epochs[-1].box if epochs else grounding_session.predict_box(box_prompt),
        epochs=tuple(epochs),
        box_prompt=box_prompt.detach(),
        student=student.detach(),
        teacher=teacher,
    )


def _apply_sgd_step(prompt: Tensor, loss: Tensor, learning_rate: float) -> Tensor:
    """Return `prompt` after one step of SGD without momentum."""
    (gradient,) = torch.autograd.grad(loss, prompt)
    if not gradient.isfinite().all():
        raise ClinicError("The model's gradient is not finite. Set precision to float32.")
    return (prompt.detach() - learning_rate * gradient).requires_grad_()
