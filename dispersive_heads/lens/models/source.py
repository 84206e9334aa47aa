"""A checkpoint's files, from a local folder or from one commit on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path

from dispersive_heads.errors import InputError, first_line

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
MODEL_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# Offline, a file that is not in the cache counts as absent.
_IF_PRESENT = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}


@dataclass(frozen=True)
class Source:
    name: str
    commit: str | None
    """None for a local folder. Every file is fetched at this commit, so that what is recorded is what is loaded."""
    folder: Path

    @classmethod
    def local(cls, name: str) -> "Source":
        return cls(name, None, Path(name))

    @classmethod
    def at(cls, name: str, revision: str | None) -> "Source":
        from transformers.utils import cached_file

        if Path(name).is_dir():
            if revision is not None:
                raise InputError(f"cannot load model {name!r}: a local folder has no revisions, so none can be chosen")
            source = cls.local(name)
            if not source.file(CONFIG) and not source.file(ADAPTER_CONFIG):
                raise InputError(f"cannot load model {name!r}: the folder has no {CONFIG}")
            return source
        try:
            found = cached_file(name, ADAPTER_CONFIG, revision=revision, **_IF_PRESENT)
            folder = Path(found or cached_file(name, CONFIG, revision=revision)).parent
        except Exception as error:
            which = "" if revision is None else f" with the revision {revision!r}"
            raise InputError(
                f"cannot load model {name!r}: it is neither a local folder nor a hub model in reach{which} "
                f"({first_line(error)})"
            ) from None
        return cls(name, folder.name, folder)

    @property
    def revision(self) -> str:
        """As results record it. The hub's cache names a folder after its commit."""
        return self.folder.name if self.folder.parent.name == "snapshots" else "local"

    def file(self, name: str) -> Path | None:
        """Downloaded if need be; None if the checkpoint has no such file."""
        from transformers.utils import cached_file

        if self.commit is not None and not (self.folder / name).is_file():
            cached_file(self.name, name, revision=self.commit, **_IF_PRESENT)
        return self.folder / name if (self.folder / name).is_file() else None

    def fetch_weights(self, candidates: tuple[str, ...], allow_bin: bool) -> bool:
        """Bring the first of these that exists into `folder`, with its shards. Returns whether it is safetensors.

        Left to itself, transformers would take safetensors from a conversion bot's pull request, at another commit.
        """
        from transformers.utils.hub import cached_files

        for name in candidates:
            is_safetensors = name.removesuffix(".index.json").endswith(".safetensors")
            if not (is_safetensors or allow_bin):
                if self._has(name):
                    raise self.refusal(
                        f"its weights are a pickle ({name}), not safetensors; give allow_bin=True, or --allow-bin, to "
                        "read them with PyTorch's weights-only loader"
                    )
            elif (file := self.file(name)) is not None:
                if name.endswith(".index.json"):
                    shards = sorted(set(json.loads(file.read_text("utf-8"))["weight_map"].values()))
                    if is_safetensors and not all(shard.endswith(".safetensors") for shard in shards):
                        raise self.refusal(f"{name} lists files that are not safetensors")
                    cached_files(self.name, shards, revision=self.commit)
                return is_safetensors
        raise self.refusal(f"it has no {candidates[0]}")

    def _has(self, name: str) -> bool:
        """Without a download."""
        from transformers.utils import has_file

        return (self.folder / name).is_file() or has_file(self.name, name, revision=self.commit)

    def refusal(self, cause: str) -> InputError:
        return InputError(f"cannot load model {self.name!r}: {cause}")
