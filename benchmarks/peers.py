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


def _patch_delta_net(module: Any) -> None:
    rule = fla_rule(use_qk_l2norm_in_kernel=True)
    from fla.modules.causal_conv1d import causal_conv1d

    def delta_rule(*tensors: torch.Tensor, **options: Any) -> Any:
        names = ("g", "beta", "initial_state", "output_final_state")
        return rule(*tensors, **{name: options[name] for name in names})

    def conv(x: torch.Tensor, weight: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return causal_conv1d(x.transpose(1, 2), weight, activation="silu")[0].transpose(1, 2)

    module.torch_chunk_gated_delta_rule = delta_rule
    module.causal_conv1d_fn = conv


def patch_qwen3_5() -> None:
    """It gets fla's delta rule, conv and gated norm, and Liger's RMSNorm and SwiGLU."""
    from transformers.models.qwen3_5 import modeling_qwen3_5
    from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

    for module in (modeling_qwen3_5, modeling_qwen3_5_moe):
        _patch_delta_net(module)
    from fla.modules import FusedRMSNormGated
    from liger_kernel.transformers import (
        apply_liger_kernel_to_qwen3_5,
        apply_liger_kernel_to_qwen3_5_moe,
    )

    modeling_qwen3_5.Qwen3_5RMSNormGated = FusedRMSNormGated
    modeling_qwen3_5_moe.Qwen3_5MoeRMSNormGated = FusedRMSNormGated
    # The fused linear cross-entropy is slower at this vocabulary.
    apply_liger_kernel_to_qwen3_5(fused_linear_cross_entropy=False)
    # Liger's SwiGLU would replace transformers' experts, which are what is compared.
    apply_liger_kernel_to_qwen3_5_moe(fused_linear_cross_entropy=False, swiglu=False)


def patch_qwen4() -> None:
    """It gets fla's kernels and PyTorch's fused RMSNorm, and is spared its indexer.

    That is a Python loop over the tokens. It picks every key of a row within `indexer_budget`, so
    for such rows plain causal attention gives the same result.
    """
    from transformers.integrations.sdpa_attention import sdpa_attention_forward
    from transformers.models.qwen4_exp import modeling_qwen4_exp

    module: Any = modeling_qwen4_exp
    _patch_delta_net(module)
    from fla.modules import FusedRMSNormGated

    def norm(self: Any, x: torch.Tensor) -> torch.Tensor:
        if self.group_size is None:
            return torch.rms_norm(x, x.shape[-1:], 1 + self.weight, self.eps)
        groups = x.unflatten(-1, (-1, self.group_size))
        gain: torch.Tensor = 1 + self.weight
        return torch.rms_norm(groups, [self.group_size], None, self.eps).flatten(-2) * gain

    def causal(layer: Any, q: Any, k: Any, v: Any, _mask: Any, **options: Any) -> Any:
        return sdpa_attention_forward(layer, q, k, v, None, **options)

    module.Qwen4ExpTextRMSNormGated = FusedRMSNormGated
    module.Qwen4ExpTextRMSNorm.forward = norm
    module.Qwen4ExpTextQSAIndexer.forward = lambda _self, _x, _rope, mask, _cache: mask
    module.ALL_ATTENTION_FUNCTIONS = type(module.ALL_ATTENTION_FUNCTIONS)()  # for this model alone
    module.ALL_ATTENTION_FUNCTIONS["sdpa"] = causal


def patch_glm4_moe_lite() -> None:
    """It gets Liger's RMSNorm and SwiGLU."""
    from liger_kernel.ops import LigerSiLUMulFunction
    from liger_kernel.transformers import LigerRMSNorm
    from transformers.models.glm4_moe_lite import modeling_glm4_moe_lite

    def mlp(self: Any, x: torch.Tensor) -> Any:
        return self.down_proj(LigerSiLUMulFunction.apply(self.gate_proj(x), self.up_proj(x)))

    module: Any = modeling_glm4_moe_lite
    module.Glm4MoeLiteRMSNorm = LigerRMSNorm
    module.Glm4MoeLiteMLP.forward = mlp


def patch_gpt_oss() -> None:
    """It gets Liger's RMSNorm and RoPE."""
    from liger_kernel.transformers import apply_liger_kernel_to_gpt_oss

    apply_liger_kernel_to_gpt_oss(fused_linear_cross_entropy=False)


def cudnn_attention() -> AbstractContextManager[None]:
    return sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True)
