"""Under FSDP, a GPU's trace shows the weights and the gradients travelling while blocks compute."""

import pytest
from parallel_traces import overlaps_in_a_pass

pytestmark = [pytest.mark.slow, pytest.mark.nccl, pytest.mark.gpu]


@pytest.mark.xdist_group("2-ranks")
def test_fsdp_gathers_and_reduces_beside_the_blocks(jobs, crews):
    options = {"model": jobs.model("wide"), "device": "cuda", "dtype": "bfloat16", "fsdp": True}
    for trace in crews[2].run(overlaps_in_a_pass, tokens=512, **options):
        print(trace)
        assert not trace["gather_streams"] & trace["reduce_streams"]
        # Without a prefetch, or with a reduction that is waited for at once, these would be 0.
        assert trace["during_a_gather"] > 0.25
        assert trace["during_a_reduction"] > 0.1
