"""Each head's token-by-token matrices from its weights alone, as if it read the embeddings directly."""

from typing import Any

import numpy as np
import xarray as xr

from dispersive_heads.density.samples import check_size
from dispersive_heads.format import Format
from dispersive_heads.heads.describe.layers import checked_paths
from dispersive_heads.lens import open_probe, token_matrices
from dispersive_heads.provenance import recorded
from dispersive_heads.task import Task


def weight_kernels(model: Any, *, digits: int = 2, format: Format | None = None) -> xr.Dataset:
    """What each head's weights would do with the number tokens, with no prompt.

    Above the first layer a head reads more than embeddings, so these can miss a kernel that `head_kernels` finds; and
    a kernel that `similarity` shows as well may be the embeddings' and not the head's. `digits` and `format` choose
    the tokens.

    Returns:
        `qk[layer, head, token, other]`, the score of `token`'s query for `other`'s key, with no position; `ov`, the
        logit that attending to `token` gives `other`, before the final norm's scale, less its mean over `other`; and
        the embeddings' cosine `similarity`. The model's own scales and multipliers are included, but not the scale
        of a norm after attention.

    Raises:
        InputError: If the tokenizer cannot spell the format, the matrices are too large to hold, or the model has no
            direct paths.
    """
    with open_probe(model, Task.given([0, 1], lengths=[1], digits=digits, format=format)) as probe:
        adapter, vocabulary = probe.adapter, probe.tree.trie.vocabulary
        check_size("the matrices", 2, adapter.layers, adapter.heads, len(vocabulary), len(vocabulary))
        qk, ov, similarity = token_matrices(probe, checked_paths(probe, by_key=True))
    names, dims = [adapter.decode([token]) for token in vocabulary], ("layer", "head", "token", "other")
    result = xr.Dataset(
        {"qk": (dims, qk), "ov": (dims, ov), "similarity": (dims[2:], similarity)},
        {"layer": np.arange(adapter.layers), "head": np.arange(adapter.heads), "token": names, "other": names},
    )
    return recorded(result.sortby(["token", "other"]), probe.provenance)
