"""The baseline of question.py: load stock SmolVLM and generate once, on one tile, with no box and no adaptation."""

import sys

import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor


def load_stock_model(directory):
    processor = AutoProcessor.from_pretrained(directory)
    return AutoModelForImageTextToText.from_pretrained(directory, dtype=torch.float32), processor


def generate_answer(model, processor, image, question):
    """Generate two tokens, a word and the end of the reply, so that long replies do not slow the baseline."""
    content = [{"type": "image"}, {"type": "text", "text": question}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    inputs = processor(text=text, images=[image], do_image_splitting=False, return_tensors="pt")
    return processor.decode(model.generate(**inputs, do_sample=False, max_new_tokens=2)[0, -2:])


if __name__ == "__main__":
    directory, image_path, question = sys.argv[1:]
    print(generate_answer(*load_stock_model(directory), Image.open(image_path), question))
