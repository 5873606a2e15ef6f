"""Whether a run's folder has room for the checkpoints and models that it will write."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.distributed.layouts import Layout
from inphase.planning.step import Step
from inphase.runtime.messages import byte_size, count, say

_KEPT_BY_THE_TIMER = 2


def checkpoint_bytes(step: Step) -> int:
    """The trained weights in float32, and their moments."""
    options = replace(step.options, optimizer_on_host=False, host_shares={})
    whole = replace(step, layout=Layout(), options=options)
    return sum(s.memory.gradients + s.memory.moments for s in [*whole.policy, *whole.critic])


def require_disk_room(step: Step, out: Path, steps: int, parameters: int) -> None:
    """Earlier checkpoints count as room. An earlier model stays until the next is whole."""
    options, each = step.options, checkpoint_bytes(step)
    latest = _engine.latest_checkpoint(str(out))
    done = latest.step if latest else 0
    every = options.save_every or steps
    saves = -(-steps // every) if done < steps else 0  # a finished run only exports again
    kept = min(saves, options.keep_checkpoints or saves)
    model = _export_bytes(options, parameters)
    copies = 0
    if options.save_hf:
        copies = max(saves - done // every, 1) if "{rollout_id}" in options.save_hf else 1
        place = next(filter(Path.exists, Path(options.save_hf).parents))
        if place.stat().st_dev != out.stat().st_dev:
            _require_room_for_copies(place, copies, model)
            copies = 0

    def needed(checkpoints: int, merges: bool) -> int:
        # A checkpoint is whole before an older one is removed.
        passing = each * (saves > checkpoints)
        lasting = checkpoints * each + copies * model + passing * bool(options.keep_best)
        return lasting + max(model * merges, passing)

    own = out.glob("checkpoints/*/*") if saves else []
    room = _free_bytes(out) + sum(path.lstat().st_size for path in own)
    if needed(kept, options.merge) > room:
        ways = {
            "--keep-checkpoints 1": needed(1, options.merge) <= room,
            "--no-merge": options.has_adapter and needed(kept, merges=False) <= room,
            "--lora-rank": not options.has_adapter,
            "another --out": True,
        }
        raise InputError(
            f"the run needs {byte_size(needed(kept, options.merge))} of disk for "
            f"{count(kept, 'checkpoint')} of {byte_size(each)} and "
            f"{count(options.merge + copies, 'model')} of up to {byte_size(model)}, and {out} has "
            f"room for {byte_size(room)}; use {', or '.join(x for x in ways if ways[x])}"
        )
    if saves and options.save_minutes and (max(kept, _KEPT_BY_THE_TIMER) + 1) * each > room:
        say(
            f"a run that outlasts --save-minutes may fill the disk: checkpoints take "
            f"{byte_size(each)} each, and {out} has room for {byte_size(room)}"
        )


def _export_bytes(options: TrainOptions, parameters: int) -> int:
    """Small changes are usually written in float32."""
    if options.has_adapter:
        return 4 * parameters
    if options.quantization.startswith("int4"):
        return parameters
    return (4 if options.dtype == "float32" else 2) * parameters


def _require_room_for_copies(folder: Path, copies: int, size: int) -> None:
    if copies * size > (room := _free_bytes(folder)):
        raise InputError(
            f"--save-hf needs room for {count(copies, 'model')} of up to {byte_size(size)}, "
            f"and {folder} has {byte_size(room)}"
        )


def _free_bytes(folder: Path) -> int:
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else sys.maxsize  # some network file systems tell no size
