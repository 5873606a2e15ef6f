"""`inphase.ops.gated_delta_rule` against the token recurrence in float64."""

from itertools import accumulate

import float64
import pytest
import torch
from inphase import InputError
from inphase.ops import gated_delta_rule


def make_inputs(lengths, device, heads=None, decay=0.01):
    """A short sequence has only a few large gate gradients in each head, each a sum that cancels.
    Their relative error means something only over many heads, so the kernels get the 4B model's."""
    key_heads, value_heads = heads or ((16, 32) if device == "cuda" else (1, 2))
    tokens = sum(lengths)
    inputs = {
        "q": torch.randn(tokens, key_heads, 128).bfloat16(),
        "k": torch.randn(tokens, key_heads, 128).bfloat16(),
        "v": torch.randn(tokens, value_heads, 128).bfloat16(),
        "g": -decay * torch.rand(tokens, value_heads),
        "beta": torch.rand(tokens, value_heads),
        "state": torch.randn(len(lengths), value_heads, 128, 128),
    }
    return {name: x.to(device) for name, x in inputs.items()}


def check(inputs, lengths, normalize=True, **options):
    def ours(state=None, **tokens):
        output, final = gated_delta_rule(
            **{name: x[None] for name, x in tokens.items()},
            initial_state=state,
            output_final_state=True,
            use_qk_l2norm_in_kernel=normalize,
            cu_seqlens=torch.tensor([0, *accumulate(lengths)]),
        )
        return output[0], final

    def exact(q, k, v, g, beta, state=None):
        states = [None] * len(lengths) if state is None else state.unbind()
        sequences = zip(*(x.split(lengths) for x in (q, k, v, g, beta)), states, strict=True)
        results = [float64.token_recurrence(*sequence, normalize) for sequence in sequences]
        return torch.cat([r[0] for r in results]), torch.stack([r[1] for r in results])

    float64.assert_matches(ours, exact, inputs, **options)


@pytest.mark.parametrize("lengths", [[1], [63], [64], [65], [2100], [65, 1, 64, 200, 63]], ids=str)
@pytest.mark.mostly_slow(quick=4)
def test_outputs_states_and_gradients(device, kernel_set, lengths):
    check(make_inputs(lengths, device), lengths)


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (2, 6), (16, 32)])
@pytest.mark.mostly_slow(quick=2)
def test_head_counts_without_an_initial_state(device, kernel_set, key_heads, value_heads):
    lengths = [70, 3, 30]
    inputs = make_inputs(lengths, device, (key_heads, value_heads))
    del inputs["state"]
    check(inputs, lengths)


def test_fast_decay_does_not_overflow(device, kernel_set):
    check(make_inputs([150], device, decay=8), [150])


def test_nearly_equal_keys_written_strongly(device, kernel_set):
    inputs = make_inputs([150], device)
    inputs["k"] = (inputs["k"][:1] + 0.5 * inputs["k"]).bfloat16()
    inputs["beta"].fill_(0.9)
    check(inputs, [150])


def test_beta_of_zero_has_a_gradient(device, kernel_set):
    inputs = make_inputs([100], device)
    inputs["beta"][::2] = 0
    check(inputs, [100])


def test_keys_that_are_already_normalised(device, kernel_set):
    inputs = make_inputs([100], device)
    inputs["k"] = float64.l2_normalize(inputs["k"].float()).bfloat16()
    check(inputs, [100], normalize=False)


def test_the_cpu_path_in_float64():
    lengths = [130, 1, 7]
    inputs = {name: x.double() for name, x in make_inputs(lengths, "cpu").items()}
    check(inputs, lengths, tolerance=1e-7)


def test_a_batch_equals_its_rows_packed(device):
    inputs = make_inputs([70, 70], device)
    state = inputs.pop("state")
    common = {"initial_state": state, "use_qk_l2norm_in_kernel": True}
    batched, final = gated_delta_rule(*(x.unflatten(0, (2, 70)) for x in inputs.values()), **common)
    packed, _ = gated_delta_rule(
        *(x[None] for x in inputs.values()), cu_seqlens=torch.tensor([0, 70, 140]), **common
    )
    assert final is None
    assert torch.equal(batched.flatten(0, 1), packed[0])


def test_an_empty_sequence_keeps_its_state(device):
    inputs = make_inputs([5, 0, 5], device)
    state = inputs.pop("state")
    _, final = gated_delta_rule(
        *(x[None] for x in inputs.values()),
        initial_state=state,
        output_final_state=True,
        cu_seqlens=torch.tensor([0, 5, 5, 10]),
    )
    assert torch.equal(final[1], state[1])


@pytest.mark.parametrize(
    ("boundaries", "cause"),
    [([5, 10], "start at 0"), ([0, 5], "end at the number of tokens"), ([0, 7, 3, 10], "fall")],
)
def test_bad_boundaries_are_refused(device, boundaries, cause):
    inputs = make_inputs([10], device)
    del inputs["state"]
    with pytest.raises(InputError, match=cause):
        gated_delta_rule(*(x[None] for x in inputs.values()), cu_seqlens=torch.tensor(boundaries))


def test_a_wrong_shape_is_named(device):
    q, k, v, g, beta, _ = (x[None] for x in make_inputs([10], device).values())
    with pytest.raises(InputError, match=r"beta must have the shape \[1, 10, "):
        gated_delta_rule(q, k, v, g, beta[:, :9])


def test_an_option_of_fla_that_would_change_the_result_is_refused(device):
    *inputs, _ = (x[None] for x in make_inputs([10], device).values())
    gated_delta_rule(*inputs, state_v_first=False, use_cache=True)
    with pytest.raises(InputError, match="option state_v_first"):
        gated_delta_rule(*inputs, state_v_first=True)
