"""A frozen vision-language model, split after the image tokens.

A conversation is laid out as: template start, image | instruction + soft prompt, question, template end, reply.
Everything before the bar is the same for every question and epoch, so its keys and values are computed once per view.
"""

import copy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Self

import torch
from PIL.Image import Image
from PIL.Image import new as new_image
from torch import Tensor
from transformers import AutoModelForImageTextToText, AutoProcessor, Cache, DynamicCache

from cotbox_clinic.errors import ModelLoadError, UsageError
from cotbox_clinic.models.adapter import TEXT_PLACEHOLDER, Manifest
from cotbox_clinic.models.cache import LruCache, compute_pixel_key
from cotbox_clinic.models.checkpoint import ModelCheckpoint
from cotbox_clinic.models.vlm.onednn import use_onednn_linear

_TEXT_MARKER = "\ue000"
_MAX_PADDED_SIDE = 4096


@dataclass(frozen=True)
class ImagePrefix:
    """The decoder's state after the image tokens."""

    cache: Cache
    next_position: int
    input_size: tuple[int, int]
    """The view's width and height after the model's own resizing."""
    embedding: Tensor
    """The image's embedding, for out-of-distribution detection."""

    def copy_cache(self) -> Cache:
        """Return a cache that can be extended. Layers grow by concatenation, so sharing their tensors is safe."""
        cache = copy.copy(self.cache)
        cache.layers = [copy.copy(layer) for layer in self.cache.layers]
        return cache


@dataclass(frozen=True)
class Processor:
    """Replaces a stock processor that is missing, or that requires torchvision for video."""

    tokenizer: Any
    image_processor: Any
    chat_template: str | None = None


class VlmBackbone:
    """A model that works with its stock processor and forward pass. Subclasses override what differs."""

    padding: ClassVar[tuple[int, int, int]] = (0, 0, 0)

    def __init__(self, manifest: Manifest, model: Any, processor: Any) -> None:
        self.manifest = manifest
        self.model = model.eval().requires_grad_(False)
        self.processor = processor
        self.tokenizer = processor.tokenizer
        self.prefixes: LruCache[ImagePrefix] = LruCache(capacity=4)

    @classmethod
    def from_checkpoint(
        cls, manifest: Manifest, checkpoint: ModelCheckpoint, device: torch.device, dtype: torch.dtype
    ) -> Self:
        if dtype == torch.float16 and checkpoint.overflows_in_float16():
            raise UsageError(
                f"{checkpoint} is a Gemma model, which overflows in float16. Set precision to bfloat16 or float32."
            )
        model, missing = cls.load_model(
            checkpoint,
            dtype=dtype,
            # On a CPU, plain matrix products use its bfloat16 instructions and the fused attention kernel does not.
            attn_implementation="eager" if device.type == "cpu" and dtype == torch.bfloat16 else "sdpa",
            device_map=None if device.type == "cpu" else device,
            use_kernels=False,  # By default, transformers downloads kernels from the hub for a CUDA device.
        )
        if missing:  # transformers fills them with random numbers.
            raise ModelLoadError(
                f"{checkpoint} lacks {len(missing)} of the weights of a {manifest.family} model, such as "
                f"{min(missing)}. Check the family, or get the files again."
            )
        return cls(manifest, model, cls.load_processor(checkpoint))

    @classmethod
    def load_model(cls, checkpoint: ModelCheckpoint, **options: Any) -> tuple[Any, set[str]]:
        """Return the model and the names of the weights that `checkpoint` lacks."""
        loaded: Any = AutoModelForImageTextToText.from_pretrained(
            checkpoint.download_files(), trust_remote_code=checkpoint.with_code, output_loading_info=True, **options
        )
        model, loading_info = loaded
        return model, set(loading_info["missing_keys"])

    @classmethod
    def load_processor(cls, checkpoint: ModelCheckpoint) -> Any:
        return AutoProcessor.from_pretrained(checkpoint.download_files(), trust_remote_code=checkpoint.with_code)

    def build_image_inputs(self, view: Image) -> dict[str, Tensor]:
        """Return the stock model's inputs for the template's start and the image."""
        start, bos_token = self.template[0], self.tokenizer.bos_token
        inputs = self.processor(
            text=start,
            images=[self.pad_image(view)],
            add_special_tokens=not (bos_token and start.startswith(bos_token)),
            return_tensors="pt",
        )
        return dict(inputs.to(self.device, self.model.dtype))

    def compute_prefix(self, view: Image) -> ImagePrefix:
        inputs = self.build_image_inputs(view)
        cache = DynamicCache(config=self.model.config)
        states = self.model.base_model(**inputs, cache=cache, use_cache=True).last_hidden_state[0]
        return ImagePrefix(cache, self.get_next_position(inputs), self.get_input_size(inputs), states.float().mean(0))

    def get_next_position(self, inputs: dict[str, Tensor]) -> int:
        return inputs["input_ids"].shape[1]

    def get_input_size(self, inputs: dict[str, Tensor]) -> tuple[int, int]:
        return inputs["pixel_values"].shape[-1], inputs["pixel_values"].shape[-2]

    def pad_image(self, view: Image) -> Image:
        """Return `view` padded to a square if the box format is relative to one."""
        if not self.manifest.box.padded:
            return view
        side = min(max(view.size), _MAX_PADDED_SIDE)
        view = view.resize((max(1, view.width * side // max(view.size)), max(1, view.height * side // max(view.size))))
        square = new_image("RGB", (side, side), self.padding)
        square.paste(view, ((side - view.width) // 2, (side - view.height) // 2))
        return square

    def embed_image(self, view: Image) -> Tensor:
        """Return the image's embedding, for out-of-distribution detection."""
        return self.get_prefix(view).embedding

    @torch.no_grad()
    def get_prefix(self, view: Image) -> ImagePrefix:
        return self.prefixes.get_or_compute(compute_pixel_key(view), lambda: self.compute_prefix(view))

    def compute_logits(self, cache: Cache, position: int, embeddings: Tensor, logit_count: int) -> Tensor:
        """Feed (tokens, width) `embeddings`, and return the float32 logits of the last `logit_count` tokens."""
        positions = torch.arange(position, position + len(embeddings), device=self.device)
        output = self.decoder(inputs_embeds=embeddings[None], position_ids=positions[None], cache=cache, use_cache=True)
        logits: Tensor = self.model.get_output_embeddings()(output.last_hidden_state[0, -logit_count:])
        return logits.float()

    @cached_property
    def decoder(self) -> Any:
        return use_onednn_linear(self.model.get_decoder())

    @cached_property
    def template(self) -> tuple[str, str]:
        """The chat template's text before and after the user's words."""
        if self.manifest.template:
            start, end = self.manifest.template.split(TEXT_PLACEHOLDER)
            return start, end
        if not (source := self.processor.chat_template or self.tokenizer.chat_template):
            raise ModelLoadError(
                f"{self.manifest.weights} has no chat template. Give it a template in an adapter.toml."
            )
        content = [{"type": "image"}, {"type": "text", "text": _TEXT_MARKER}]
        text = self.tokenizer.apply_chat_template(
            [{"role": "user", "content": content}], chat_template=source, add_generation_prompt=True, tokenize=False
        )
        start, end = text.split(_TEXT_MARKER)
        return start, end

    def check_template(self) -> None:
        """Reject a custom template that misplaces the image token, with which the model would ignore the image."""
        if self.manifest.template:
            try:
                has_image_token = (
                    self.model.config.image_token_id in self.build_image_inputs(new_image("RGB", (1, 1)))["input_ids"]
                )
            except ValueError:
                has_image_token = False
            if not has_image_token:
                raise ModelLoadError(f"The template must hold the model's image token once, before {TEXT_PLACEHOLDER}.")

    @cached_property
    def stop_tokens(self) -> frozenset[int]:
        configured = self.model.generation_config.eos_token_id
        tokens = [*(configured if isinstance(configured, list) else [configured]), self.tokenizer.eos_token_id]
        return frozenset(token for token in tokens if token is not None)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.model.device
        return device

    def create_soft_prompt(self, tokens: int) -> Tensor:
        return torch.zeros(tokens, self.model.get_input_embeddings().embedding_dim, device=self.device)

    def tokenize_text(self, text: str) -> list[int]:
        """Tokenize `text` literally: the spelling of a special token does not produce that token."""
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)
        return tokens

    def embed_tokens(self, tokens: list[int]) -> Tensor:
        ids = torch.tensor(tokens, dtype=torch.long, device=self.device)
        embeddings: Tensor = self.model.get_input_embeddings()(ids)
        return embeddings

    def tokenize_instruction(self, instruction: str, length: int) -> list[int]:
        tokens = self.tokenize_text(instruction)
        if len(tokens) > length:
            raise ModelLoadError(f"The instruction {instruction!r} has {len(tokens)} tokens. Shorten it to {length}.")
        return tokens + self.tokenize_text("\n")[-1:] * (length - len(tokens))

    def tokenize_question(self, question: str) -> list[int]:
        """Return the tokens of `question` and of the template's end, up to the start of the reply."""
        if self.manifest.prompts.lower_case:
            question = " ".join(question.lower().split()).strip("?.! ") + "?"
        end: list[int] = self.tokenizer.encode(self.template[1], add_special_tokens=False)
        return self.tokenize_text(question) + end

    def tokenize_answer(self, answer: str) -> list[int]:
        """Return the tokens of `answer` as it appears in training, including the end-of-sequence token."""
        return [*self.tokenize_text(" " + answer), self.tokenizer.eos_token_id]
