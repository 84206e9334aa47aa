"""Attention over the token tree, from queries, keys and values that the model's own projections made."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from dispersive_heads.lens.engine.hooks import is_hooked
from dispersive_heads.lens.prompt.tree import Tree

# Small blocks skip most of the masked half of the scores; an accelerator prefers few large ones.
CPU_BLOCK_ROWS = 96
ACCELERATOR_BLOCK_ROWS = 1024
# Not cuDNN: it plans each new shape slowly, and with a mask in half precision it has given gradients of NaN.
CUDA_KERNELS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into a pattern."""

    scale: float
    hook_scores: nn.Module
    hook_pattern: nn.Module
    soft_cap: float | None = None
    window: int | None = None
    sinks: Float[Tensor, "head"] | None = None
    """Learned scores for a key that has no value, as in gpt-oss. The pattern then sums to less than one."""
    mask: Tensor | None = None
    """The model's own, on an ordinary prompt."""


Attend = Callable[[Tensor, Tensor, Tensor, Scoring], Tensor]
"""From queries, keys and values to `z`, each `[batch, row, head, d_head]`."""


@dataclass(frozen=True)
class _Block:
    queries: slice
    keys: Int[Tensor, "key"]
    mask: Float[Tensor, "query key"]


class TreeAttention:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._blocks: dict[tuple, list[_Block]] = {}

    def __call__(
        self,
        q: Float[Tensor, "batch row head d_head"],
        k: Float[Tensor, "batch row kv_head d_head"],
        v: Float[Tensor, "batch row kv_head d_head"],
        scoring: Scoring,
    ) -> Float[Tensor, "batch row head d_head"]:
        hooked = is_hooked(scoring.hook_scores) or is_hooked(scoring.hook_pattern)
        key = (hooked, scoring.window, q.device, q.dtype)
        if key not in self._blocks:
            self._blocks[key] = self._split(*key)
        attend = _explicit if hooked or scoring.soft_cap or scoring.sinks is not None else _fused
        parts = []
        for block in self._blocks[key]:
            whole = len(block.keys) == k.shape[1]
            keys, values = (k, v) if whole else (k.index_select(1, block.keys), v.index_select(1, block.keys))
            heads_first = (each.transpose(1, 2) for each in (q[:, block.queries], keys, values))
            parts.append(attend(*heads_first, mask=block.mask, scoring=scoring).transpose(1, 2))
        return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0].contiguous()

    def _split(self, hooked: bool, window: int | None, device: torch.device, dtype: torch.dtype) -> list[_Block]:
        """Runs of queries, each with only the keys that one of them sees. A hook gets the whole square."""
        rows = np.arange(self._tree.size)
        block_rows = CPU_BLOCK_ROWS if device.type == "cpu" else ACCELERATOR_BLOCK_ROWS
        blocks = []
        for queries in np.array_split(rows, 1 if hooked else max(1, round(len(rows) / block_rows))):
            earliest_ancestor = max(self._tree.trunk, queries[0] - self._tree.trie.size)
            keys = np.concatenate([rows[: self._tree.trunk], rows[earliest_ancestor : queries[-1] + 1]])
            visible = self._tree.sees(queries, keys, window)
            used = visible.any(0)
            mask = torch.zeros(len(queries), int(used.sum()), dtype=dtype)
            mask.masked_fill_(torch.from_numpy(~visible[:, used]), -torch.inf)
            blocks.append(
                _Block(slice(queries[0], queries[-1] + 1), torch.tensor(keys[used], device=device), mask.to(device))
            )
        return blocks


def ordinary_attention(
    q: Float[Tensor, "batch query head d_head"],
    k: Float[Tensor, "batch key kv_head d_head"],
    v: Float[Tensor, "batch key kv_head d_head"],
    scoring: Scoring,
) -> Float[Tensor, "batch query head d_head"]:
    """On an ordinary prompt, whose queries are its last rows."""
    keys = torch.arange(k.shape[1], device=q.device)
    age = keys[-q.shape[1] :, None] - keys
    hidden = (age < 0) | (age >= (scoring.window or len(keys)))
    mask = q.new_zeros(()) if scoring.mask is None else scoring.mask[..., : len(keys)]
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, torch.finfo(q.dtype).min)
    heads_first = (each.transpose(1, 2) for each in (q, k, v))
    return _explicit(*heads_first, mask=torch.where(hidden, -torch.inf, mask), scoring=scoring).transpose(1, 2)


def _fused(
    q: Float[Tensor, "batch head query d_head"],
    k: Float[Tensor, "batch kv_head key d_head"],
    v: Float[Tensor, "batch kv_head key d_head"],
    *,
    mask: Float[Tensor, "query key"],
    scoring: Scoring,
) -> Float[Tensor, "batch head query d_head"]:
    # The query heads that share a KV head become one long query, so no key or value is repeated.
    group = q.shape[1] // k.shape[1]
    stacked = einops.rearrange(q, "batch (kv group) query d -> batch kv (group query) d", group=group)
    stacked_mask = mask.repeat(group, 1) if group > 1 else mask
    with sdpa_kernel(CUDA_KERNELS) if q.is_cuda else nullcontext():
        z = nn.functional.scaled_dot_product_attention(stacked, k, v, attn_mask=stacked_mask, scale=scoring.scale)
    return einops.rearrange(z, "batch kv (group query) d -> batch (kv group) query d", group=group)


def _explicit(
    q: Float[Tensor, "batch head query d_head"],
    k: Float[Tensor, "batch kv_head key d_head"],
    v: Float[Tensor, "batch kv_head key d_head"],
    *,
    mask: Float[Tensor, "query key"],
    scoring: Scoring,
) -> Float[Tensor, "batch head query d_head"]:
    batch, heads, queries, _ = q.shape
    precise = torch.promote_types(q.dtype, torch.float32)
    stacked = q.reshape(batch, k.shape[1], -1, q.shape[-1]).to(precise) * scoring.scale
    scores = (stacked @ k.to(precise).mT).view(batch, heads, queries, -1)
    if scoring.soft_cap:
        scores = scoring.soft_cap * torch.tanh(scores / scoring.soft_cap)
    scores = scoring.hook_scores(scores.add_(mask))
    if scoring.sinks is None:
        pattern = scores.softmax(-1)
    else:
        sinks = scoring.sinks.to(scores)[:, None, None].expand(batch, heads, queries, 1)
        pattern = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    # A hook may mask a whole row; TransformerLens reads that as attending to nothing.
    pattern = pattern.nan_to_num(0.0) if is_hooked(scoring.hook_scores) else pattern
    pattern = scoring.hook_pattern(pattern.to(v.dtype))
    return (pattern.reshape(batch, k.shape[1], -1, k.shape[2]) @ v).view(batch, heads, queries, -1)
