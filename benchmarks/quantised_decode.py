"""Times decode steps on frozen weights in each quantised format, and in bfloat16.

python benchmarks/quantised_decode.py qwen3.5-4b 1 32 64 256

For the formats that only checkpoints have, it writes one with random weights, laid out as
published ones are. Each time is that of `inphase bench decode --length 256`.
"""

import argparse
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import families
import torch
import transformers
from inphase import _engine
from inphase.cli import bench
from safetensors.torch import save_file

SHAPES = bench.SHAPES | {"gpt-oss-4-layers": families.SHAPES["gpt_oss"]}
CONTEXT, DEVIATION = 256, 0.02
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Tensors = Iterator[tuple[str, torch.Tensor]]


def in_fp8(scale_dtype: torch.dtype, name: str, weight: torch.Tensor) -> Tensors:
    """Gated DeltaNet's narrow gates stay in bfloat16."""
    if name.endswith(".experts.gate_up_proj"):
        for part, half in zip(("gate_proj", "up_proj"), weight.chunk(2, 1), strict=True):
            yield from in_fp8(scale_dtype, name.replace("gate_up_proj", part), half)
    elif weight.dim() == 3 and ".experts." in name:
        layer, part = name.rsplit(".", 1)
        for expert, matrix in enumerate(weight):
            yield from in_fp8(scale_dtype, f"{layer}.{expert}.{part}.weight", matrix)
    elif re.search(r"(_proj|_qkv|_z)\.weight$", name):
        scale = DEVIATION / 64
        yield name, (weight / scale).to(torch.float8_e4m3fn)
        blocks = [-(-size // 128) for size in weight.shape]
        yield f"{name}_scale_inv", torch.full(blocks, scale, dtype=scale_dtype)
    else:
        yield name, weight


def in_mxfp4(name: str, weight: torch.Tensor) -> Tensors:
    """Only the experts. Random codes times 2^-7 have about the deviation of the other weights."""
    if ".experts." in name and name.endswith("_proj"):
        experts, inputs, outputs = weight.shape
        blocks = experts, outputs, inputs // 32
        yield f"{name}_blocks", torch.randint(256, (*blocks, 16), dtype=torch.uint8, device=DEVICE)
        yield f"{name}_scales", torch.full(blocks, 127 - 7, dtype=torch.uint8)
    else:
        yield name, weight


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
CHECKPOINTS: dict[str, tuple[dict[str, Any], Callable[[str, torch.Tensor], Tensors]]] = {
    "fp8-checkpoint": (FP8, partial(in_fp8, torch.bfloat16)),
    "fp8-checkpoint-float32-scales": (FP8, partial(in_fp8, torch.float32)),
    "mxfp4-checkpoint": ({"quant_method": "mxfp4"}, in_mxfp4),
}


def random_weights(config: dict[str, Any]) -> Tensors:
    with torch.device("meta"):
        fields = transformers.AutoConfig.for_model(**json.loads(json.dumps(config)))
        model = transformers.AutoModelForCausalLM.from_config(fields)
    # Qwen3.5's norms add 1 to their weights, but for the gated one.
    adds_one = config["model_type"].startswith("qwen3_5")
    for name, parameter in model.named_parameters():
        weight = torch.randn(parameter.shape, device=DEVICE, dtype=torch.bfloat16) * DEVIATION
        is_gain = name.endswith("linear_attn.norm.weight" if adds_one else "norm.weight")
        yield name, weight + 1 if is_gain else weight


def load(config: dict[str, Any], form: str, folder: Path) -> _engine.Model:
    if form not in CHECKPOINTS:
        (folder / "config.json").write_text(json.dumps(config))
        tuning = _engine.Tuning(quantization=form.replace("bfloat16", "none"))
        return _engine.Model(str(folder), DEVICE, "bfloat16", 0, tuning=tuning)
    settings, store = CHECKPOINTS[form]
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    stored = (each for name, weight in random_weights(config) for each in store(name, weight))
    save_file({name: x.contiguous().cpu() for name, x in stored}, folder / "model.safetensors")
    return _engine.Model(str(folder), DEVICE, "bfloat16")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=SHAPES)
    parser.add_argument("batches", nargs="+", type=int)
    parser.add_argument("--formats", nargs="+", choices=("bfloat16", "int4", "fp8", *CHECKPOINTS))
    args = parser.parse_args()
    config = SHAPES[args.model]
    *in_fp8_files, mxfp4 = CHECKPOINTS
    others = [mxfp4] if "oss" in args.model else ["int4", "fp8", *in_fp8_files]
    for form in args.formats or ["bfloat16", *others]:
        with tempfile.TemporaryDirectory() as folder:
            model = load(config, form, Path(folder))
            times = {
                batch: round(
                    1000 * bench.time_decode_step(model, config["vocab_size"], batch, CONTEXT), 3
                )
                for batch in args.batches
            }
            del model
        print(json.dumps({"model": args.model, "format": form, "step_ms": times}), flush=True)


if __name__ == "__main__":
    main()
