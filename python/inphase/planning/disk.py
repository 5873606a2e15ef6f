"""Whether a run's folder has room for the checkpoints and models that it will write."""

import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from inphase import _engine
from inphase._engine import InputError
from inphase.config.options import TrainOptions
from inphase.distributed.layouts import Layout
from inphase.planning.step import Step
from inphase.runtime.messages import byte_size, count


def checkpoint_bytes(step: Step) -> int:
    """The trained weights in float32, their moments, and a KL reference that has moved."""
    whole = _on_one_rank(step)
    size = sum(s.memory.gradients + s.memory.moments for s in [*whole.policy, *whole.critic])
    if step.options.ref_update_every:
        size += _trained_bytes(step) // (1 if step.options.dtype == "float32" else 2)
    return size


def require_disk_room(step: Step, out: Path, steps: int, parameters: int) -> None:
    """Checkpoints that will be pruned count as room. An old model goes only after the new one."""
    options, each = step.options, checkpoint_bytes(step)
    latest = _engine.latest_checkpoint(str(out))
    to_come = range((latest.step if latest else 0) + 1, steps + 1)
    model = _export_bytes(step, parameters)
    adapter = _trained_bytes(step) if options.has_adapter else 0
    disk = _nearest_folder(out)
    free = _free_bytes(disk)
    if options.save_hf:
        place = _nearest_folder(Path(options.save_hf).parent)
        if place.stat().st_dev != disk.stat().st_dev:
            _require_room_for_copies(place, _copies(options, to_come), model)
            options = replace(options, save_hf=None)
    copies = _copies(options, to_come)

    def forecast(options: TrainOptions) -> tuple[int, int, int]:
        """The most checkpoints at once, the most bytes, and the room for them."""
        own = _engine.prunable_checkpoints(str(out), options.keep_checkpoints) if to_come else []
        most, last = _checkpoint_counts(options, to_come, own)
        needed = max(most * each, last * each + model * options.merge + adapter)
        needed += _copies(options, to_come) * model
        # Pruning frees no file that `best/` links to, until a better one replaces it.
        files = [file.lstat() for saved in own for file in Path(saved.folder).iterdir()]
        freed = sum(file.st_size for file in files if file.st_nlink == 1 or options.keep_best)
        return most, needed, free + freed

    def fits(**changes: Any) -> bool:
        _, needed, room = forecast(replace(options, **changes))
        return needed <= room

    if fits():
        return
    fewer, untimed = fits(keep_checkpoints=1), fits(save_minutes=0)
    ways = {
        "--keep-checkpoints 1": fewer,
        "--save-minutes 0": untimed,
        "--keep-checkpoints 1 with --save-minutes 0": not (fewer or untimed)
        and fits(keep_checkpoints=1, save_minutes=0),
        "--no-merge": options.has_adapter and fits(merge=False),
        "--save-hf without {rollout_id}": copies > 1 and fits(save_hf="latest"),
        "--lora-rank": not options.has_adapter and copies * model < free,
        "another --out": True,
    }
    most, needed, room = forecast(options)
    raise InputError(
        f"the run needs {byte_size(needed)} of disk at its fullest, as it holds up to "
        f"{count(most, 'checkpoint')} of {byte_size(each)} at once and exports "
        f"{count(options.merge + copies, 'model')} of up to {byte_size(model)}; {out} has "
        f"room for {byte_size(room)}; use {', or '.join(x for x in ways if ways[x])}"
    )


def _checkpoint_counts(
    options: TrainOptions, to_come: range, own: list[_engine.CheckpointInfo]
) -> tuple[int, int]:
    """How many the run holds at most, and at its end, counting its `own` so far.

    Nobody knows how long a step will take, so any step may be saved by time.
    """
    if not to_come:  # a finished run only exports again
        return 0, 0
    on_the_way = to_come[:-1]
    saves = _multiples(options.save_every, on_the_way)
    timed = sum(saved.interim for saved in own)
    regular = len(own) - timed
    timed += (len(on_the_way) - saves) * bool(options.save_minutes)
    if options.keep_best:  # a step with a new best score is saved too
        saves = min(saves + _multiples(options.eval_every, on_the_way), len(on_the_way))
    regular += saves

    keep = options.keep_checkpoints or regular + 1
    fewest = 1 if options.keep_checkpoints == 1 else 2
    before_last = min(regular, keep)
    # The last checkpoint is whole before an older one is removed.
    most = max(before_last + min(timed, max(fewest - before_last, 1)), len(own)) + 1
    last = max(min(regular + 1, keep), min(regular + timed + 1, fewest))
    best = bool(options.keep_best) and regular + 1 > keep
    return most + best, last + best


def _copies(options: TrainOptions, to_come: range) -> int:
    """The models that --save-hf leaves."""
    if not options.save_hf:
        return 0
    return 1 + ("{rollout_id}" in options.save_hf) * _multiples(options.save_every, to_come[:-1])


def _nearest_folder(path: Path) -> Path:
    return next(filter(Path.exists, (path, *path.parents)))


def _multiples(every: int, steps: range) -> int:
    return steps[-1] // every - (steps[0] - 1) // every if every and steps else 0


def _on_one_rank(step: Step) -> Step:
    options = replace(step.options, optimizer_on_host=False, host_shares={})
    return replace(step, layout=Layout(), options=options)


def _trained_bytes(step: Step) -> int:
    """The policy's trained weights, in float32."""
    return sum(stage.memory.gradients for stage in _on_one_rank(step).policy)


def _export_bytes(step: Step, parameters: int) -> int:
    """Tensors keep the dtype that they were stored in, but small changes usually take float32."""
    options = step.options
    if options.quantization.startswith("int4") and not options.has_adapter:
        return parameters
    may_be_float32 = options.has_adapter or options.dtype == "float32" or options.random_weights
    stored = sum(file.stat().st_size for file in step.model.glob("model*.safetensors"))
    return max((4 if may_be_float32 else 2) * parameters, stored)


def _require_room_for_copies(folder: Path, copies: int, size: int) -> None:
    if copies * size > (room := _free_bytes(folder)):
        raise InputError(
            f"--save-hf needs room for {count(copies, 'model')} of up to {byte_size(size)}, "
            f"and {folder} has {byte_size(room)}"
        )


def _free_bytes(folder: Path) -> int:
    usage = shutil.disk_usage(folder)
    return usage.free if usage.total else sys.maxsize  # some network file systems tell no size
