"""The engine's kernels, for use in any PyTorch program."""

import torch

from inphase import _engine

__all__ = ["gated_delta_rule"]

# fla's keywords that would change the result, and that this op does not have.
_UNSUPPORTED = (
    "allow_neg_eigval",
    "cp_context",
    "head_first",
    "return_intermediate_states",
    "state_v_first",
    "transpose_state_layout",
    "use_beta_sigmoid_in_kernel",
    "use_gate_in_kernel",
)


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    *,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    **others: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gated delta rule, with the arguments of fla's `chunk_gated_delta_rule`.

    Args:
        q, k: [batch, tokens, key heads, key width].
        v: [batch, tokens, value heads, value width]. Value heads may be a multiple of key heads.
        g: [batch, tokens, value heads], the logarithm of each token's decay.
        beta: [batch, tokens, value heads].
        scale: multiplies q; by default one over the root of the key width.
        initial_state: [sequences, value heads, key width, value width]; zero by default.
        output_final_state: whether to return the state after each sequence, in float32.
        use_qk_l2norm_in_kernel: whether to normalise q and k first.
        cu_seqlens: the boundaries of packed sequences, from 0 to `tokens`; batch must be 1.
        cu_seqlens_cpu: the same on the CPU, which spares a wait for the GPU.
        others: ignored, as by fla, since transformers passes on every keyword of a forward call.
            fla's options for other layouts and activations are refused.

    Returns:
        The output, shaped like v, and the final state or None. Both are differentiable.
    """
    for name in _UNSUPPORTED:
        if others.get(name):
            raise _engine.InputError(f"gated_delta_rule does not support fla's option {name}")
    boundaries = cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu
    return _engine.gated_delta_rule(
        q,
        k,
        v,
        g,
        beta,
        scale,
        initial_state,
        output_final_state,
        use_qk_l2norm_in_kernel,
        None if boundaries is None else boundaries.tolist(),
    )
