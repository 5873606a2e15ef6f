import json
import re

import pytest
import torch
import transformers
from edge_support import ROOT, run_python
from PIL import Image


@pytest.mark.slow
def test_the_demo_learns_from_the_pictures_and_transformers_agrees(tmp_path):
    result = run_python(ROOT / "examples/demo_images.py", "--out", tmp_path, timeout=600)
    assert result.returncode == 0, result.stderr
    before, after, shuffled = map(float, re.findall(r": +([\d.]+)%", result.stdout))
    assert (before < 35, after > 80, shuffled < 35) == (True, True, True), result.stdout

    folder = tmp_path / "grpo/model"
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = [json.loads(line) for line in (tmp_path / "held_out.jsonl").read_text().splitlines()]
    images = [Image.open(tmp_path / row["images"][0]).convert("RGB") for row in rows]
    seen = transformers.Qwen2VLImageProcessorPil.from_pretrained(folder)(
        images, return_tensors="pt"
    )
    place = "<|vision_start|>" + "<|image_pad|>" * 4 + "<|vision_end|>"
    chats = [[{"role": "user", "content": x["prompt"].replace("<image>", place)}] for x in rows]
    ids = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_tensors="pt")
    is_image = (ids["input_ids"] == model.config.image_token_id).int()
    with torch.no_grad():
        answers = model(**ids, **seen, mm_token_type_ids=is_image).logits[:, -1].argmax(1)
    right = [tokenizer.decode(x) == row["label"] for x, row in zip(answers, rows, strict=True)]
    assert 100 * sum(right) / len(rows) == pytest.approx(after, abs=0.5)
