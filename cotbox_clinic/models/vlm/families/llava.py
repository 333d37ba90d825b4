"""LLaVA-1.5 and its descendants, VisCoT and LLaVA-Med, as transformers saves them or in the original layout."""

from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import (
    AutoConfig,
    CLIPImageProcessorPil,
    CLIPVisionConfig,
    CLIPVisionModel,
    LlamaTokenizer,
    LlavaConfig,
)

from cotbox_clinic.errors import ModelLoadError
from cotbox_clinic.models.checkpoint import ModelCheckpoint
from cotbox_clinic.models.vlm.backbone import Processor, VlmBackbone

_ORIGINAL_KEYS = {
    r"^model\.vision_tower\.vision_tower\.(?:vision_model\.)?": "model.vision_tower.",
    r"^model\.mm_projector\.0\.": "model.multi_modal_projector.linear_1.",
    r"^model\.mm_projector\.2\.": "model.multi_modal_projector.linear_2.",
    r"^model\.embed_tokens\.": "model.language_model.embed_tokens.",
    r"^model\.layers\.": "model.language_model.layers.",
    r"^model\.norm\.": "model.language_model.norm.",
}
_VERSION_1_5 = {
    "mm_projector_type": ("mlp2x_gelu",),
    "mm_use_im_start_end": (False, None),
    "mm_vision_select_feature": ("patch", None),
    "image_aspect_ratio": ("pad", "square", None),
}


class Llava(VlmBackbone):
    padding = (122, 116, 104)  # CLIP's mean color.

    @classmethod
    def load_model(cls, checkpoint: ModelCheckpoint, **options: Any) -> tuple[Any, set[str]]:
        if not (tower := checkpoint.get_vision_tower()):
            return super().load_model(checkpoint, **options)
        config = _convert_config(checkpoint, tower)
        model, missing = super().load_model(checkpoint, config=config, key_mapping=_ORIGINAL_KEYS, **options)
        # A checkpoint may omit the frozen tower. If it includes one, that tower may be tuned and takes precedence.
        tower_keys = {f"model.vision_tower.{name}" for name in model.model.vision_tower.state_dict()}
        if tower_keys <= missing:
            loaded: Any = CLIPVisionModel.from_pretrained(tower.download_files(), output_loading_info=True, **options)
            model.model.vision_tower, loading_info = loaded
            missing = (missing - tower_keys) | set(loading_info["missing_keys"])
        return model, missing

    @classmethod
    def load_processor(cls, checkpoint: ModelCheckpoint) -> Processor:
        images = CLIPImageProcessorPil.from_pretrained((checkpoint.get_vision_tower() or checkpoint).download_files())
        tokenizer = LlamaTokenizer.from_pretrained(checkpoint.download_files())
        if "<0x0A>" not in tokenizer.get_vocab():
            raise ModelLoadError(
                f"{checkpoint} is not built like LLaVA-1.5: its tokenizer is not Llama 2's or Mistral's."
            )
        return Processor(tokenizer, images)

    def build_image_inputs(self, view: Image) -> dict[str, Tensor]:
        vision = self.model.config.vision_config
        size = {"height": vision.image_size, "width": vision.image_size}
        # The stock processor crops to the center, which would hide part of the image.
        pixels = self.processor.image_processor(
            self.pad_image(view), size=size, do_center_crop=False, return_tensors="pt"
        )
        before, after = (
            self.tokenizer.encode(part, add_special_tokens=False) for part in self.template[0].split("<image>")
        )
        image = [self.model.config.image_token_id] * (vision.image_size // vision.patch_size) ** 2
        ids = torch.tensor([[self.tokenizer.bos_token_id, *before, *image, *after]], device=self.device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **pixels.to(self.device, self.model.dtype)}

    def tokenize_text(self, text: str) -> list[int]:
        """Tokenize without SentencePiece's leading space, which a prepended line break absorbs."""
        return super().tokenize_text("\n" + text)[len(super().tokenize_text("\n")) :]


def _convert_config(checkpoint: ModelCheckpoint, tower: ModelCheckpoint) -> LlavaConfig:
    """Convert the original layout's config, which is the language model's config with additional keys."""
    original = dict(checkpoint.config)
    for key, supported in _VERSION_1_5.items():
        if original.get(key) not in supported:
            raise ModelLoadError(f"{checkpoint} is not built like LLaVA-1.5: its {key} is {original.get(key)!r}.")
    language = "mistral" if original.pop("model_type") == "llava_mistral" else "llama"
    return LlavaConfig(
        text_config=AutoConfig.for_model(language, **original),
        vision_config=CLIPVisionConfig.from_pretrained(tower.download_files()),
        vision_feature_layer=original["mm_vision_select_layer"],
        # The vocabulary has no image token. <unk> serves, since these tokenizers fall back on bytes.
        image_token_index=0,
    )
