"""A frozen transformer block in the form that a CPU runs fastest.

PyTorch's fused attention is under half as fast on a CPU as two plain matrix products for each head,
whose scores stay in the cache. The norms' and the layer scales' weights are folded into the linear
layers. The residual stream stays in fp32.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["fast_block"]


def fast_block(block: Any, dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Return a function that maps one image's (1, T, D) fp32 tokens as `block` does.

    Args:
        block: a block of timm's `VisionTransformer`. Any but the usual kind is returned as it is.
        dtype: the type of the matrix products.
    """
    kinds = [type(x).__name__ for x in (block, *block.children())]
    if not {"Block", "Attention", "Mlp"} <= set(kinds):
        return block
    attention, mlp = block.attn, block.mlp
    optional = attention.q_norm, attention.k_norm, getattr(attention, "norm", None), mlp.norm
    is_usual = isinstance(block.norm1, nn.LayerNorm) and type(mlp.act).__name__ == "GELU"
    is_usual &= getattr(mlp.act, "approximate", "none") == "none"
    if not is_usual or not all(isinstance(x, nn.Identity | None) for x in optional):
        return block

    width, heads, eps = attention.qkv.in_features, attention.num_heads, block.norm1.eps
    query_scale = torch.ones(attention.qkv.out_features)
    query_scale[: len(query_scale) // 3] = attention.scale
    qkv = _folded(attention.qkv, block.norm1, query_scale, dtype)
    mix = _folded(attention.proj, None, getattr(block.ls1, "gamma", None), dtype)
    expand = _folded(mlp.fc1, block.norm2, None, dtype)
    contract = _folded(mlp.fc2, None, getattr(block.ls2, "gamma", None), dtype)

    def run(tokens: Tensor) -> Tensor:
        x = tokens[0]
        parts = F.linear(F.layer_norm(x, (width,), eps=eps).to(dtype), *qkv)
        parts = parts.view(len(x), 3, heads, -1).permute(2, 1, 0, 3).contiguous()
        attended = [F.linear(F.linear(q, k).softmax(-1), v.T) for q, k, v in parts]
        x = x + F.linear(torch.cat(attended, 1), *mix)
        hidden = F.linear(F.layer_norm(x, (width,), eps=eps).to(dtype), *expand)
        return x.add_(F.linear(torch.ops.aten.gelu_(hidden), *contract))[None]

    return run


def _folded(
    linear: nn.Linear, norm: nn.LayerNorm | None, scale: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the weight and bias of a norm's affine part, then `linear`, then a scaling."""
    weight: Tensor = linear.weight
    bias: Tensor = weight.new_zeros(len(weight)) if linear.bias is None else linear.bias
    if norm is not None:
        weight, bias = weight * norm.weight, bias + weight @ norm.bias
    if scale is not None:
        weight, bias = weight * scale[:, None], bias * scale
    return weight.to(dtype), bias.to(dtype)
