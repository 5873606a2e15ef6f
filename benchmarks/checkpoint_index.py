"""Times how long one rank takes to work out what it writes to a checkpoint, and what it reads.

python benchmarks/checkpoint_index.py MODEL_FOLDER dp=128 tp=8 ep=512

The checkpoint has every rank's real headers, over files that are holes and take no space.
"""

import json
import math
import struct
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from inphase import _engine, _testing
from inphase.distributed.layouts import Layout

Piece = tuple[str, int, int, list[int]]


def write_headers(file: Path, pieces: list[Piece], suffixes: list[str]) -> None:
    entries, end = {}, 0
    for name, row, column, shape in pieces:
        for suffix in suffixes:
            offsets = [end, end := end + 4 * math.prod(shape)]
            entry = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
            entries[f"{name}{suffix}@{row},{column}"] = entry
    header = json.dumps(entries, separators=(",", ":")).encode()
    with file.open("wb") as out:
        out.write(struct.pack("<Q", len(header)) + header)
        out.truncate(out.tell() + end)


def main() -> None:
    model, *sizes = sys.argv[1:]
    layout = Layout(**{axis: int(size) for axis, size in (each.split("=") for each in sizes)})
    ranks = layout.ranks
    totals: Counter[str] = Counter()
    slowest = 0.0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rank in range(ranks):
            started = time.perf_counter()
            pieces = _testing.written_shards(model, layout.for_engine(), rank)
            slowest = max(slowest, time.perf_counter() - started)
            totals.update(pieces=len(pieces), values=sum(math.prod(each[3]) for each in pieces))
            write_headers(folder / f"weights-{rank:05}.safetensors", pieces, [""])
            moments = folder / f"optimizer-{rank:05}.safetensors"
            write_headers(moments, pieces, [".exp_avg", ".exp_avg_sq"])
        counts = dict.fromkeys(("step", "updates", "epoch", "rows_done"), 1)
        state = counts | {"format_version": 1, "ranks": ranks, "notes": ""}
        (folder / "state.json").write_text(json.dumps(state))

        started = time.perf_counter()
        checkpoint = _engine.read_checkpoint(name)
        indices = checkpoint.masters(), checkpoint.moments()
        reading = time.perf_counter() - started
    seconds = {"writer_s": round(slowest, 3), "reader_s": round(reading, 1)}
    print(json.dumps({"ranks": ranks, "tensors": len(indices[0].names()), **totals, **seconds}))


if __name__ == "__main__":
    main()
