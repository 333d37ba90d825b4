"""The uncached reference implementation of CoTBox-TTT: every call runs the whole stock model from the pixels.

It shares with the product only the weights, the token layout, the box grammar and the compact model's heads.
"""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from PIL import Image, ImageDraw
from torch.nn.functional import cross_entropy

from cotbox_clinic.models.compact.roles import CompactModel
from cotbox_clinic.models.self_test import build_stock_inputs


@contextmanager
def apply_soft_prompt(backbone, start, prompt):
    def add_prompt(_module, _inputs, embeddings):
        if embeddings.dim() < 3 or embeddings.shape[1] < start + len(prompt):
            return embeddings
        offset = torch.nn.functional.pad(prompt, (0, 0, start, embeddings.shape[1] - start - len(prompt)))
        return (embeddings + offset).to(embeddings.dtype)

    with backbone.model.get_input_embeddings().register_forward_hook(add_prompt):
        yield


@torch.no_grad()
def generate_tokens(backbone, view, context, prompt, max_tokens, strategy):
    inputs, start = build_stock_inputs(backbone, view, context)
    length = inputs["input_ids"].shape[1]

    def force_selected_token(ids, logits):
        reply = ids[0, length:].tolist()
        forced_logits = torch.full_like(logits, -torch.inf)
        forced_logits[0, strategy.select_token(reply, strategy.adjust_logits(reply, logits[0]))] = 0
        return forced_logits

    def should_stop(ids, _scores, **_):
        return torch.tensor([strategy.is_complete(ids[0, length:].tolist())], device=ids.device)

    with apply_soft_prompt(backbone, start, prompt):
        output = backbone.model.generate(
            **inputs,
            do_sample=False,
            repetition_penalty=1.0,
            max_new_tokens=max_tokens,
            logits_processor=[force_selected_token],
            stopping_criteria=[should_stop],
        )
    return output[0, length:].tolist()


def compute_summed_loss(backbone, view, context, prompt, reply, strategy):
    inputs, start = build_stock_inputs(backbone, view, context + reply[:-1])
    with apply_soft_prompt(backbone, start, prompt):
        logits = backbone.model(**inputs, use_cache=False).logits[0, -len(reply) :].float()
    scores = torch.stack([strategy.adjust_logits(reply[:index], row) for index, row in enumerate(logits)])
    return cross_entropy(scores, torch.tensor(reply, device=scores.device), reduction="sum")


def whiten_outside(view, box):
    x1, y1, x2, y2 = box.to_pixels(*view.size).corners
    inside = Image.new("1", view.size)
    ImageDraw.Draw(inside).rectangle((x1, y1, x2 - 1, y2 - 1), fill=1)
    return Image.composite(view, Image.new("RGB", view.size, "white"), inside)


def create_reference_grounder(grounder, question):
    backbone = grounder.backbone
    if isinstance(grounder, CompactModel):

        def create_uncached_session(view):
            backbone.feature_cache.clear()
            grounder.image_features.clear()
            with patch.object(backbone, "tower", backbone.model.model.vision_model):
                return grounder.create_session(view, question)

        return (lambda view, prompt: create_uncached_session(view).predict_box(prompt)), (
            lambda view, box, prompt: create_uncached_session(view).compute_loss(box, prompt)
        )

    context = grounder.instruction + backbone.tokenize_question(question)

    def predict_box(view, prompt):
        grammar = grounder.create_grammar(view)
        return grammar.decode_box(generate_tokens(backbone, view, context, prompt, 256, grammar))

    def compute_loss(view, target, prompt):
        grammar = grounder.create_grammar(view)
        return compute_summed_loss(backbone, view, context, prompt, grammar.encode_box(target), grammar) / 32

    return predict_box, compute_loss


def run_reference_episode(grounder, answerer, image, question, settings):
    backbone = answerer.backbone
    context = answerer.instruction + backbone.tokenize_question(question)
    find_box, box_loss = create_reference_grounder(grounder, question)
    box_prompt, student = grounder.create_soft_prompt().requires_grad_(), answerer.create_soft_prompt().requires_grad_()
    teacher = student.detach().clone()
    box_optimizer = torch.optim.SGD([box_prompt], lr=settings.box_learning_rate)
    answer_optimizer = torch.optim.SGD([student], lr=settings.answer_learning_rate)
    image_strategy = answerer.create_strategy(image, question)
    epochs = []

    for _ in range(settings.epochs):
        first, second = find_box(image, box_prompt), None
        views = [(image, image_strategy)]
        if first:
            crop = whiten_outside(image, first)
            second = find_box(crop, box_prompt) if settings.evidence_consistency else None
            views.append((crop, answerer.create_strategy(crop, question)))
        if second:
            box_optimizer.zero_grad()
            box_loss(image, second, box_prompt).backward()
            box_optimizer.step()

        answer_optimizer.zero_grad()
        teacher_answers = []
        for view, strategy in views:
            reply = generate_tokens(backbone, view, context, teacher, settings.max_answer_tokens, strategy)
            (compute_summed_loss(backbone, view, context, student, reply, strategy) / len(reply)).backward()
            teacher_answers.append(backbone.tokenizer.decode(reply, skip_special_tokens=True).strip())
        answer_optimizer.step()
        momentum = settings.teacher_momentum if settings.ema_teacher else 0
        teacher = momentum * teacher + (1 - momentum) * student.detach()
        epochs.append((first, second, teacher_answers[0], teacher_answers[1] if first else None))

    tokens = generate_tokens(backbone, image, context, student, settings.max_answer_tokens, image_strategy)
    return SimpleNamespace(
        tokens=tuple(tokens), epochs=epochs, box_prompt=box_prompt.detach(), student=student.detach(), teacher=teacher
    )


def list_epoch_outputs(episode):
    """Return the epochs of a cached episode in the form of `run_reference_episode`."""
    return [(epoch.box, epoch.crop_box, epoch.teacher_on_image, epoch.teacher_on_crop) for epoch in episode.epochs]
