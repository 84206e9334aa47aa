"""What the token tree needs from a model, whichever TransformerLens class it is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from dispersive_heads.errors import InputError
from dispersive_heads.lens import hook_names
from dispersive_heads.lens.engine.attention import TreeAttention

Residual = Float[Tensor, "batch row d_model"]
PerHead = Float[Tensor, "batch row head d_head"]

# The test suite holds the tree to plain forwards on these. Others are checked at full length on first use.
TESTED_ARCHITECTURES = {
    "GPT2LMHeadModel",
    "GPTNeoXForCausalLM",
    "Gemma2ForCausalLM",
    "GemmaForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
}


class OutputProjection(NamedTuple):
    weights: Float[Tensor, "head d_head d_model"]
    bias: Float[Tensor, "d_model"]


class Adapter(ABC):
    def __init__(self, model: Any) -> None:
        self.model, self.cfg = model, model.cfg
        self.layers: int = self.cfg.n_layers
        self.heads: int = self.cfg.n_heads
        self.d_head: int = self.cfg.d_head
        self.eps: float = getattr(self.cfg, "eps", 1e-5)
        self.device: torch.device = model.embed.W_E.device
        self.dtype: torch.dtype = model.embed.W_E.dtype

    @cached_property
    def modules(self) -> list[nn.Module]:
        return list(self.model.modules())

    @cached_property
    def hook_points(self) -> dict[str, Any]:
        return dict(self.model.hook_dict)

    @cached_property
    def attention_layers(self) -> list[int]:
        """Those with softmax attention. The others, such as a hybrid's recurrent layers, have no heads."""
        return [layer for layer in range(self.layers) if hook_names.head_outputs(layer) in self.hook_points]

    def hook_point(self, name: str) -> Any:
        if name not in self.hook_points:
            raise InputError(f"the model has no hook point {name!r}; model.hook_dict lists them")
        return self.hook_points[name]

    def decode(self, tokens: Iterable[int]) -> str:
        return self.model.tokenizer.decode([int(token) for token in tokens])

    @property
    def ordinary_tokens(self) -> Int[np.ndarray, "token"]:
        """All that are not special."""
        tokenizer = self.model.tokenizer
        return np.setdiff1d(np.arange(min(len(tokenizer), self.cfg.d_vocab)), tokenizer.all_special_ids)

    @property
    def settings(self) -> tuple:
        """Whatever can change the route through the model after it was built."""
        flags = ("use_attn_result", "use_split_qkv_input", "use_attn_in", "use_hook_mlp_in", "layer_norm_folding")
        return (self.dtype, *(getattr(self.cfg, flag, None) for flag in flags))

    def plain_logits(self, tokens: Int[Tensor, "batch position"]) -> Float[Tensor, "batch position vocabulary"]:
        # Without a mask, a BOS that doubles as the pad token can be taken for left padding.
        return self.model(tokens, attention_mask=torch.ones_like(tokens))

    def unembed(self, normalised: Residual) -> Float[Tensor, "batch row vocabulary"]:
        """Through the model's own module, so that its hooks fire."""
        return self.cap(self.model.unembed(normalised))

    def cap(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        limit = self.logit_cap
        return limit * torch.tanh(logits / limit) if limit else logits

    def normalise(self, residual: Residual) -> Residual:
        final = getattr(self.model, "ln_final", None)
        return residual if final is None else final(residual)

    @property
    @abstractmethod
    def context_window(self) -> int: ...

    @property
    @abstractmethod
    def logit_cap(self) -> float | None: ...

    @property
    @abstractmethod
    def is_tested(self) -> bool:
        """Whether agreement on a short prompt implies agreement on a long one."""

    @abstractmethod
    def uncovered(self) -> str | None:
        """The feature, if any, that the tree is known not to reproduce."""

    @abstractmethod
    def embed(self, tokens: Int[Tensor, "batch row"], positions: Int[Tensor, "row"]) -> tuple[Residual, dict[str, Any]]:
        """The first residual stream, and the keyword arguments that each block takes with it."""

    @abstractmethod
    def block(self, layer: int, residual: Residual, arguments: dict[str, Any]) -> Residual: ...

    @abstractmethod
    def output_projection(self, layer: int) -> OutputProjection: ...

    @abstractmethod
    def project(self, layer: int, normalised: Residual) -> tuple[PerHead, PerHead, PerHead]:
        """Queries, keys and values, before any rotation."""

    @abstractmethod
    def attention_forward(self, layer: int, attend: TreeAttention, positions: Int[Tensor, "row"]) -> Callable:
        """A stand-in for the layer's `attn.forward`: its projections and hook points around `attend`."""
