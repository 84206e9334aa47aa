"""What a Hugging Face checkpoint computes, noted before it is wrapped, so that the wrapped model can be held to it.

Short prompts go through the whole model. A prompt long enough for the attention window to bind goes only as far as
the first layer of each kind, since the whole of a large model would take minutes on it.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from dispersive_heads.errors import InputError
from dispersive_heads.lens.engine.batching import is_out_of_memory
from dispersive_heads.lens.models.adapter import Stop
from dispersive_heads.lens.models.widening import widened
from dispersive_heads.stats.streams import stream

SHORT_PROMPTS, SHORT_TOKENS = 2, 20
# About the length of the default trajectory's prompt, for a model with no window.
USUAL_TOKENS = 608
PAST_WINDOW = 64
# Plain attention takes memory by the square of the length.
LONGEST_WINDOW = 4096
COMPARED_POSITIONS = 8
# The largest error allowed, as a share of the spread of the logits or of the residual stream.
TOLERANCE = 1e-3
_WINDOW_KEYS = ("sliding_window", "window_size", "attention_chunk_size")

Outputs = Float[Tensor, "prompt position width"]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Reference:
    dtype: torch.dtype
    short: Int[Tensor, "prompt position"]
    logits: Outputs
    long: Int[Tensor, "1 position"]
    layer: int
    residual: Float[Tensor, "1 position d_model"]
    """After `layer`, at every position of the long prompt."""

    @classmethod
    def of(cls, checkpoint: Any, tokenizer: Any) -> "Reference":
        config, device = checkpoint.config.get_text_config(), _input_device(checkpoint)
        logits = short_logits(checkpoint, tokenizer)
        if not logits.isfinite().all():
            raise InputError("its logits are not finite, so its weights are damaged")
        layer, long = _last_new_kind(config), _prompts(checkpoint, tokenizer, 1, _long_length(config))
        block = _blocks(checkpoint, config.num_hidden_layers)[layer]
        with widened(checkpoint.dtype):
            residual = _as_long_as_fits(long, lambda tokens: _output_of(block, checkpoint, tokens.to(device)))
        short = _prompts(checkpoint, tokenizer, SHORT_PROMPTS, SHORT_TOKENS)
        return cls(checkpoint.dtype, short, logits, long[:, : residual.shape[1]], layer, residual)

    def difference(self, model: Any) -> str | None:
        """How a TransformerLens model departs from the checkpoint, in words; None if it does not."""
        device = model.embed.W_E.device
        with widened(self.dtype):
            logits = _forward(model, self.short.to(device))[:, -COMPARED_POSITIONS:].cpu()
            if not (error := logit_error(logits, self.logits)) <= TOLERANCE:
                return f"the logits differ by {error:.2g} of their spread"
            block = model.blocks[self.layer]
            residual = _as_long_as_fits(self.long, lambda tokens: _output_of(block, model, tokens.to(device)))
        length = residual.shape[1]
        if not (error := _error(residual, self.residual[:, :length])) <= TOLERANCE:
            return f"on a prompt of {length:,} tokens, layer {self.layer}'s output differs by {error:.2g} of its size"
        return None


def short_logits(checkpoint: Any, tokenizer: Any) -> Outputs:
    tokens = _prompts(checkpoint, tokenizer, SHORT_PROMPTS, SHORT_TOKENS).to(_input_device(checkpoint))
    with widened(checkpoint.dtype):
        return _forward(checkpoint, tokens).logits[:, -COMPARED_POSITIONS:].cpu()


def logit_error(ours: Outputs, theirs: Outputs) -> float:
    return _error(*(logits - logits.mean(-1, keepdim=True) for logits in (ours, theirs)))


def _error(ours: Outputs, theirs: Outputs) -> float:
    """At a typical late position of the better prompt. Rounding can send a single token to another expert."""
    ours, theirs = (each[:, -COMPARED_POSITIONS:].double() for each in (ours, theirs))
    relative = (ours - theirs).norm(dim=-1) / theirs.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float(relative.median(dim=1).values.min())


def _prompts(checkpoint: Any, tokenizer: Any, count: int, length: int) -> Int[Tensor, "prompt position"]:
    """Numbers, as the task has them, or fewer tokens if the model's context window is shorter."""
    config = checkpoint.config.get_text_config()
    length = min(length, getattr(config, "max_position_embeddings", None) or length)
    numbers = stream(0, "checkpoint").integers(100, size=(count, length))
    texts = [",".join(f"{number:02d}" for number in prompt) for prompt in numbers]
    lead = [] if tokenizer.bos_token_id is None else [tokenizer.bos_token_id]
    spelled = tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    # A tokenizer that does not suit the task, or the model, is refused later and by name.
    return torch.tensor(np.array([np.resize(lead + tokens, length) for tokens in spelled])).long() % config.vocab_size


def _long_length(config: Any) -> int:
    context = getattr(config, "max_position_embeddings", None) or np.inf
    windows = [getattr(config, key, None) for key in _WINDOW_KEYS]
    binding = [size for size in windows if isinstance(size, int) and size < context and size <= LONGEST_WINDOW]
    return max([USUAL_TOKENS, *(size + PAST_WINDOW for size in binding)])


def _last_new_kind(config: Any) -> int:
    """The first layer by which every kind of attention has occurred."""
    kinds = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None) or ["the one kind"]
    return max(list(kinds).index(kind) for kind in kinds[: config.num_hidden_layers])


def _blocks(checkpoint: Any, count: int) -> nn.ModuleList:
    for module in checkpoint.get_decoder().modules():
        if isinstance(module, nn.ModuleList) and len(module) == count:
            return module
    raise InputError(f"a {type(checkpoint).__name__} has no list of its {count} blocks")


def _input_device(checkpoint: Any) -> torch.device:
    return checkpoint.get_input_embeddings().weight.device


def _forward(model: Any, tokens: Int[Tensor, "prompt position"]) -> Any:
    return model(tokens, attention_mask=torch.ones_like(tokens))


def _output_of(block: nn.Module, model: Any, tokens: Int[Tensor, "1 position"]) -> Float[Tensor, "1 position d_model"]:
    outputs = []

    def keep(_: nn.Module, __: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple) else output).cpu())
        raise Stop

    with block.register_forward_hook(keep), suppress(Stop):
        _forward(model, tokens)
    return outputs[0]


def _as_long_as_fits(tokens: Int[Tensor, "1 position"], run: Callable[[Tensor], Result]) -> Result:
    length = tokens.shape[1]
    while True:
        try:
            return run(tokens[:, :length])
        except RuntimeError as error:
            if length <= USUAL_TOKENS or not is_out_of_memory(error):
                raise
        length = USUAL_TOKENS
        warnings.warn(
            f"there is no memory to compare the model with its checkpoint past its attention window; it is compared "
            f"on {length} tokens",
            stacklevel=2,
        )
