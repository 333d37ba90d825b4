"""Hulu-Med, without its own code, which needs transformers 4. Layer for layer it is transformers' VideoLLaMA 3."""

from typing import Any

from transformers import AutoConfig, Qwen2Tokenizer, VideoLlama3Config, VideoLlama3ImageProcessorPil

from cotbox_clinic.errors import ModelLoadError
from cotbox_clinic.models.checkpoint import ModelCheckpoint
from cotbox_clinic.models.vlm.backbone import Processor
from cotbox_clinic.models.vlm.families.qwen import PatchGridBackbone

_KEY_MAPPING = {
    r"^model\.vision_encoder\.": "model.vision_model.",
    r"^model\.mm_projector\.": "model.projector.",
    r"^model\.embed_tokens\.": "model.language_model.embed_tokens.",
    r"^model\.layers\.": "model.language_model.layers.",
    r"^model\.norm\.": "model.language_model.norm.",
}


class HuluMed(PatchGridBackbone):
    @classmethod
    def load_model(cls, checkpoint: ModelCheckpoint, **options: Any) -> tuple[Any, set[str]]:
        text = {key: value for key, value in checkpoint.config.items() if key != "auto_map"}
        if not (vision := text.pop("vision_encoder_config", None)):
            raise ModelLoadError(f"{checkpoint} is not in Hulu-Med's format for transformers. Use its main branch.")
        config = VideoLlama3Config(
            text_config=AutoConfig.for_model(text.pop("model_type").removeprefix("hulumed_"), **text),
            vision_config={**vision, "model_type": "video_llama_3_vision"},
            image_token_id=text["image_token_index"],
        )
        return super().load_model(checkpoint, config=config, key_mapping=_KEY_MAPPING, **options)

    @classmethod
    def load_processor(cls, checkpoint: ModelCheckpoint) -> Processor:
        saved, _ = VideoLlama3ImageProcessorPil.get_image_processor_dict(checkpoint.download_files())
        image_processor = VideoLlama3ImageProcessorPil(
            **{key: saved[key] for key in ("image_mean", "image_std", "patch_size", "resample") if key in saved},
            min_pixels=saved["min_tokens"] * saved["patch_size"] ** 2,
        )
        return Processor(Qwen2Tokenizer.from_pretrained(checkpoint.download_files()), image_processor)
