"""What the token tree needs from a model, whichever TransformerLens class it is."""

import weakref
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
from dispersive_heads.lens.engine.attention import Attend
from dispersive_heads.lens.models.families import AFTER_BLOCKS, Family

Residual = Float[Tensor, "batch row d_model"]
PerHead = Float[Tensor, "batch row head d_head"]

_remembered: weakref.WeakKeyDictionary[Any, dict[tuple, Any]] = weakref.WeakKeyDictionary()


class Stop(BaseException):
    """Ends a forward that has given what was wanted. It is no `Exception`, which a handler would take for a failure."""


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
            for layer in set(range(self.layers)) - set(self.attention_layers):
                if name.startswith(f"blocks.{layer}.attn."):
                    raise InputError(
                        f"layer {layer} has no softmax attention; those with heads are {self.attention_layers}"
                    )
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
        return (
            self.dtype,
            getattr(self.model, "compatibility_mode", False),
            *(getattr(self.cfg, flag, None) for flag in flags),
        )

    def remembered(self, what: Any, find: Callable[[], Any]) -> Any:
        """Something about the model that takes a run to find, found once for each of its settings."""
        known, key = _remembered.setdefault(self.model, {}), (what, *self.settings)
        if key not in known:
            known[key] = find()
        return known[key]

    def plain_logits(self, tokens: Int[Tensor, "batch position"]) -> Float[Tensor, "batch position vocabulary"]:
        # Without a mask, a BOS that doubles as the pad token can be taken for left padding.
        return self.model(tokens, attention_mask=torch.ones_like(tokens))

    def unembed(self, normalised: Residual) -> Float[Tensor, "batch row vocabulary"]:
        """Through the model's own module, so that its hooks fire."""
        return self.cap(self.model.unembed(normalised))

    def cap(self, logits: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
        """From the unembedding's output to the model's logits, by any scale and soft cap."""
        scale, limit = self.logit_scale_and_cap
        logits = logits if scale == 1 else scale * logits
        return limit * torch.tanh(logits / limit) if limit else logits

    def normalise(self, residual: Residual) -> Residual:
        """From the last residual stream to what the unembedding reads."""
        for step in filter(None, map(self.model._modules.get, AFTER_BLOCKS)):
            residual = step(residual.to(next(step.parameters(), residual).device))
        return residual

    @property
    def is_tested(self) -> bool:
        """Whether agreement on a short prompt implies agreement on a long one."""
        return self.family.tested

    def hands_over(self, layer: int) -> bool:
        """Whether `attention_forward` can be had for this layer."""
        return True

    @property
    @abstractmethod
    def family(self) -> Family: ...

    @property
    @abstractmethod
    def context_window(self) -> int: ...

    @property
    @abstractmethod
    def logit_scale_and_cap(self) -> tuple[float, float | None]: ...

    @abstractmethod
    def depends_on_length(self, tokens: int) -> bool:
        """Whether, in prompts of up to so many tokens, a row's activations depend on how many follow it."""

    @abstractmethod
    def uncovered(self) -> str | None:
        """The feature, if any, that the tree is known not to reproduce."""

    @abstractmethod
    def embed(self, tokens: Int[Tensor, "batch row"], positions: Int[Tensor, "row"]) -> tuple[Residual, dict[str, Any]]:
        """The first residual stream, and what `block` needs beside it."""

    @abstractmethod
    def block(self, layer: int, residual: Residual, arguments: dict[str, Any]) -> Residual: ...

    @abstractmethod
    def output_projection(self, layer: int) -> OutputProjection: ...

    @abstractmethod
    def attention_forward(self, layer: int, attend: Attend, positions: Int[Tensor, "row"]) -> Callable:
        """A stand-in for the layer's `attn.forward`: its projections and hook points around `attend`."""

    @abstractmethod
    def attention_result(self, layer: int, z: PerHead, copies: int) -> Any:
        """What the layer's `attn.forward` returns when its heads give `z`, for a batch that holds it so many times."""
