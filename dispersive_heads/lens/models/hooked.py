"""The adapter for TransformerLens 3's `HookedTransformer`."""

from collections.abc import Callable
from typing import Any

import einops
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from dispersive_heads.lens.engine.attention import Attend, Scoring
from dispersive_heads.lens.models.adapter import Adapter, OutputProjection, PerHead, Residual
from dispersive_heads.lens.models.families import Family, family_of

_UNCOVERED_FLAGS = ("use_attention_sinks", "use_logn_attn", "clip_qkv", "load_in_4bit")


class HookedAdapter(Adapter):
    @property
    def context_window(self) -> int:
        return self.cfg.n_ctx

    @property
    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        return 1.0, self.cfg.output_logits_soft_cap if self.cfg.output_logits_soft_cap > 0 else None

    @property
    def family(self) -> Family:
        architecture = self.cfg.original_architecture
        return Family(tested=True) if architecture is None else family_of(architecture)

    def depends_on_length(self, tokens: int) -> bool:
        return bool(getattr(self.cfg, "use_dynamic_ntk_rope", False))

    def uncovered(self) -> str | None:
        if self.cfg.positional_embedding_type not in ("standard", "rotary"):
            return f"{self.cfg.positional_embedding_type} positions"
        if self.cfg.attention_dir != "causal":
            return f"{self.cfg.attention_dir} attention"
        if self.cfg.n_devices > 1:
            return "n_devices"
        return next((flag for flag in _UNCOVERED_FLAGS if getattr(self.cfg, flag, None)), None)

    def embed(self, tokens: Int[Tensor, "batch row"], positions: Int[Tensor, "row"]) -> tuple[Residual, dict[str, Any]]:
        if self.cfg.use_hook_tokens:
            tokens = self.model.hook_tokens(tokens)
        residual = self.model.hook_embed(self.model.embed(tokens))
        if self.cfg.positional_embedding_type == "standard":
            residual = residual + self.model.hook_pos_embed(self.model.pos_embed.W_pos[positions.expand_as(tokens)])
        return residual, {}

    def block(self, layer: int, residual: Residual, arguments: dict[str, Any]) -> Residual:
        return self.model.blocks[layer](residual)

    def output_projection(self, layer: int) -> OutputProjection:
        attn = self.model.blocks[layer].attn
        return OutputProjection(attn.W_O, attn.b_O)

    def attention_forward(self, layer: int, attend: Attend, positions: Int[Tensor, "row"]) -> Callable:
        attn, cfg = self.model.blocks[layer].attn, self.cfg
        scoring = Scoring(
            scale=1 / float(attn.attn_scale),
            soft_cap=cfg.attn_scores_soft_cap if cfg.attn_scores_soft_cap > 0 else None,
            window=cfg.window_size if attn.attn_type == "local" else None,
            hook_scores=attn.hook_attn_scores,
            hook_pattern=attn.hook_pattern,
        )
        angles = self._angles(attn, positions) if cfg.positional_embedding_type == "rotary" else None

        def forward(query_input: Tensor, key_input: Tensor, value_input: Tensor, **_: Any) -> Residual:
            q, k, v = attn.calculate_qkv_matrices(query_input, key_input, value_input)
            if angles is not None:
                q = attn.hook_rot_q(_rotate(q, *angles, cfg.rotary_adjacent_pairs))
                k = attn.hook_rot_k(_rotate(k, *angles, cfg.rotary_adjacent_pairs))
            return self._output(attn, attn.hook_z(attend(q, k, v, scoring)))

        return forward

    def attention_result(self, layer: int, z: PerHead, copies: int) -> Residual:
        return self._output(self.model.blocks[layer].attn, z).repeat(copies, 1, 1)

    def _output(self, attn: Any, z: PerHead) -> Residual:
        if self.cfg.use_attn_result:
            result = einops.einsum(z, attn.W_O, "batch row head d, head d model -> batch row head model")
            return attn.hook_result(result).sum(2) + attn.b_O
        return nn.functional.linear(z.flatten(2), attn.W_O.flatten(0, 1).T, attn.b_O)

    def _angles(self, attn: Any, positions: Int[Tensor, "row"]) -> tuple[Tensor, Tensor]:
        """The cosines, and the sines with the sign that each takes in the rotation."""
        sin, cos, needed = attn.rotary_sin, attn.rotary_cos, min(len(positions), self.cfg.n_ctx)
        if needed > len(cos):
            sin, cos = attn.calculate_sin_cos_rotary(
                self.cfg.rotary_dim, needed, base=attn._rotary_base(), dtype=self.cfg.dtype
            )
        cos, sin = (each.to(positions.device)[positions, None] for each in (cos, sin))
        sin[..., slice(0, None, 2) if self.cfg.rotary_adjacent_pairs else slice(sin.shape[-1] // 2)] *= -1
        return cos, sin


def _rotate(
    x: PerHead, cos: Float[Tensor, "row 1 rotary"], signed_sin: Float[Tensor, "row 1 rotary"], adjacent_pairs: bool
) -> PerHead:
    """Rotary position embedding on the leading dimensions of each head."""
    size = cos.shape[-1]
    turning = x[..., :size]
    partner = (
        turning.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if adjacent_pairs else turning.roll(size // 2, dims=-1)
    )
    turned = (turning * cos).addcmul_(partner, signed_sin).to(x.dtype)
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], dim=-1)
