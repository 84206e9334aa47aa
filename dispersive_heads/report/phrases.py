"""Phrases that many sentences share: lists, heads, ranges of n, and the data behind a result."""

import json
import re
from collections.abc import Iterable
from typing import Any

import xarray as xr

from dispersive_heads.format import Format
from dispersive_heads.stats.wording import counted

MOST_LISTED_LENGTHS = SHOWN_NUMBERS = 6
_RANGE, _NUMBER = r"\(([\d.]+), ([\d.]+)\)", r"([\d.]+)"
_TARGETS = {
    rf"gaussian\(mean={_NUMBER}, sd={_NUMBER}\)": "one Gaussian, of mean {:g} and standard deviation {:g}",
    rf"gaussian\(mean={_RANGE}, sd={_RANGE}\)": (
        "a different Gaussian for each prompt, with a mean of {:g} to {:g} and a standard deviation of {:g} to {:g}"
    ),
    rf"uniform\(low={_NUMBER}, high={_NUMBER}\)": "the uniform density from {:g} to {:g}",
    r"assorted\(\)": "a different density for each prompt: a Gaussian, a uniform density, or one with two peaks",
}


def listed(words: Iterable[Any]) -> str:
    *first, last = map(str, words)
    return f"{', '.join(first)} and {last}" if first else last


def heads_called(names: list[str]) -> str:
    """As in "heads 7.2 and 10.2". The page links the names that follow the word "head" to their cards."""
    return f"head{'s' * (len(names) > 1)} {listed(names)}" if names else "none"


def by_attribution(found: xr.Dataset, chosen: xr.DataArray) -> list[str]:
    """The names of some of a search's heads, the most helpful first."""
    ranked = found["attribution"].where(chosen).transpose("layer", "head").to_series().dropna().sort_values()
    return [f"{layer}.{head}" for layer, head in ranked.index[::-1]]


def spans(widths: xr.Dataset, verdict: str) -> str:
    """The ranges of n in which a schedule's verdict holds, with those that touch joined."""
    joined: list[list[int]] = []
    holds = widths[verdict].values
    for first, last in zip(widths["range_first"].values[holds], widths["range_last"].values[holds], strict=True):
        if joined and joined[-1][1] == first:
            joined[-1][1] = last
        else:
            joined.append([first, last])
    lengths = listed(str(first) if first == last else f"{first} to {last}" for first, last in joined)
    return f"on lists of {lengths} numbers"


def task_of(result: xr.Dataset) -> dict[str, Any]:
    """Empty for a result of version 0.1."""
    return json.loads(result.attrs.get("task", "{}"))


def prompt_text(run: xr.Dataset) -> str:
    """How the first prompt begins, without any special token."""
    format = Format(**task_of(run).get("format", {}))
    numerals = format.numerals(len(str(run.sizes["bin"] - 1)))
    values = run["samples"].values.ravel()[: min(SHOWN_NUMBERS, run.sizes["sample"])]
    return format.prefix + "".join(numerals[value] + format.separator for value in values)


def opening_token(result: xr.Dataset) -> str:
    start = json.loads(result.attrs.get("prompt_start", "[]"))
    return f"the {start[0]} token that opens the prompt" if start else "the prompt's first token"


def target_of(result: xr.Dataset) -> str:
    return str(result.attrs.get("target") or task_of(result).get("target") or "")


def is_drawn(result: xr.Dataset) -> bool:
    """Whether the samples were drawn from one of the commands' own targets."""
    return any(re.fullmatch(pattern, target_of(result)) for pattern in _TARGETS)


def source_of(result: xr.Dataset) -> str:
    target = target_of(result)
    for pattern, words in _TARGETS.items():
        if match := re.fullmatch(pattern, target):
            return words.format(*map(float, match.groups()))
    column = f", column “{result.attrs['value_name']}”" if "value_name" in result.attrs else ""
    return f"“{target}”{column}" if target else "a source that was not recorded"


def data_of(result: xr.Dataset, prompts: int | None = None, *, with_lengths: bool = True) -> str:
    """How many prompts, where their numbers came from, and after how many samples the model was asked."""
    task = task_of(result)
    prompts = prompts or result.sizes.get("prompt") or result.attrs.get("prompts") or task.get("prompts")
    text = f"{counted(int(prompts), 'prompt') if prompts else 'Prompts'}, with numbers from {source_of(result)}."
    if "value_range" in result.attrs:
        low, high = result.attrs["value_range"]
        step = (high - low) / (result.sizes.get("bin") or result.attrs.get("bins") or 10 ** task["digits"])
        text += f" The values from {low:g} to {high:g} are divided into bins of {step:.3g}."
    lengths = sorted(result["n"].values if "pdf" in result or "residual" in result else task.get("lengths") or [])
    if not with_lengths or not lengths:
        return text
    after = listed(lengths) if len(lengths) <= MOST_LISTED_LENGTHS else f"{lengths[0]} to {lengths[-1]}"
    return f"{text} The prediction is read after n = {after} samples."
