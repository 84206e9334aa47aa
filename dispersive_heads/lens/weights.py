"""What the analyses read from a model's weights."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import einops
import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dispersive_heads.errors import InputError
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.direct import DirectPaths
from dispersive_heads.lens.engine.agreement import agree
from dispersive_heads.lens.engine.attention import Scoring
from dispersive_heads.lens.engine.hooks import attached, replaced, user_hooks_suspended
from dispersive_heads.lens.models.adapter import Adapter, PerHead, Stop
from dispersive_heads.lens.probe import Probe
from dispersive_heads.lens.shares import AttentionShare, Norm, NoShares, Shares

ByToken = Float[np.ndarray, "layer head token other"]


def _for_each_head(x: Float[Tensor, "batch row kv_head d_head"], heads: int) -> PerHead:
    return x.float().repeat_interleave(heads // x.shape[2], dim=2)


def averages_values(pattern: Float[Tensor, "batch head query key"], values: PerHead, z: PerHead) -> bool:
    """Whether a layer's `z` is the pattern's average of its values. A gate or a clip between the two breaks that."""
    average = (pattern.float() @ _for_each_head(values, z.shape[2]).transpose(1, 2)).transpose(1, 2)
    return agree(average, z)


class OutputNorms:
    """The lengths of what heads add to the residual stream. Where it is no sum, of what they give to the next norm."""

    def __init__(self, adapter: Adapter, paths: DirectPaths | None = None) -> None:
        self._heads = adapter.heads
        try:
            self._shares = Shares(adapter).attention if paths is None else paths.shares
        except NoShares:
            projections = {layer: adapter.output_projection(layer) for layer in adapter.attention_layers}
            self._shares = {at: AttentionShare(each, Norm(None, each.bias, 0)) for at, each in projections.items()}

    def of_values(self, layer: int, values: PerHead) -> Float[Tensor, "batch head row"]:
        """For attending fully to each value, before the scale of any norm after attention."""
        by_head = _for_each_head(values, self._heads).transpose(1, 2)
        return (by_head @ self._shares[layer].weights(slice(None)).float()).norm(dim=-1)

    def of_z(self, layer: int, z: PerHead) -> Float[Tensor, "batch head row"]:
        return self.of_values(layer, z) * self._shares[layer].factor(z).mT.float()


def token_matrices(probe: Probe, paths: DirectPaths) -> tuple[ByToken, ByToken, Float[np.ndarray, "token other"]]:
    """Over the number tokens: each head's scores and written logits, and the cosine similarity of the embeddings.

    Every block is given the bare embeddings, all at position 0, and makes its own queries, keys and values of them.
    """
    adapter, vocabulary = probe.adapter, probe.tree.trie.vocabulary
    tokens = torch.as_tensor(vocabulary, device=adapter.device)
    scores, logits = np.full((2, adapter.layers, adapter.heads, len(vocabulary), len(vocabulary)), np.nan, np.float32)

    def record(layer: int, q: PerHead, k: PerHead, v: PerHead, scoring: Scoring) -> None:
        keys = scoring.scale * _for_each_head(k, adapter.heads)
        raw = einops.einsum(q[0].float(), keys[0], "token head d, other head d -> head token other")
        scores[layer] = (scoring.soft_cap * torch.tanh(raw / scoring.soft_cap) if scoring.soft_cap else raw).cpu()
        written = paths.of_values(layer, v)[0].transpose(0, 1)
        logits[layer] = (written - written.mean(-1, keepdim=True)).cpu()

    learned_positions = [point for name, point in adapter.hook_points.items() if name == "hook_pos_embed"]
    read = _handed_over if all(map(adapter.hands_over, adapter.attention_layers)) else _at_hook_points
    with user_hooks_suspended(adapter.modules), attached((point, lambda x, hook: 0 * x) for point in learned_positions):
        embedded = read(adapter, tokens, record)
    unit = torch.nn.functional.normalize(embedded.float(), dim=-1).cpu()
    return scores, logits, (unit @ unit.T).numpy()


def _handed_over(adapter: Adapter, tokens: Int[Tensor, "token"], record: Callable) -> Float[Tensor, "token d_model"]:
    positions = torch.zeros_like(tokens)
    embedded, arguments = adapter.embed(tokens[None], positions)

    def attend(layer: int, *handed: Any) -> Tensor:
        record(layer, *handed)
        raise Stop

    for layer in adapter.attention_layers:
        forward = adapter.attention_forward(layer, partial(attend, layer), positions)
        with replaced("forward", [(adapter.model.blocks[layer].attn, forward)]), suppress(Stop):
            adapter.block(layer, embedded, arguments)
    return embedded[0]


def _at_hook_points(adapter: Adapter, tokens: Int[Tensor, "token"], record: Callable) -> Float[Tensor, "token d_model"]:
    """For a model such as BLOOM. Each token is a prompt, and the scale is what gives it its own score."""
    seen: dict[str, Tensor] = {}

    def keep(name: str, value: Tensor, hook: Any) -> None:
        seen[name] = value

    def embedded_again(stream: Tensor, hook: Any) -> Tensor:
        return seen.setdefault("embedded", stream).to(stream.device)

    points = adapter.hook_points
    with (
        attached((points[name], partial(keep, name)) for name in points if name.endswith(hook_names.OF_HEADS)),
        attached((points[hook_names.residual_before(layer)], embedded_again) for layer in range(adapter.layers)),
    ):
        adapter.plain_logits(tokens[:, None])
    for layer in adapter.attention_layers:
        q, k, v = (seen[f"blocks.{layer}.attn.hook_{name}"].transpose(0, 1) for name in "qkv")
        product, own = (q * _for_each_head(k, adapter.heads)).sum(-1)[0], seen[hook_names.scores(layer)][..., 0, 0]
        scale = float((product * own).sum() / product.square().sum())
        if not agree(scale * product, own):
            raise InputError(f"in layer {layer} the scores are no multiple of the queries' products with the keys")
        record(layer, q, k, v, Scoring(scale, torch.nn.Identity(), torch.nn.Identity()))
    return seen["embedded"][:, 0]
