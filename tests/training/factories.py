"""A data set in SLAKE's layout whose answers and boxes follow from the pixels: a bright square, the "liver"."""

import json
import random

from PIL import Image, ImageDraw


def write_slake_dataset(directory, images=(("train", 24), ("validate", 12), ("test", 6))):
    rng = random.Random(0)
    for split, count in images:
        rows = []
        for index in range(count):
            name = f"{split}{index}/source.jpg"
            path = directory / "imgs" / name
            path.parent.mkdir(parents=True)
            image, has_liver = Image.new("L", (96, 64), rng.randrange(20, 40)), index % 2 == 0
            x, y = rng.randrange(8, 56), rng.randrange(4, 28)
            ImageDraw.Draw(image).rectangle((0, 60, 95, 63), 90)
            if has_liver:
                ImageDraw.Draw(image).rectangle((x, y, x + 31, y + 31), 230)
            image.save(path)
            path.with_name("detection.json").write_text(json.dumps([{"Liver": [x, y, 32, 32]}] * has_liver))
            common = {"img_name": name, "q_lang": "en", "modality": "CT", "answer_type": "CLOSED"}
            rows += [
                common | {"question": "Does the picture contain liver?", "answer": "Yes" if has_liver else "No"},
                common | {"question": "What modality is used?", "answer": "CT", "answer_type": "OPEN"},
                common | {"question": "这是什么?", "answer": "肝脏", "q_lang": "zh"},
            ]
        (directory / f"{split}.json").write_text(json.dumps(rows))
    return directory
