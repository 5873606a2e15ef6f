"""Whether a run's folder has room for the checkpoints that it will keep."""

import shutil
from dataclasses import replace
from pathlib import Path

from inphase._engine import InputError
from inphase.distributed.layouts import Layout
from inphase.planning.memory import GIB
from inphase.planning.step import Step
from inphase.runtime.messages import count, say

_KEPT_BY_THE_TIMER = 2


def checkpoint_bytes(step: Step) -> int:
    """The trained weights in float32, and their moments."""
    options = replace(step.options, optimizer_on_host=False, host_shares={})
    whole = replace(step, layout=Layout(), options=options)
    return sum(s.memory.gradients + s.memory.moments for s in [*whole.policy, *whole.critic])


def require_disk_room(step: Step, out: Path, steps: int, export_bytes: int) -> None:
    """What `out` holds already counts as room, since it is kept or replaced."""
    options, each = step.options, checkpoint_bytes(step)
    saves = -(-steps // (options.save_every or steps))
    kept = min(saves, options.keep_checkpoints or saves)
    # A checkpoint is whole before an older one is removed.
    needed = kept * each + max(export_bytes, each if saves > kept else 0)
    needed += each * bool(options.keep_best and saves > kept)
    usage = shutil.disk_usage(out)
    if usage.total == 0:  # some network file systems tell no size
        return
    own = [*out.glob("checkpoints/*/*"), *out.glob("model/*")]
    room = usage.free + sum(path.lstat().st_size for path in own)
    sizes = f"{each / GIB:.1f} GiB each, and {out} has room for {room / GIB:.1f}"
    if needed > room:
        is_one_enough = kept > 1 and each + max(export_bytes, each) <= room
        way = "--keep-checkpoints 1, " if is_one_enough else ""
        raise InputError(
            f"the run needs {needed / GIB:.1f} GiB of disk for the model and "
            f"{count(kept, 'checkpoint')} of {sizes}; use {way}--lora-rank or another --out"
        )
    by_timer = (max(kept, _KEPT_BY_THE_TIMER) + 1) * each
    if options.save_minutes and by_timer > room:
        say(f"a run that outlasts --save-minutes may fill the disk: checkpoints take {sizes}")
