"""Load a Hugging Face checkpoint as a TransformerLens model, and hold the one to the other."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import torch

from dispersive_heads.errors import InputError, first_line, one_of
from dispersive_heads.lens.models.checkpoint import read_checkpoint
from dispersive_heads.lens.models.held import check_held, copy_of
from dispersive_heads.lens.models.mending import after_wrapping, before_wrapping
from dispersive_heads.lens.models.merging import base_of, has_adapter, merged, with_saved_adapter
from dispersive_heads.lens.models.placement import devices_of, refuse_offloaded, usable_device
from dispersive_heads.lens.models.reference import Reference
from dispersive_heads.lens.models.source import ADAPTER_CONFIG, Source
from dispersive_heads.lens.models.tokenizer import copy_of_tokenizer, give_tokenizer, read_tokenizer
from dispersive_heads.torch_state import standard_torch

DTYPES = ("float32", "bfloat16", "float16", "float64")


@dataclass(frozen=True)
class _Loaded:
    """A Hugging Face model that is ours to change."""

    checkpoint: Any
    tokenizer: Any
    revision: str


@standard_torch()
def load_model(
    name: str | os.PathLike | torch.nn.Module,
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    device_map: str | dict | None = None,
    tokenizer: Any = None,
    allow_bin: bool = False,
) -> Any:
    """Load a language model, ready for every other function, and check it against its Hugging Face checkpoint.

    Nothing is folded or centred, so a head's `z`, and with it zero ablation, means what it does in Hugging Face. A
    PEFT adapter is merged into the weights. MXFP4 and FP8 weights are expanded to `dtype`.

    Args:
        name: A name on the Hugging Face hub or a local folder, of a model or of a PEFT adapter. Or a Hugging Face or
            PEFT model that you have loaded, which is copied and left as it was.
        device: By default CUDA where present, and under `torchrun` the GPU of the process's rank. The copy of a loaded
            model stays where that model is.
        dtype: `"float32"`, `"bfloat16"`, `"float16"` or `"float64"`. By default float32, or a loaded model's own.
        revision: A branch, tag or commit on the hub.
        device_map: `"auto"` spreads a large model over several GPUs. So does a map from modules to devices.
        tokenizer: A Hugging Face tokenizer, or the name or folder of a model that has it. By default the model's own.
        allow_bin: Read `.bin` weights where there are no safetensors. Those are pickles, and are read with PyTorch's
            weights-only loader, which is made to run none of their code.

    Returns:
        The model, in evaluation mode and with its tokenizer. On TransformerLens 3 it is a `HookedTransformer` where
        that class reproduces the checkpoint on one device. Otherwise it is a `TransformerBridge`.

    Raises:
        InputError: If the checkpoint cannot be found or read whole, if it is quantised in another way, if its weights
            do not fit the devices, or if TransformerLens does not compute what the checkpoint does.
    """
    if dtype is not None:
        dtype = getattr(torch, one_of("dtype", str(dtype).removeprefix("torch."), DTYPES))
    assert not isinstance(dtype, str)
    if device is not None and device_map is not None:
        raise InputError("give device or device_map, not both")
    if isinstance(name, str | os.PathLike):
        label = os.path.expanduser(os.fspath(name))
        placement = device_map or {"": usable_device(device)}
        with _named_failures(label):
            loaded = _from_files(label, revision, tokenizer, dtype or torch.float32, placement, allow_bin)
    else:
        check_held(name)
        if revision is not None or device_map is not None:
            raise InputError("revision and device_map are for a name or a folder; this model is already loaded")
        label = getattr(name, "name_or_path", None) or type(name).__name__
        with _named_failures(label):
            loaded = _from_object(name, tokenizer, dtype, None if device is None else usable_device(device))
    with _named_failures(label):
        model = _wrapped(loaded, label, may_convert=device_map is None)
    model.cfg.revision = loaded.revision
    return model.eval()


@contextmanager
def _named_failures(name: str) -> Iterator[None]:
    """The libraries below raise errors of every class for a file or an architecture that they cannot take."""
    opening = f"cannot load model {name!r}: "
    try:
        yield
    except InputError as error:
        raise InputError(opening + str(error).removeprefix(opening)) from None
    except Exception as error:
        raise InputError(opening + first_line(error)) from error


def _from_files(
    name: str, revision: str | None, tokenizer: Any, dtype: torch.dtype, device_map: Any, allow_bin: bool
) -> _Loaded:
    source = Source.at(name, revision)
    base = base_of(source)
    if tokenizer is None:
        has_own = base is source or source.file("tokenizer_config.json")
        words = read_tokenizer(source if has_own else base)
    else:
        words = _given_tokenizer(tokenizer)
    checkpoint = read_checkpoint(base, dtype, device_map, allow_bin)
    refuse_offloaded(checkpoint)
    if source.file(ADAPTER_CONFIG):
        checkpoint = with_saved_adapter(checkpoint, source, allow_bin)
    origin = "" if base is source else f", on {base.name} at {base.revision}"
    return _Loaded(checkpoint, words, source.revision + origin)


def _from_object(model: Any, tokenizer: Any, dtype: torch.dtype | None, device: torch.device | None) -> _Loaded:
    if tokenizer is not None:
        words = _given_tokenizer(tokenizer)
    elif not (home := model.name_or_path):
        raise InputError("it was not read from a checkpoint, so its tokenizer is unknown; give tokenizer=")
    else:
        commit = None if os.path.isdir(home) else getattr(model.config, "_commit_hash", None)
        words = read_tokenizer(Source.at(home, commit))
    # It may have been trained or edited since it was read, so it is no longer any commit.
    return _Loaded(copy_of(model, dtype or model.dtype, device), words, "in memory")


def _given_tokenizer(tokenizer: Any) -> Any:
    if not isinstance(tokenizer, str | os.PathLike):
        return copy_of_tokenizer(tokenizer)
    name = os.path.expanduser(os.fspath(tokenizer))
    return read_tokenizer(Source.local(name) if os.path.isdir(name) else Source.at(name, None))


def _wrapped(loaded: _Loaded, name: str, may_convert: bool) -> Any:
    checkpoint, tokenizer = loaded.checkpoint, loaded.tokenizer
    if has_adapter(checkpoint):
        checkpoint = merged(checkpoint, tokenizer)
    reference = Reference.of(checkpoint, tokenizer)

    if may_convert and version("transformer-lens").startswith("3.") and len(devices_of(checkpoint)) == 1:
        from dispersive_heads.lens.models.conversion import as_hooked_transformer

        if (model := as_hooked_transformer(checkpoint, tokenizer, name, checkpoint.device, reference)) is not None:
            return model
        warnings.warn(f"HookedTransformer cannot reproduce {name}; it is loaded as a TransformerBridge", stacklevel=4)

    bridge = as_bridge(checkpoint, tokenizer, name, None).eval()
    try:
        difference = reference.difference(bridge)
    except (AttributeError, TypeError, KeyError, IndexError) as error:
        difference = f"its forward fails with {first_line(error)}"
    if difference:
        raise InputError(
            f"TransformerLens {version('transformer-lens')} does not compute what this {type(checkpoint).__name__} "
            f"does ({difference}); try another version of TransformerLens"
        )
    return bridge


def as_bridge(checkpoint: Any, tokenizer: Any, name: str, device: torch.device | None) -> Any:
    """Changes `checkpoint`, which becomes a part of the bridge."""
    from transformer_lens.model_bridge.sources._bridge_builder import build_bridge_from_module

    architecture = type(checkpoint).__name__
    before_wrapping(checkpoint)
    try:
        bridge = build_bridge_from_module(
            checkpoint if device is None else checkpoint.to(device),
            architecture,
            hf_config=checkpoint.config,
            model_name=name,
        )
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"TransformerLens cannot wrap {name!r}, a {architecture}: {first_line(error)}") from None
    give_tokenizer(bridge, tokenizer)
    after_wrapping(bridge)
    return bridge
