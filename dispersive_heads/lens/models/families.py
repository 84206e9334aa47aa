"""All that is known of architectures by name. The rest is left to the model, or read off its behaviour."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """The defaults suit nearly every family, and those need no row."""

    tested: bool = False
    """The test suite holds the tree to ordinary forwards at every length, so a short check on first use is enough."""
    fused_by_head: bool = False
    """Its one projection gives each KV head's queries, key and value in turn, and not all the queries first."""
    seam: Literal["interface", "method", "sdpa"] = "interface"
    """Where it hands over its queries, keys and values: to `transformers.AttentionInterface`, to a method `_attn` of
    its own, or to PyTorch's `scaled_dot_product_attention`."""
    scoring: Callable[[Any], tuple[float, int | None]] | None = None
    """The scale of the scores and the window, from a module whose `_attn` is given neither."""


def _neo_scoring(attention: Any) -> tuple[float, int | None]:
    return 1.0, attention.config.window_size if attention.attention_type == "local" else None


FAMILIES = {
    "FalconForCausalLM": Family(seam="sdpa", fused_by_head=True),
    "GPT2LMHeadModel": Family(tested=True),
    "GPTJForCausalLM": Family(seam="method", scoring=lambda attention: (1 / float(attention.scale_attn), None)),
    "GPTNeoForCausalLM": Family(seam="method", scoring=_neo_scoring),
    "GPTNeoXForCausalLM": Family(tested=True, fused_by_head=True),
    "Gemma2ForCausalLM": Family(tested=True),
    "GemmaForCausalLM": Family(tested=True),
    "LlamaForCausalLM": Family(tested=True),
    "MistralForCausalLM": Family(tested=True),
    "Qwen2ForCausalLM": Family(tested=True),
    "Qwen3ForCausalLM": Family(tested=True),
}

AFTER_BLOCKS = ("ln_final", "project_out")
"""TransformerLens's names for what may stand between the last block and the unembedding, in order."""
RECURRENT_PARTS = ("linear_attn", "mamba", "mixer", "ssm", "conv")
"""Its names for parts of a block that carry a state from token to token, which a tree cannot branch."""


def family_of(architecture: str | None) -> Family:
    return FAMILIES.get(architecture or "", Family())
