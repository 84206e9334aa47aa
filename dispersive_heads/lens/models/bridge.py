"""The adapter for `TransformerBridge`, which wraps a Hugging Face model."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Int
from torch import Tensor, nn

from dispersive_heads.lens.engine.attention import Scoring, TreeAttention, rotate
from dispersive_heads.lens.models.adapter import TESTED_ARCHITECTURES, Adapter, OutputProjection, PerHead, Residual

_SEPARATE, _JOINT = "PositionEmbeddingsAttentionBridge", "JointQKVAttentionBridge"
_COVERED_ATTENTION = {_SEPARATE, _JOINT, "JointQKVPositionEmbeddingsAttentionBridge"}


def sliding_windows(config: Any) -> list[int | None]:
    """Each layer's attention window, from a Hugging Face config."""
    # These keys can be left over in a config whose architecture does not read them.
    has_none = config.model_type in ("gemma", "gpt2", "gpt_neox", "llama")
    window = None if has_none else getattr(config, "sliding_window", None)
    kinds = None if config.model_type == "mistral" else getattr(config, "layer_types", None)
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    return [window if kind == "sliding_attention" else None for kind in kinds]


def rope_type(config: Any) -> str:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type", "default")


class BridgeAdapter(Adapter):
    @cached_property
    def _config(self) -> Any:
        return self.model.original_model.config.get_text_config()

    @cached_property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys([*self.model.modules(), *self.model.original_model.modules()]))

    @property
    def context_window(self) -> int:
        return getattr(self._config, "max_position_embeddings", None) or self.cfg.n_ctx

    @property
    def logit_cap(self) -> float | None:
        return getattr(self._config, "final_logit_softcapping", None)

    @property
    def is_tested(self) -> bool:
        return type(self.model.original_model).__name__ in TESTED_ARCHITECTURES

    def uncovered(self) -> str | None:
        for block in self.model.blocks:
            if (kind := type(getattr(block, "attn", block)).__name__) not in _COVERED_ATTENTION:
                return kind
        if rope_type(self._config) in ("dynamic", "longrope"):
            return "rotary angles that depend on the prompt's length"
        return next((flag for flag in ("use_split_qkv_input", "use_attn_in") if getattr(self.cfg, flag, False)), None)

    def embed(self, tokens: Int[Tensor, "batch row"], positions: Int[Tensor, "row"]) -> tuple[Residual, dict[str, Any]]:
        residual = self.model.embed(tokens)
        if self.cfg.positional_embedding_type == "rotary":
            return residual, {"position_embeddings": self.model.rotary_emb(residual, positions[None])}
        return residual + self.model.pos_embed(positions.expand_as(tokens)), {}

    def block(self, layer: int, residual: Residual, arguments: dict[str, Any]) -> Residual:
        output = self.model.blocks[layer](residual, **arguments)
        return output[0] if isinstance(output, tuple) else output

    def output_projection(self, layer: int) -> OutputProjection:
        linear = self.model.blocks[layer].attn.o.original_component
        if type(linear) is nn.Linear:
            weights = linear.weight.T
            bias = weights.new_zeros(weights.shape[1]) if linear.bias is None else linear.bias
        elif type(linear).__name__ == "Conv1D":
            weights, bias = linear.weight, linear.bias
        else:
            # A quantised or adapted layer is whatever it does to each unit vector, and to zero.
            width = getattr(linear, "in_features", self.heads * self.d_head)
            units = torch.eye(width + 1, width, dtype=self.dtype, device=next(linear.parameters()).device)
            outputs = linear(units[None])[0]
            weights, bias = outputs[:-1] - outputs[-1], outputs[-1]
        return OutputProjection(weights.unflatten(0, (self.heads, -1)), bias)

    def project(self, layer: int, normalised: Residual) -> tuple[PerHead, PerHead, PerHead]:
        attn = self.model.blocks[layer].attn
        q, k, v = (linear(normalised).unflatten(-1, (-1, self.cfg.d_head)) for linear in (attn.q, attn.k, attn.v))
        if "q_norm" in attn.submodules:
            q, k = _heads_first(q, attn.q_norm, attn.hook_q_normed), _heads_first(k, attn.k_norm, attn.hook_k_normed)
        return q, k, v

    def attention_forward(self, layer: int, attend: TreeAttention, positions: Int[Tensor, "row"]) -> Callable:
        attn = self.model.blocks[layer].attn
        original, d_head = attn.original_component, self.cfg.d_head
        scale = d_head**-0.5 / (layer + 1 if getattr(self._config, "scale_attn_by_inverse_layer_idx", False) else 1)
        scoring = Scoring(
            scale=original.scaling if type(attn).__name__ == _SEPARATE else scale,
            soft_cap=getattr(original, "attn_logit_softcapping", None),
            window=sliding_windows(self._config)[layer],
            hook_scores=attn.hook_attn_scores,
            hook_pattern=attn.hook_pattern,
        )

        def forward(hidden_states: Residual, *_: Any, position_embeddings: Any = None, **__: Any) -> tuple:
            q, k, v = self.project(layer, attn.hook_in(hidden_states))
            if position_embeddings is not None:
                angles = [each.to(q.device) for each in attn._apply_position_embedding_hooks(position_embeddings)]
                q, k = rotate(q, *angles), rotate(k, *angles)
                if type(attn).__name__ == _SEPARATE or hasattr(attn, "_apply_rotary_hooks"):
                    q, k = _heads_first(q, attn.hook_rot_q), _heads_first(k, attn.hook_rot_k)
            z = attend(q, k, v, scoring).flatten(2)
            if self.cfg.use_attn_result:
                output = attn._compute_per_head_result(
                    attn.o.hook_in(z).unflatten(-1, (-1, d_head)), self.heads, d_head
                )
            else:
                output = attn.o(z)
            if type(attn).__name__ != _SEPARATE:
                output = attn.hook_hidden_states(output)
            return attn.hook_out(output), None

        return forward


def _heads_first(x: PerHead, *steps: Callable) -> PerHead:
    """Apply modules that expect Hugging Face's order of axes."""
    x = x.transpose(1, 2)
    for step in steps:
        x = step(x)
    return x.transpose(1, 2)
