"""Checkpoints of each family's real classes, with tiny random weights, made without a network."""

import io
import json
import re
import tempfile
from pathlib import Path

import sentencepiece
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from cotbox_clinic.models.adapter import find_adapter
from cotbox_clinic.models.vlm.backbone import Processor
from cotbox_clinic.models.vlm.families.llava import Llava

WORDS = "Is there an effusion? yes no Yes No. Which organ is shown? lung heart liver left right User: Assistant:"
TEXT_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "rope_theta": 500.0,
    "initializer_range": 0.2,  # Large enough that replies depend on the image and on every earlier token.
}
VISION_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
CLIP_CONFIG = {**VISION_CONFIG, "image_size": 56, "patch_size": 14}
WRITTEN_BY_VERSION_4 = {"torch_dtype": "bfloat16", "rope_scaling": None, "max_length": 4096, "use_cache": False}
CHAT_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SLIDING_WINDOW = 12
"""Gemma's sliding window, shorter than its image. Mistral slides in every layer, so gets four times that."""


def build_corpus():
    prompts = [find_adapter(name).manifest.prompts for name in TINY_MODEL_WRITERS]
    return [WORDS, " " + WORDS, "1], 2]}", *(text for prompt in prompts for text in (prompt.answer, prompt.box))]


def train_tokenizer(special, **roles):
    """Byte-level BPE that knows the adapters' instructions word by word, and spells numbers digit by digit."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    core.train_from_iterator(
        build_corpus(), trainers.BpeTrainer(initial_alphabet=alphabet, special_tokens=special, show_progress=False)
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, **roles)


def save_sentencepiece(directory):
    """A tokenizer.model with Llama's settings, and no tokenizer.json, as the original LLaVA checkpoints have it."""
    model_file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(build_corpus()),
        model_writer=model_file,
        model_type="bpe",
        vocab_size=1000,
        hard_vocab_limit=False,
        character_coverage=1.0,
        required_chars="0123456789[",
        byte_fallback=True,
        split_digits=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "tokenizer.model").write_bytes(model_file.getvalue())
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "legacy": false}')
    return transformers.LlamaTokenizer.from_pretrained(directory)


def build_model(model_class, config, tokenizer):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = model_class(config).eval()
        for weight in model.parameters():
            if not weight.any():  # Gemma's projector starts at zero, which would hide the image.
                weight.normal_(std=0.2)
        # No trained model says its image token, and the stock forward pass cannot take one in a reply.
        model.lm_head.weight[config.image_token_id] = 0
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    return model


def save_checkpoint(directory, model_class, config, tokenizer, template, preprocessor):
    transformers.utils.logging.disable_progress_bar()
    build_model(model_class, config, tokenizer).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    (directory / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return directory


def rename_weights(model, names):
    """Return the weights under another layout's names, omitting those whose new prefix is None."""
    pattern = re.compile("|".join(map(re.escape, names)))
    matches = ((pattern.match(key), key, weight) for key, weight in model.state_dict().items())
    return {
        names[match[0]] + key[match.end() :]: weight for match, key, weight in matches if names[match[0]] is not None
    }


def build_chat_template(user, image, end, assistant):
    """A chat template for one turn of the user's."""
    parts = (
        "{% for part in messages[0]['content'] %}{{ part['text'] if part['type'] == 'text' else IMAGE }}{% endfor %}"
    )
    return user + parts.replace("IMAGE", json.dumps(image)) + "{{ " + json.dumps(end + assistant) + " }}"


def save_tiny_smolvlm(directory, tile=128):
    """An 8 x 8 grid of patches, 32 wide, from four layers; four image tokens."""
    special = ["<|im_start|>", "<|im_end|>", "<fake_token_around_image>", "<global-img>", "<image>"]
    tokenizer = train_tokenizer(
        [*special, "<end_of_utterance>"], eos_token="<end_of_utterance>", pad_token="<|im_end|>"
    )
    config = transformers.Idefics3Config(
        text_config={
            **TEXT_CONFIG,
            "model_type": "llama",
            "vocab_size": len(tokenizer),
            "pad_token_id": tokenizer.pad_token_id,
        },
        vision_config={**VISION_CONFIG, "image_size": tile, "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        scale_factor=4,
    )
    preprocessor = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "max_image_size": {"longest_edge": tile},
    }
    template = build_chat_template("<|im_start|>User:", "<image>", "<end_of_utterance>\n", "Assistant:")
    save_checkpoint(directory, transformers.Idefics3ForConditionalGeneration, config, tokenizer, template, preprocessor)
    (directory / "adapter.toml").write_text('family = "smolvlm"\nweights = "."\n')
    return directory


def save_tiny_qwen(directory, version):
    special = [*CHAT_TOKENS, "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
    tokenizer = train_tokenizer(special, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    tokens = dict(zip(names, tokenizer.convert_tokens_to_ids(special[3:]), strict=True))
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    text = {**TEXT_CONFIG, "vocab_size": len(tokenizer), "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 2}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    vision["initializer_range"] = 0.2
    if version == "2.5":
        vision |= {"patch_size": 14, "window_size": 56, "fullatt_block_indexes": [1]}
        config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **tokens)
        model_class = transformers.Qwen2_5_VLForConditionalGeneration
        preprocessor = {"min_pixels": 56 * 56, "max_pixels": 12845056, "patch_size": 14}
    else:
        vision |= {"patch_size": 16, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
        config = transformers.Qwen3VLConfig(text_config=text, vision_config=vision, **tokens)
        model_class = transformers.Qwen3VLForConditionalGeneration
        preprocessor = {"size": {"shortest_edge": 64 * 64, "longest_edge": 16777216}, "patch_size": 16}
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    template = build_chat_template("<|im_start|>user\n", image, "<|im_end|>\n", "<|im_start|>assistant\n")
    preprocessor["image_processor_type"] = "Qwen2VLImageProcessor"
    return save_checkpoint(directory, model_class, config, tokenizer, template, preprocessor)


def save_tiny_medgemma(directory):
    """One sliding layer and one full one. The image's 16 tokens see each other both ways."""
    images = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    special = ["<pad>", "<end_of_turn>", "<bos>", "<start_of_turn>", *images.values()]
    tokenizer = train_tokenizer(
        special, bos_token="<bos>", eos_token="<end_of_turn>", pad_token="<pad>", extra_special_tokens=images
    )
    layers = {"sliding_window": SLIDING_WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
    config = transformers.Gemma3Config(
        text_config={**TEXT_CONFIG, **layers, "vocab_size": len(tokenizer), "query_pre_attn_scalar": 4},
        vision_config={**VISION_CONFIG, "image_size": 56, "patch_size": 14, "vision_use_head": False},
        mm_tokens_per_image=16,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
    )
    # Tied to random embeddings, the output layer would only repeat the last token.
    config.tie_word_embeddings = config.text_config.tie_word_embeddings = False
    template = build_chat_template(
        "<bos><start_of_turn>user\n", "<start_of_image>", "<end_of_turn>\n", "<start_of_turn>model\n"
    )
    preprocessor = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 56, "width": 56}}
    save_checkpoint(directory, transformers.Gemma3ForConditionalGeneration, config, tokenizer, template, preprocessor)
    (directory / "processor_config.json").write_text('{"processor_class": "Gemma3Processor", "image_seq_length": 16}')
    return directory


def build_llava_model(tokenizer, **text):
    text = {**TEXT_CONFIG, "model_type": "llama", "vocab_size": len(tokenizer), **text}
    config = transformers.LlavaConfig(
        text_config=text, vision_config={**CLIP_CONFIG, "model_type": "clip_vision_model"}, image_token_index=0
    )
    return build_model(transformers.LlavaForConditionalGeneration, config, tokenizer)


def save_clip_processor(directory):
    transformers.CLIPImageProcessorPil(size={"shortest_edge": 56}, crop_size=56).save_pretrained(directory)


def save_tiny_llava(directory):
    """Save the model in transformers' layout."""
    build_llava_model(save_sentencepiece(directory)).save_pretrained(directory)
    save_clip_processor(directory)
    return directory


def save_original_llava(directory, mistral=False, with_tower=True):
    """A flat config, the original's names, and CLIP in its own directory. Returns the model that was saved."""
    language = {"model_type": "mistral", "sliding_window": 4 * SLIDING_WINDOW} if mistral else {}
    model = build_llava_model(save_sentencepiece(directory), **language)
    clip = transformers.CLIPModel(
        transformers.CLIPConfig(vision_config=CLIP_CONFIG, text_config={**VISION_CONFIG, "vocab_size": 8})
    )
    if not with_tower:  # Otherwise CLIP's weights differ from the checkpoint's, which must win.
        clip.vision_model.load_state_dict(model.model.vision_tower.state_dict())
    clip.config.save_pretrained(directory / "clip")
    torch.save(clip.state_dict(), directory / "clip" / "pytorch_model.bin")
    save_clip_processor(directory / "clip")
    names = {
        "model.language_model.": "model.",
        "model.vision_tower.": "model.vision_tower.vision_tower.vision_model." if with_tower else None,
        "model.multi_modal_projector.linear_1.": "model.mm_projector.0.",
        "model.multi_modal_projector.linear_2.": "model.mm_projector.2.",
        "lm_head.": "lm_head.",
    }
    if mistral:
        save_file(rename_weights(model, names), directory / "model.safetensors")
    else:
        torch.save(rename_weights(model, names), directory / "pytorch_model.bin")
    config = {
        **TEXT_CONFIG,
        **language,
        "model_type": "llava_mistral" if mistral else "llava",
        "architectures": ["LlavaMistralForCausalLM" if mistral else "LlavaLlamaForCausalLM"],
        "vocab_size": model.config.text_config.vocab_size,
        "eos_token_id": 2,
        **WRITTEN_BY_VERSION_4,
        "image_aspect_ratio": "pad",
        "mm_projector_type": "mlp2x_gelu",
        "mm_use_im_start_end": False,
        "mm_vision_select_feature": "patch",
        "mm_vision_select_layer": -2,
        "mm_vision_tower": "clip",
    }
    (directory / "config.json").write_text(json.dumps(config))
    return model


def save_tiny_viscot(directory):
    save_original_llava(directory)
    (directory / "adapter.toml").write_text('family = "llava"\nweights = "."\n[box]\ndecimals = 3\n')
    return directory


def save_tiny_llava_med(directory):
    save_original_llava(directory, mistral=True)
    return directory


def save_hulu(directory, language="qwen2"):
    """In Hulu-Med's layout, with the pointers to its own code, which is not there. Returns the model that was saved."""
    tokenizer = train_tokenizer([*CHAT_TOKENS, "<image>"], eos_token="<|im_end|>", pad_token="<|endoftext|>")
    text, vision = {**TEXT_CONFIG, "vocab_size": len(tokenizer), "eos_token_id": 2}, {**VISION_CONFIG, "patch_size": 14}
    config = transformers.VideoLlama3Config(
        text_config={**text, "model_type": language}, vision_config=dict(vision), image_token_id=3
    )
    model = build_model(transformers.VideoLlama3ForConditionalGeneration, config, tokenizer)
    tokenizer.save_pretrained(directory)
    names = {
        "model.language_model.": "model.",
        "model.vision_model.": "model.vision_encoder.",
        "model.projector.": "model.mm_projector.",
        "lm_head.": "lm_head.",
    }
    save_file(rename_weights(model, names), directory / "model.safetensors")
    hulu_config = {
        "model_type": f"hulumed_{language}",
        "auto_map": {"AutoConfig": f"configuration_hulumed_{language}.Config"},
        "vision_encoder_config": {**vision, "model_type": "hulumed_vision_encoder"},
        "mm_projector_type": "mlp2x_gelu",
        "image_token_index": 3,
        **WRITTEN_BY_VERSION_4,
    }
    (directory / "config.json").write_text(json.dumps(text | hulu_config))
    preprocessor = {
        "image_processor_type": "HulumedImageProcessor",
        "auto_map": {"AutoImageProcessor": "image_processing_hulumed.HulumedImageProcessor"},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "min_tokens": 16,
        "max_tokens": 16384,
        "patch_size": 14,
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return model


def save_tiny_hulu(directory):
    save_hulu(directory)
    return directory


TINY_MODEL_WRITERS = {
    "smolvlm": save_tiny_smolvlm,
    "llava": save_tiny_llava,
    "viscot": save_tiny_viscot,
    "llava-med": save_tiny_llava_med,
    "hulu-med": save_tiny_hulu,
    "qwen2.5-vl": lambda directory: save_tiny_qwen(directory, "2.5"),
    "qwen3-vl": lambda directory: save_tiny_qwen(directory, "3"),
    "medgemma": save_tiny_medgemma,
}


def create_random_viscot(device, dtype, **shape):
    """Return a backbone of VisCoT-7B's shape with random weights. It rarely generates an end-of-sequence token."""
    with tempfile.TemporaryDirectory() as directory:
        tokenizer = save_sentencepiece(Path(directory))
    config = transformers.LlavaConfig(**shape, image_token_index=0)  # The defaults are LLaVA-1.5-7B's.
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
    model.lm_head.weight.data[0] = 0
    return Llava(find_adapter("viscot").manifest, model, Processor(tokenizer, transformers.CLIPImageProcessorPil()))
