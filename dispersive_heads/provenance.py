"""What a result records about how it was made."""

import json
from contextvars import ContextVar
from functools import cache
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr

LIBRARIES = ("dispersive-heads", "transformer-lens", "transformers", "torch", "numpy", "scipy", "xarray")

IDENTITY = ("weights_checksum", "checkpoint_step", "weight_processing", "dtype", "prompt_start")
"""The attributes in which two results must agree to be of one model, started on the same tokens."""

command_line: ContextVar[str | None] = ContextVar("command_line", default=None)
"""The `dispersive-heads` command that is running, as it was typed. It is recorded, and is no part of any identity."""


@cache
def library_versions() -> str:
    return json.dumps({name: version(name) for name in LIBRARIES})


def recorded(result: "xr.Dataset", model: dict[str, Any], **settings: Any) -> "xr.Dataset":
    import numpy as np  # here, because the command line imports this module for --help

    as_json = json.dumps(settings, default=lambda value: np.asarray(value).tolist())
    return result.assign_attrs(model, settings=as_json, versions=library_versions())
