"""The commands that make a report's results again, and the settings that were recorded."""

import json
import re
import shlex
from typing import Any

import xarray as xr

from dispersive_heads.format import Format
from dispersive_heads.io.folder import Job
from dispersive_heads.provenance import IDENTITY
from dispersive_heads.report.parts import Code, Item, Results
from dispersive_heads.report.phrases import is_drawn, target_of, task_of

_ENVIRONMENT = "python3 -m venv .venv && . .venv/bin/activate"
PINNED = ("transformer-lens", "transformers", "torch")


def settings(results: Results, job: Job | None) -> dict[str, str]:
    attrs = next(iter(results.values())).attrs
    names = ("model", "revision", "model_class", *IDENTITY, "seed")
    known = {name: attrs[name] for name in names if name in attrs} | (job.settings if job else {})
    known |= json.loads(attrs.get("versions", "{}"))
    return {name.replace("_", " "): str(value) for name, value in known.items() if value is not None}


def how_to_rerun(results: Results, job: Job | None, source: str) -> list[Item]:
    """`source` is the folder or file that is reported on, as it was given."""
    first = next(iter(results.values()))
    versions = json.loads(first.attrs.get("versions", "{}"))
    pins = [f"{name}=={versions[name].partition('+')[0]}" for name in PINNED if name in versions]
    library = f"dispersive-heads {versions.get('dispersive-heads', '')}".strip()
    items: list[Item] = [
        f"These results are from the Python library {library}. Ask their sender for the library's source folder, and "
        "run this there, with Python 3.11 or later:"
    ]
    typed = _typed(results, job, source)
    commands = typed or ([_rebuilt(results, job)] if job else [])
    items.append(Code("\n".join([_ENVIRONMENT, shlex.join(["pip", "install", ".", *pins]), *commands])))
    if not commands:
        items.append("No command was recorded for these results. The settings below say how they were made.")
    elif not typed:
        items.append("That command is put together from the settings that were recorded.")
    revision = str(first.attrs.get("revision", ""))
    if commands and re.fullmatch(r"[0-9a-f]{40}", revision) and "--revision" not in commands[0]:
        items.append(f"To be sure of the same weights if the model has since been updated, add --revision {revision}.")
    if commands and not is_drawn(first):
        items.append(f"It also needs the numbers in {target_of(first) or 'the same file'}, read in the same way.")
    if commands:
        items.append(
            "It ends by writing a page like this one, and prints where. The same seed draws the same prompts, so the "
            "figures should agree closely; other hardware can change their last digits, and a choice that is "
            "borderline."
        )
    return items


def _typed(results: Results, job: Job | None, source: str) -> list[str]:
    """The commands as they were typed, where they were recorded."""
    if job is not None:
        return [job.command_line] if job.command_line else []
    recorded = {name: value for result in results.values() for name, value in result.attrs.items()}
    if "command_line" not in recorded:
        return []
    lines = [recorded[name] for name in ("command_line", "fit_command_line") if name in recorded]
    return [*lines, shlex.join(["dispersive-heads", "report", source])]


def _rebuilt(results: Results, job: Job) -> str:
    first, stored = next(iter(results.values())), job.settings
    words = ["dispersive-heads", stored["command"], "--model", str(first.attrs.get("model", "MODEL"))]
    words += ["--quick"] * bool(stored.get("quick")) + ["--seed", str(stored.get("seed", 0))]
    options: dict[str, tuple[Any, Any]] = {
        "dtype": (first.attrs.get("dtype", "float32"), "float32"),
        "digits": (len(str(first.sizes.get("bin", 100) - 1)), 2),
    }
    if stored["command"] == "sweep":
        options |= _sweep_options(first)
    words += [word for name, (value, usual) in options.items() if value != usual for word in (f"--{name}", str(value))]
    words += _format_options(task_of(first).get("format", {}))
    if not is_drawn(first):
        words += ["--samples", target_of(first) or "FILE"]
        words += ["--prompts", str(first.sizes["prompt"])] * (stored["command"] == "run")
        words += ["--range", *map(str, first.attrs["value_range"])] if "value_range" in first.attrs else []
    return shlex.join(words)


def _sweep_options(effects: xr.Dataset) -> dict[str, tuple[Any, Any]]:
    """Each option's value, and the value at which it can be left out."""
    used = json.loads(effects.attrs.get("settings", "{}"))
    return {
        "prompts": (effects.sizes["prompt"], None),
        "lengths": (",".join(map(str, effects["n"].values)), None),
        "over": (used.get("over", "heads"), "heads"),
        "method": (used.get("method", "mean"), "mean"),
        "screen": (used.get("screen") or 0, 0),
        "heads": (",".join(f"{layer}.{head}" for layer, head in used.get("heads") or []), ""),
    }


def _format_options(format: dict[str, Any]) -> list[str]:
    words = []
    for name, value in format.items():
        if value == getattr(Format(), name):
            continue
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--no-{name}")
        else:
            escaped = str(value).replace("\\", "\\\\").replace("\n", "\\n").replace("\t", "\\t")
            words += [f"--{name}", value if name == "bos" else escaped]
    return words
