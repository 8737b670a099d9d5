"""The files that `Wav2Vec2ProcessorWithLM` adds to a checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

Name = str | os.PathLike[str]
LM_FOLDER = "language_model"
_ATTRIBUTES = "attrs.json"
_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_ALPHABET = "alphabet.json"


def lm_folder(name: Name, **hub: Any) -> Path | None:
    """`name` may also be that folder itself."""
    if Path(name).is_dir():
        if Path(name, LM_FOLDER).is_dir():
            return Path(name, LM_FOLDER)
        return Path(name) if Path(name, _ATTRIBUTES).is_file() else None
    if _fetch(name, f"{LM_FOLDER}/{_ATTRIBUTES}", **hub) is None:
        # Offline, a file that is not in the cache looks like one that does not exist.
        settings = (_fetch(name, file, **hub | {"local_files_only": True}) for file in _SETTINGS)
        if any(path and "Wav2Vec2ProcessorWithLM" in read_text(path) for path in settings):
            warnings.warn(f"{name} was saved with a language model, but it cannot be found or fetched", stacklevel=2)
        return None
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(os.fspath(name), allow_patterns=f"{LM_FOLDER}/*", **hub), LM_FOLDER)


def alphabet(name: Name, **hub: Any) -> list[str] | None:
    """The labels as pyctcdecode saved them: the blank is empty, and the word delimiter is a space."""
    if (path := _fetch(name, _ALPHABET, **hub)) is None:
        return None
    text = read_text(path)
    try:
        labels = json.loads(text)["labels"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f'{path} is not a JSON object with "labels": {error}') from None
    if not isinstance(labels, list) or "" not in labels:
        raise ValueError(f'{path}: "labels" must be a list in which the blank is ""')
    return labels


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: byte {error.start}: the file must be saved as UTF-8") from None


def _fetch(name: Name, file: str, **hub: Any) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(os.fspath(name), file, **hub))
    except EntryNotFoundError:
        return None
