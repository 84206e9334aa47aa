"""Everything in which two results were made differently, in words."""

import json
from typing import Any

import numpy as np
import xarray as xr

# What a result found is no setting, and the samples themselves are compared, not what drew them.
_NOT_SETTINGS = ("summary", "target", "drawn")
_JSON_ATTRIBUTES = ("versions", "task", "settings")
_PLAIN_NAMES = {
    "prompt_start": "the tokens before the first number (BOS and prefix)",
    "weights_checksum": "the weights (checksum)",
    "user_hooks": "user hooks",
}
# Results stored by the first release lack these, and two of those may differ in them unseen.
_ALWAYS_NEEDED = ("weights_checksum", "prompt_start")
_UNRECORDED = "not recorded"


def differences(results: dict[str, xr.Dataset]) -> list[str]:
    """One line for each setting that is not known to be the same in all, with its value in each."""
    settings = {name: _settings(each) for name, each in results.items()}
    lines = []
    for key in dict.fromkeys([*(key for each in settings.values() for key in each), *_ALWAYS_NEEDED]):
        values = {name: each.get(key, _UNRECORDED) for name, each in settings.items()}
        is_unknown = key in _ALWAYS_NEEDED and _UNRECORDED in values.values()
        may_hide_a_change = key == "user_hooks" and set(values.values()) != {"0"} and _UNRECORDED not in values.values()
        if len(set(values.values())) > 1 or is_unknown or may_hide_a_change:
            stated = ", ".join(f"{value} in {name}" for name, value in values.items())
            lines.append(f"{_PLAIN_NAMES.get(key, key)}: {stated}")
    for key in ("donors", "background_donors"):
        first, *others = (each[key].values if key in each else None for each in results.values())
        if not all(np.array_equal(first, other) for other in others):  # type: ignore[arg-type]
            lines.append(f"{key.replace('_', ' ')}: not the same prompts")
    return lines


def _settings(result: xr.Dataset) -> dict[str, str]:
    found = {str(key): value for key, value in result.attrs.items() if key not in _JSON_ATTRIBUTES}
    if "prompt_start" in found:
        found["prompt_start"] = json.loads(found["prompt_start"])
    versions, task, settings = (json.loads(result.attrs.get(key, "{}")) for key in _JSON_ATTRIBUTES)
    found |= {f"{library} version": version for library, version in versions.items()}
    found |= {f"format {field}": value for field, value in task.pop("format", {}).items()}
    return {key: _as_text(value) for key, value in (found | task | settings).items() if key not in _NOT_SETTINGS}


def _as_text(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False, default=lambda array: np.asarray(array).tolist())
