"""The adapter for `TransformerBridge`, which wraps a Hugging Face model."""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from dispersive_heads.errors import InputError
from dispersive_heads.lens.engine.attention import Attend
from dispersive_heads.lens.engine.hooks import Call, replaced, user_hooks_suspended
from dispersive_heads.lens.models.adapter import Adapter, OutputProjection, PerHead, Residual, Stop
from dispersive_heads.lens.models.families import RECURRENT_PARTS, Family, family_of
from dispersive_heads.lens.models.mending import delegates, layers_to_mend, stand_ins
from dispersive_heads.lens.models.takeover import IMPLEMENTATION, can_take_over, is_fused, own_forward

# Logits so small that a soft cap leaves them alone, and so large that it is all that is left of them.
TINY_LOGIT, HUGE_LOGIT = 2.0**-12, 2.0**14


class BridgeAdapter(Adapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        attns = [model.blocks[layer].attn for layer in self.attention_layers]
        if any(is_fused(attn) and hasattr(attn.qkv.original_component, "base_layer") for attn in attns):
            raise InputError(
                "the bridge leaves out an unmerged adapter on this model's query-key-value projection; "
                "merge it first, or give the model to load_model"
            )

    @cached_property
    def _config(self) -> Any:
        return self.model.original_model.config.get_text_config()

    @cached_property
    def modules(self) -> list[nn.Module]:
        return list(dict.fromkeys([*self.model.modules(), *self.model.original_model.modules()]))

    @property
    def family(self) -> Family:
        return family_of(type(self.model.original_model).__name__)

    @property
    def context_window(self) -> int:
        return getattr(self._config, "max_position_embeddings", None) or self.cfg.n_ctx

    def hook_point(self, name: str) -> Any:
        point = super().hook_point(name)
        if name.endswith(".attn.hook_attn_scores") and name.startswith("blocks."):
            layer = int(name.split(".")[1])
            if delegates(self.model, layer) and not self.hands_over(layer):
                raise InputError(f"this model's attention does not show its scores: {name!r} only repeats the pattern")
        return point

    def depends_on_length(self, tokens: int) -> bool:
        # Dynamic scaling does too, but only past the context window.
        rope = getattr(self._config, "rope_parameters", None) or {}
        return rope.get("rope_type") == "longrope" and tokens > rope["original_max_position_embeddings"]

    def _mended(self) -> list[int]:
        return self.remembered("layers to mend", lambda: layers_to_mend(self.model))

    def plain_logits(self, tokens: Int[Tensor, "batch position"]) -> Float[Tensor, "batch position vocabulary"]:
        with replaced("forward", stand_ins(self.model, self._mended())):
            return self.model(tokens, attention_mask=torch.ones_like(tokens), use_cache=False)

    @cached_property
    def logit_scale_and_cap(self) -> tuple[float, float | None]:
        """Read on every use, since they can be edited. So only the first block runs, and the others repeat it."""
        self._mended()  # found by a whole forward
        first, *others = self.model.blocks
        outputs: list[Any] = []
        forced = torch.zeros(1, 1, self.cfg.d_vocab, dtype=torch.float32, device=self.device)
        forced[..., 0], forced[..., 1] = TINY_LOGIT, HUGE_LOGIT
        stubs = [(block, lambda *_, **__: outputs[0]) for block in others]
        with (
            user_hooks_suspended(self.modules),
            first.register_forward_hook(lambda module, args, output: outputs.append(output)),
            replaced("_call_impl", [*stubs, (self.model.unembed, lambda *_, **__: forced)]),
        ):
            tiny, huge = self.plain_logits(torch.zeros(1, 1, dtype=torch.long, device=self.device))[0, 0, :2].tolist()
        scale = tiny / TINY_LOGIT
        return scale, None if math.isclose(huge, scale * HUGE_LOGIT, rel_tol=0.01) else huge

    def uncovered(self) -> str | None:
        if len(self.attention_layers) < self.layers or any(
            part in block._modules for block in self.model.blocks for part in RECURRENT_PARTS
        ):
            return "layers that mix tokens by other means than softmax attention"
        if not all(map(self.hands_over, range(self.layers))):
            return "attention that does not hand over its queries, keys and values"
        return next((flag for flag in ("use_split_qkv_input", "use_attn_in") if getattr(self.cfg, flag, False)), None)

    def hands_over(self, layer: int) -> bool:
        return can_take_over(self.model.blocks[layer].attn, self.family) and not getattr(self._config, "alibi", False)

    def embed(self, tokens: Int[Tensor, "batch row"], positions: Int[Tensor, "row"]) -> tuple[Residual, dict[str, Any]]:
        """The model's own forward, with blocks that only note what they are given."""
        calls: list[Call] = []

        def note(block: nn.Module, *args: Any, **kwargs: Any) -> Residual:
            calls.append(Call(block, args, kwargs))
            if len(calls) == self.layers:
                raise Stop
            return calls[0].input

        with (
            replaced("_call_impl", [(block, partial(note, block)) for block in self.model.blocks]),
            replaced("_attn_implementation_internal", [(self._config, IMPLEMENTATION)]),
            suppress(Stop),
        ):
            options = {"attention_mask": torch.ones_like(tokens), "position_ids": positions[None], "use_cache": False}
            self.model.original_model.forward(input_ids=tokens, **options)
        # Without the stream, which would otherwise be held for as long as they are.
        nothing = torch.empty(0)
        return calls[0].input, {"calls": [Call(call.module, *call.with_input(nothing)) for call in calls]}

    def block(self, layer: int, residual: Residual, arguments: dict[str, Any]) -> Residual:
        args, kwargs = arguments["calls"][layer].with_input(residual)
        output = self.model.blocks[layer](*args, **kwargs)
        return output[0] if isinstance(output, tuple | list) else output

    def output_projection(self, layer: int) -> OutputProjection:
        linear = self.model.blocks[layer].attn.o.original_component
        if type(linear).__name__ == "Conv1D":
            weights, bias = linear.weight, linear.bias
        elif type(linear) is nn.Linear:
            weights = linear.weight.T
            bias = weights.new_zeros(weights.shape[1]) if linear.bias is None else linear.bias
        else:
            # A quantised or adapted layer is whatever it does to each unit vector, and to zero.
            width = getattr(linear, "in_features", self.heads * self.d_head)
            units = torch.eye(width + 1, width, dtype=self.dtype, device=next(linear.parameters()).device)
            outputs = linear.forward(units[None])[0]
            weights, bias = outputs[:-1] - outputs[-1], outputs[-1]
        return OutputProjection(weights.unflatten(0, (self.heads, -1)), bias)

    def attention_forward(self, layer: int, attend: Attend, positions: Int[Tensor, "row"]) -> Callable:
        return partial(own_forward, self.model.blocks[layer].attn, self.family, attend)

    def attention_result(self, layer: int, z: PerHead, copies: int) -> tuple[Residual, None]:
        return self.model.blocks[layer].attn.o(z.flatten(2)).repeat(copies, 1, 1), None
