"""Small Qwen3.5 models with a vision tower, drawn images, and what transformers makes of both."""

import base64
import io
import json

import numpy as np
import torch
import transformers
from edge_support import VOCAB_SIZE, byte_tokenizer, write_model_files
from engine_models import CONFIGS, draw
from inphase import _engine
from PIL import Image
from safetensors.torch import save_file

MARKERS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
PLACEHOLDER = "".join(MARKERS)
START, PAD, END = range(byte_tokenizer().get_vocab_size(), byte_tokenizer().get_vocab_size() + 3)
SIDE = 8  # pixels to a token's side
TOWER = "model.visual."
PROCESSOR = {
    "size": {"shortest_edge": 2 * SIDE**2, "longest_edge": 2**20},
    "patch_size": SIDE // 2,
    "image_mean": [0.5] * 3,
    "image_std": [0.5] * 3,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a{% endif %}"
)
# For each model, its language model, and the width of a head of its tower.
MODELS = {
    "dense": ("qwen3.5", 8),
    "experts": ("qwen3.5-moe", 12),
    "wide": ("wide-qwen3.5-equal-heads", 64),
    "wide-moe": ("wide-qwen3.5-moe", 64),
    "wide-72": ("wide-qwen3.5", 72),
}


def config_of(name):
    language, head_width = MODELS[name]
    text = CONFIGS[language] | {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 8192}
    if name == "wide":
        text["intermediate_size"] = 144  # it still fits the kernels when TP halves it
    tower = {"depth": 2, "num_heads": 2, "hidden_size": 2 * head_width, "intermediate_size": 40}
    tower |= {"patch_size": SIDE // 2, "num_position_embeddings": 25}
    return {
        "model_type": text["model_type"].removesuffix("_text"),
        "text_config": text,
        "vision_config": tower | {"out_hidden_size": text["hidden_size"]},
        "tie_word_embeddings": True,
        **dict(vision_start_token_id=START, image_token_id=PAD, vision_end_token_id=END),
    }


def write_vision_model(folder, name, template=TEMPLATE, weights=True):
    config = config_of(name)
    write_model_files(folder, template)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(MARKERS)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR))
    if weights:
        with torch.device("meta"):
            settings = transformers.AutoConfig.from_pretrained(folder)
            model = transformers.AutoModelForImageTextToText.from_config(settings)
        generator = torch.Generator().manual_seed(0)
        tensors = {
            key: _draw(key, x.shape, config, generator) for key, x in model.named_parameters()
        }
        save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def _draw(name, shape, config, generator):
    if not name.startswith(TOWER):
        return draw(name, shape, config, generator)
    noise = torch.randn(shape, generator=generator)
    if len(shape) == 1:
        return (noise / 4 + name.endswith("weight")).bfloat16().float()
    return (noise * noise[0].numel() ** -0.5).bfloat16().float()


def picture(rows, columns, seed=0, side=SIDE):
    """Noise that needs no resizing, and takes that many tokens."""
    shape = rows * side, columns * side, 3
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8))


def file_of(image, kind="PNG", **settings):
    image.save(file := io.BytesIO(), kind, **settings)
    return file.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(file_of(image)).decode()


def sequence(*pieces, seed=0):
    """From images, and numbers of random tokens of text. The Trainer takes the result as a row."""
    rng, ids = np.random.default_rng(seed), []
    for piece in pieces:
        if isinstance(piece, int):
            ids += rng.integers(START, size=piece).tolist()
        else:
            ids += [START, *[PAD] * (piece.width * piece.height // SIDE**2), END]
    return {"input_ids": ids, "images": [x for x in pieces if not isinstance(x, int)]}


def followed_by(row, tokens):
    return row | {"input_ids": row["input_ids"] + tokens}


def placed(row):
    """Its images as the engine takes them."""
    firsts = [at + 1 for at, token in enumerate(row["input_ids"]) if token == START]
    return [
        _engine.Image(torch.from_numpy(np.array(x)), first, x.height // SIDE, x.width // SIDE)
        for first, x in zip(firsts, row["images"], strict=False)
    ]


def engine_row(row):
    return _engine.Row(row["input_ids"], images=placed(row))


class Oracle:
    """transformers' model and image processor, on the CPU."""

    def __init__(self, folder, dtype=torch.float32):
        self.model, report = transformers.AutoModelForImageTextToText.from_pretrained(
            folder, dtype=dtype, output_loading_info=True
        )
        assert not report["missing_keys"]
        settings = json.loads((folder / "preprocessor_config.json").read_text())
        self.processor = transformers.Qwen2VLImageProcessorPil(**settings)

    def logprobs(self, row):
        """Of every token but the first. Any pad after the last image is plain text."""
        ids, inner = torch.tensor([row["input_ids"]]), self.model.model
        inputs = {"input_ids": ids}
        if row["images"]:
            seen = self.processor(images=row["images"], return_tensors="pt")
            count = int(seen["image_grid_thw"].prod(1).sum()) // 4
            is_image = (ids == PAD) & ((ids == PAD).cumsum(1) <= count)
            inputs |= {**seen, "mm_token_type_ids": is_image.int()}
            if (ids == PAD).sum() > count:  # which transformers' own forward refuses
                features = torch.cat(inner.get_image_features(**seen).pooler_output)
                embedded = inner.get_input_embeddings()(ids).index_put((is_image,), features)
                positions, _ = inner.get_rope_index(ids, is_image.int(), seen["image_grid_thw"])
                inputs = {"inputs_embeds": embedded, "position_ids": positions}
        inner.rope_deltas = None
        logits = self.model(**inputs, use_cache=False).logits[0, :-1].double()
        return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]

    @torch.no_grad()
    def of_replies(self, prompts, replies):
        """End to end. `replies` has equally many for each prompt."""
        size = len(replies) // len(prompts)
        return torch.cat(
            [
                self.logprobs(followed_by(prompts[n // size], reply.tokens))[-len(reply.tokens) :]
                for n, reply in enumerate(replies)
            ]
        )


def image_rows(count):
    """For a data file: up to two images of several sizes, and some rows with none."""
    rows = []
    for n in range(count):
        images = [
            data_url(picture(1 + n % 3, 2 + k + n % 4, 9 * n + k)) for k in range((n + 1) % 3)
        ]
        rows.append({"prompt": "<image>and " * len(images) + "what?", "images": images})
    return [row | {"label": f"It is {n}."} for n, row in enumerate(rows)]
