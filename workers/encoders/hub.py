"""Reads the small files of a model in a folder or on the Hugging Face Hub, and pins its revision. It needs no torch."""

import contextlib
import functools
import hashlib
import json
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError

from schemas.errors import UsageError
from schemas.records.exports import MANIFEST_FILE
from workers.io.object_store import sha256_of

PIPELINE_INDEX = "model_index.json"
_CONFIGS = ["config.json", "*/config.json", "*scheduler_config.json", f"*{PIPELINE_INDEX}", f"*{MANIFEST_FILE}"]
_SMALL_FILES = ["*config.json", "*.index.json", "*tokens*.json", "vocab.*", "merges.txt"]
_SAMPLED_BYTES = 2**20


class ModelFiles:
    """The config files of one model, all from the same commit. `key` is the config key that errors blame."""

    def __init__(self, source: str, revision: str | None, key: str) -> None:
        self.source = source
        self.key = key
        self.is_folder = Path(source).is_absolute()
        self._root = Path(source) if self.is_folder else self._download(revision)
        if not self._root.is_dir():
            raise UsageError(f"{key}: there is no folder {source}. Correct the path.")

    def read_json(self, *path: str) -> dict[str, Any] | None:
        """Returns None if there is no such file."""
        file = self._root.joinpath(*path)
        try:
            return dict(json.loads(file.read_bytes())) if file.is_file() else None
        except (ValueError, TypeError):
            name = posixpath.join(*path)
            raise UsageError(f"{self.key}: {name} in {self.source} is damaged. Give a complete model.") from None

    def revision_of(self, folder: str) -> str:
        """Returns what identifies the weights in a folder. The Hub's cache names a snapshot after its commit."""
        return folder_digest(self._root / folder) if self.is_folder else self._root.name

    def _download(self, revision: str | None) -> Path:
        try:
            return Path(snapshot_download(self.source, revision=revision, allow_patterns=_CONFIGS))
        except HFValidationError:
            problem = "is neither a folder nor a Hub name. Correct it."
        except GatedRepoError:
            problem = "is gated. Accept its licence on its page of the Hugging Face Hub, and run `hf auth login`."
        except RevisionNotFoundError:
            problem = f"has no revision '{revision}'. Give one of its branches, tags or commits."
        except Exception as error:  # its HTTP client's errors share no base with the Hub's own
            problem = (
                f"is not a folder, and the Hugging Face Hub did not provide it ({type(error).__name__}). "
                f"Check the spelling{', the revision' if revision else ''}, the network, and `hf auth login` for a "
                "private model."
            )
        raise UsageError(f"{self.key}: '{self.source}' {problem}")


def folder_digest(folder: Path) -> str:
    """Returns a digest that identifies a model wherever it is moved. A merged LoRA may change any of its bytes."""
    digests = (_file_digest(path, path.stat().st_size, path.stat().st_ctime_ns) for path in _model_files(folder))
    return hashlib.sha256(b"".join(digests)).hexdigest()[:32]


def format_1_digest(folder: Path) -> str:
    """Returns the digest by which runs of store format 1 know their text encoder. It covers the ends of each file."""
    digest = hashlib.sha256()
    for path in _model_files(folder):
        with path.open("rb") as file:
            digest.update(file.read(_SAMPLED_BYTES))
            file.seek(max(path.stat().st_size - _SAMPLED_BYTES, 0))
            digest.update(file.read())
    return digest.hexdigest()[:32]


def has_revision(folder: Path, revision: str) -> bool:
    return folder.is_dir() and (format_1_digest(folder) == revision or folder_digest(folder) == revision)


def files_to_load(source: Path, folder: str) -> list[Path]:
    """Returns the files of the model in a subfolder of `source`, and none of the user's others."""
    own = source / folder
    small = (path for pattern in _SMALL_FILES for path in own.glob(pattern))
    index = (own.parent if folder else own).glob(PIPELINE_INDEX)  # it says where a pipeline's VAE lies
    return sorted({*_model_files(own), *small, *index})


def _model_files(folder: Path) -> list[Path]:
    suffixes, names = (".safetensors", ".bin", ".model"), ("config.json", "tokenizer.json")
    return [path for path in sorted(folder.iterdir()) if path.suffix in suffixes or path.name in names]


@functools.cache
def _file_digest(path: Path, size: int, changed: int) -> bytes:
    """The size and the time of the last change are the cache's keys, so that gigabytes are read only once."""
    return bytes.fromhex(sha256_of(path))


@contextlib.contextmanager
def loading(source: str, revision: str, key: str) -> Iterator[dict[str, Any]]:
    """Yields the `revision` option of `from_pretrained`, and explains its failures."""
    if Path(source).is_absolute() and not Path(source).exists():
        remedy = "Put it back, or give this command a config that names its new place."
        raise UsageError(f"{key}: the run needs {source}, which is gone. {remedy}")
    try:
        yield {"revision": None if Path(source).is_absolute() else revision}
    except (OSError, ValueError, KeyError) as error:
        raise UsageError(
            f"{key}: cannot load {source}: {str(error).strip().splitlines()[0]} "
            "Check that the model is complete, and that this machine can reach it."
        ) from None


def check_unchanged(source: str, folder: str, revision: str, key: str) -> None:
    """Refuses a local model whose weights are not those to which the run is pinned."""
    if Path(source).is_absolute() and not has_revision(Path(source, folder), revision):
        raise UsageError(f"{key}: the weights in {source} have changed since the run began. Put the old ones back.")


def load_diffusers_model(model_class: Any, source: str, folder: str, revision: str, key: str) -> Any:
    """Returns the model in fp32."""
    with loading(source, revision, key) as options:
        check_unchanged(source, folder, revision, key)
        model, report = model_class.from_pretrained(source, subfolder=folder, output_loading_info=True, **options)
    if report["missing_keys"]:
        raise UsageError(f"{key}: {source} lacks some of its weights. Give a complete model.")
    return model
