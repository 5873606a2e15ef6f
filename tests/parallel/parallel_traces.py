"""Reads torch's trace of a GPU, on a crew's ranks."""

import inphase
import torch


def overlaps_in_a_pass(tokens, **options):
    """The share of the computing kernels' time that passes while each kind of collective runs."""
    trainer = inphase.Trainer(**options)
    rows = [{"input_ids": [(n + row) % 100 for n in range(tokens)]} for row in range(4)]
    trainer.forward_backward(rows)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        trainer.forward_backward(rows)
        torch.cuda.synchronize()
    kernels = [event for event in profile.events() if event.device_type.name == "CUDA"]
    gathers, reductions = (
        [event for event in kernels if f"ncclDevKernel_{name}" in event.name]
        for name in ("AllGather", "ReduceScatter")
    )
    computing = [event.time_range for event in kernels if "nccl" not in event.name]

    def share_during(collectives):
        common = (
            min(own.end, other.time_range.end) - max(own.start, other.time_range.start)
            for own in computing
            for other in collectives
        )
        return sum(max(span, 0) for span in common) / sum(own.elapsed_us() for own in computing)

    return {
        "gathers": len(gathers),
        "gather_streams": {event.device_resource_id for event in gathers},
        "reduce_streams": {event.device_resource_id for event in reductions},
        "during_a_gather": share_during(gathers),
        "during_a_reduction": share_during(reductions),
    }
