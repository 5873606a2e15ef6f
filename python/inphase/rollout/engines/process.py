"""The servers that a run starts itself."""

import asyncio
import os
import runpy
import secrets
from pathlib import Path

import torch

from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.config.schema import flag
from inphase.config.serve_options import KEY_VARIABLE
from inphase.distributed.ranks import ranks_on_this_host
from inphase.runtime import children
from inphase.serving.requests import Served

_SHARED = (
    *("device", "dtype", "exact", "random_weights", "max_sequences"),
    *("cache_gib", "cuda_graphs", "speculate", "draft_tokens", "draft_batch"),
)


def gpus_for_engines(options: TrainOptions) -> list[str]:
    """Each engine's value for CUDA_VISIBLE_DEVICES."""
    count = torch.cuda.device_count()
    first = ranks_on_this_host()
    wanted = options.engine_gpus or range(first, first + options.engines)
    if max(wanted) >= count:
        raise InputError(
            f"--engines {options.engines} would use GPU {max(wanted)}, but {count} are visible; "
            "--engine-gpus says which to take, and may repeat one"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [visible.split(",")[gpu] if visible else str(gpu) for gpu in wanted]


def serve() -> None:
    runpy.run_module("inphase", run_name="__main__")


class EngineProcess:
    def __init__(self, options: TrainOptions, served: Served, number: int) -> None:
        self.key = secrets.token_urlsafe(24)
        self._log = Path(options.out) / "engines" / f"{number}.log"
        self._arguments = ["serve", f"--model={served.source.folder.absolute()}", "--port=0"]
        self._arguments.append(f"--max-length={min(served.context, 2**24)}")
        self._arguments += ["--no-images", "--widen-weights"]
        self._arguments.append(f"--microbatch-tokens={options.pass_tokens}")
        for name in _SHARED:
            value = getattr(options, name)
            switch = flag(name if value else f"no_{name}")
            self._arguments.append(switch if isinstance(value, bool) else f"{flag(name)}={value}")
        self._options = options
        self._number = number
        self._process: children.Process | None = None

    async def start(self) -> str:
        """Returns its URL."""
        variables = {KEY_VARIABLE: self.key}
        if self._options.device == "cuda":
            variables["CUDA_VISIBLE_DEVICES"] = gpus_for_engines(self._options)[self._number]
        else:
            threads = torch.get_num_threads() // self._options.engines
            variables["OMP_NUM_THREADS"] = str(max(threads, 1))
        self._log.parent.mkdir(exist_ok=True)
        with self._log.open("a") as log:
            streams = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.PIPE}
            process = self._process = await children.start(
                serve, *self._arguments, variables=variables, stderr=log, **streams
            )
            print(f"started as process {process.pid}", file=log)
        assert process.stdout is not None
        if not (url := (await process.stdout.readline()).decode().strip()):
            status = await process.wait()
            last_words = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"it ended with status {status} while starting ({last_words})")
        return url

    @property
    def was_refused(self) -> bool:
        """Whether it exited on bad input, which a restart would not cure."""
        return self._process is not None and self._process.returncode == 2

    async def end(self) -> None:
        await children.end(self._process)
