"""Under FSDP, a GPU's trace shows the weights and the gradients travelling while blocks compute."""

import json

import pytest
from parallel_traces import overlaps_in_a_pass

pytestmark = [pytest.mark.slow, pytest.mark.nccl, pytest.mark.gpu]

# A block has 17M weights, so its collectives outlast the launching of the next block's kernels.
# A tiny block's can end first, and the trace then shows the host's speed more than the overlap.
CONFIG = {
    "model_type": "llama",
    "vocab_size": 272,
    "num_hidden_layers": 6,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
}


@pytest.mark.xdist_group("2-ranks")
def test_fsdp_gathers_and_reduces_beside_the_blocks(crews, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    options = {"model": tmp_path, "random_weights": True, "device": "cuda", "dtype": "bfloat16"}
    for trace in crews[2].run(overlaps_in_a_pass, tokens=512, fsdp=True, **options):
        print(trace)
        assert not trace["gather_streams"] & trace["reduce_streams"]
        # Without a prefetch, or with a reduction that is waited for at once, these would be 0.
        assert trace["during_a_gather"] > 0.25
        assert trace["during_a_reduction"] > 0.1
