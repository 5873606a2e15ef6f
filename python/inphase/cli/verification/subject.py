"""What the checks of `inphase verify` work on, and what they return."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase.cli.shrinking import shrink
from inphase.config.options import LayoutOptions, VerifyOptions
from inphase.config.schema import options_of
from inphase.distributed.layouts import Layout
from inphase.distributed.ranks import from_first_rank
from inphase.files import read_json_object
from inphase.hf.source import ModelSource

# In bfloat16, a layout may be this many times as far from float32's result as one device is.
BFLOAT16_FACTOR = 2


@dataclass(frozen=True)
class Finding:
    text: str
    fault: str = ""


@dataclass(frozen=True)
class Subject:
    source: ModelSource
    options: VerifyOptions
    layout: Layout
    mesh: _engine.Mesh
    folder: Path  # which all ranks see

    @property
    def flags(self) -> dict[str, Any]:
        return {name: getattr(self.options, name) for name in options_of(LayoutOptions)}

    def model(self, dtype: str) -> ModelSource:
        """All ranks must call this. Where the GPU's kernels run, the heads keep their widths."""
        if not self.options.shrink:
            return self.source
        folder = self.folder / f"model-{dtype}"

        def write() -> None:
            config = read_json_object(self.source.folder / "config.json")
            on_kernels = (dtype, self.options.device) == ("bfloat16", "cuda")
            config = shrink(config, self.layout, keeps_head_widths=on_kernels)
            folder.mkdir()
            (folder / "config.json").write_text(json.dumps(config))

        from_first_rank(self.mesh, lambda: None if folder.exists() else write())
        return ModelSource(str(folder), random_weights=True)

    def model_options(self, model: ModelSource, dtype: str) -> dict[str, Any]:
        return {
            "model": model.name,
            "dtype": dtype,
            "random_weights": model.random_weights,
            "device": self.options.device,
            "lora_rank": self.options.lora_rank,
            "disable_dropout": True,
        }
