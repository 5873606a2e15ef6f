"""Sets up the other implementations that the benchmarks time, each as fast as it goes."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Rule = Callable[..., Any]


def fla_rule(**options: bool) -> Rule:
    """Its own Triton kernels. With TileLang or flash-qla installed it would use theirs."""
    os.environ["FLA_DISABLE_BACKEND_DISPATCH"] = "1"
    import fla.ops.common.chunk_o
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    # fla refuses its backward on Hopper under older Tritons. Only its time is used here.
    fla.ops.common.chunk_o.TRITON_ABOVE_3_7_1 = True
    return partial(chunk_gated_delta_rule, **options)


def flash_qla_rule() -> Rule:
    from flash_qla import chunk_gated_delta_rule

    def rule(*tensors: torch.Tensor, cu_seqlens_cpu: torch.Tensor, **options: Any) -> Any:
        return chunk_gated_delta_rule(*tensors, **options)

    return rule


def patch_qwen3() -> None:
    """It gets Liger's RMSNorm, RoPE and SwiGLU."""
    from liger_kernel.transformers import apply_liger_kernel_to_qwen3

    apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=False)


def patch_qwen3_5() -> None:
    """It gets fla's delta rule, conv and gated norm, and Liger's RMSNorm and SwiGLU."""
    rule = fla_rule(use_qk_l2norm_in_kernel=True)
    from fla.modules import FusedRMSNormGated
    from fla.modules.causal_conv1d import causal_conv1d
    from liger_kernel.transformers import (
        apply_liger_kernel_to_qwen3_5,
        apply_liger_kernel_to_qwen3_5_moe,
    )
    from transformers.models.qwen3_5 import modeling_qwen3_5
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

    def delta_rule(*tensors: torch.Tensor, **options: Any) -> Any:
        names = ("g", "beta", "initial_state", "output_final_state")
        return rule(*tensors, **{name: options[name] for name in names})

    def conv(x: torch.Tensor, weight: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return causal_conv1d(x.transpose(1, 2), weight, activation="silu")[0].transpose(1, 2)

    for module in (modeling_qwen3_5, modeling_qwen3_5_moe):
        module.torch_chunk_gated_delta_rule = delta_rule
        module.causal_conv1d_fn = conv
    modeling_qwen3_5.Qwen3_5RMSNormGated = FusedRMSNormGated
    modeling_qwen3_5_moe.Qwen3_5MoeRMSNormGated = FusedRMSNormGated
    # The fused linear cross-entropy is slower at this vocabulary.
    apply_liger_kernel_to_qwen3_5(fused_linear_cross_entropy=False)
    # Liger's SwiGLU would replace transformers' experts, which are what is compared.
    apply_liger_kernel_to_qwen3_5_moe(fused_linear_cross_entropy=False, swiglu=False)


def cudnn_attention() -> AbstractContextManager[None]:
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)
