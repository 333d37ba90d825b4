"""SmolVLM on a single tile. Its patch features are cached, because the compact model's heads also use them."""

import hashlib
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image, Resampling
from PIL.Image import new as new_image
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import DynamicCache

from cotbox_clinic.models.cache import LruCache, compute_pixel_key
from cotbox_clinic.models.vlm.backbone import ImagePrefix, VlmBackbone
from cotbox_clinic.models.vlm.onednn import use_onednn_linear


class SmolVLM(VlmBackbone):
    feature_cache_directory: Path | None = None
    """The directory in which tuning caches the vision tower's output."""

    @property
    def tile_size(self) -> int:
        return int(self.manifest.tile or self.model.config.vision_config.image_size)

    def build_image_inputs(self, view: Image) -> dict[str, Tensor]:
        config = self.model.config
        self.processor.image_seq_len = (self.tile_size // config.vision_config.patch_size // config.scale_factor) ** 2
        inputs = self.processor(
            text=self.template[0],
            images=[self.resize_to_tile(view)],
            do_image_splitting=False,
            size={"longest_edge": self.tile_size},
            max_image_size={"longest_edge": self.tile_size},
            return_tensors="pt",
        )
        return dict(inputs.to(self.device, self.model.dtype))

    def compute_prefix(self, view: Image) -> ImagePrefix:
        features = self.get_features(view)
        embeddings = self.embed_prefix(features[-1])
        cache = DynamicCache(config=self.model.config)
        self.decoder(inputs_embeds=embeddings[None], cache=cache, use_cache=True)
        return ImagePrefix(cache, len(embeddings), (self.tile_size, self.tile_size), self.embed_image(view))

    def embed_image(self, view: Image) -> Tensor:
        return self.get_features(view).float().mean(1).flatten()

    def embed_prefix(self, patches: Tensor) -> Tensor:
        """Map the tower's last layer, (patches, vision width), to the prefix's embeddings, (tokens, text width)."""
        is_image = torch.tensor(self._start_tokens, device=self.device) == self.model.config.image_token_id
        image = self.model.model.connector(patches[None])[0]
        return self.embed_tokens(self._start_tokens).masked_scatter(is_image[:, None], image.to(self.model.dtype))

    def resize_to_tile(self, view: Image) -> Image:
        return view.resize((self.tile_size, self.tile_size), Resampling.LANCZOS)

    @torch.no_grad()
    def get_features(self, view: Image) -> Tensor:
        """Return (4, patches, vision width): the tower's output after each quarter of its layers."""
        return self.feature_cache.get_or_compute(
            compute_pixel_key(view), lambda: self._load_or_compute_features(self.resize_to_tile(view))
        )

    @cached_property
    def feature_cache(self) -> LruCache[Tensor]:
        return LruCache(capacity=8)

    @cached_property
    def tower(self) -> Any:
        return use_onednn_linear(self.model.model.vision_model)

    @cached_property
    def _start_tokens(self) -> list[int]:
        return self.build_image_inputs(new_image("RGB", (1, 1)))["input_ids"][0].tolist()

    def _load_or_compute_features(self, tile: Image) -> Tensor:
        if self.feature_cache_directory is None:
            return self._run_tower(tile)
        path = self.feature_cache_directory / f"{hashlib.sha256(tile.tobytes()).hexdigest()}.safetensors"
        if not path.exists():
            save_file({"features": self._run_tower(tile)}, path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return load_file(path)["features"].to(self.device, self.model.dtype)

    def _run_tower(self, tile: Image) -> Tensor:
        output = self.tower(self.build_image_inputs(tile)["pixel_values"][0], output_hidden_states=True)
        depth = len(output.hidden_states) - 1
        earlier = [output.hidden_states[depth * quarter // 4] for quarter in (1, 2, 3)]
        return torch.cat([*earlier, output.last_hidden_state])
