"""Qwen2.5-VL and Qwen3-VL. The image keeps its shape, and its tokens have positions in three dimensions."""

from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import AutoTokenizer, ProcessorMixin, Qwen2VLImageProcessorPil

from cotbox_clinic.errors import InvalidInputError
from cotbox_clinic.models.checkpoint import ModelCheckpoint
from cotbox_clinic.models.vlm.backbone import Processor, VlmBackbone


class PatchGridBackbone(VlmBackbone):
    """A backbone with one image token for each cell of a grid whose size depends on the image."""

    def build_image_inputs(self, view: Image) -> dict[str, Tensor]:
        image_processor = self.processor.image_processor
        max_pixels = self.manifest.max_image_tokens * (image_processor.patch_size * image_processor.merge_size) ** 2
        size = {
            "shortest_edge": min(image_processor.size.shortest_edge, max_pixels),
            "longest_edge": max_pixels,
        }  # Both are areas.
        try:
            inputs = image_processor(self.pad_image(view), size=size, return_tensors="pt")
        except ValueError as error:
            raise InvalidInputError(
                f"The model cannot take an image of {view.width} x {view.height}: {error}"
            ) from error
        start: list[int] = self.tokenizer.encode(self.template[0], add_special_tokens=False)
        index = start.index(self.model.config.image_token_id)
        start[index : index + 1] *= int(inputs["image_grid_thw"].prod()) // image_processor.merge_size**2
        ids = torch.tensor([start], device=self.device)
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), **inputs.to(self.device, self.model.dtype)}

    def get_input_size(self, inputs: dict[str, Tensor]) -> tuple[int, int]:
        _, height, width = (inputs["image_grid_thw"][0] * self.processor.image_processor.patch_size).tolist()
        return width, height


class QwenVL(PatchGridBackbone):
    @classmethod
    def load_processor(cls, checkpoint: ModelCheckpoint) -> Any:
        directory = checkpoint.download_files()
        return Processor(
            AutoTokenizer.from_pretrained(directory, trust_remote_code=checkpoint.with_code),
            Qwen2VLImageProcessorPil.from_pretrained(directory),
            ProcessorMixin.get_processor_dict(directory)[0].get("chat_template"),
        )

    def build_image_inputs(self, view: Image) -> dict[str, Tensor]:
        inputs = super().build_image_inputs(view)
        return {**inputs, "mm_token_type_ids": (inputs["input_ids"] == self.model.config.image_token_id).long()}

    def get_next_position(self, inputs: dict[str, Tensor]) -> int:
        """An image advances the position by its longer side, not by its number of tokens."""
        positions, _ = self.model.model.get_rope_index(
            inputs["input_ids"], mm_token_type_ids=inputs["mm_token_type_ids"], image_grid_thw=inputs["image_grid_thw"]
        )
        return int(positions.max()) + 1
