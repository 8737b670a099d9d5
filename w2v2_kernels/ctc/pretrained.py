"""The files that `Wav2Vec2ProcessorWithLM` adds to a checkpoint, in a folder or on the Hugging Face Hub."""

import json
import os
from pathlib import Path
from typing import Any

Name = str | os.PathLike[str]
LM_FOLDER = "language_model"
LM_SUFFIXES = (".arpa", ".bin", ".binary", ".gz", ".klm")
WEIGHTS, UNIGRAMS = "attrs.json", "unigrams.txt"
_SETTINGS = ("preprocessor_config.json", "processor_config.json")
_ALPHABET = "alphabet.json"


def lm_file(name: Name, **hub: Any) -> Path | None:
    """The n-grams of a checkpoint, with their weights and unigrams beside them. `name` may also be their folder."""
    folder = _lm_folder(name, **hub)
    files = sorted(path for path in folder.glob("[!.]*") if path.suffix.lower() in LM_SUFFIXES) if folder else []
    if len(files) > 1:
        raise ValueError(f"{folder} must hold one ARPA file or KenLM binary, not {[path.name for path in files]}")
    return files[0] if files else None


def claims_lm(name: Name, **hub: Any) -> bool:
    """Whether the settings at hand say that the checkpoint has a language model."""
    settings = (_fetch(name, file, **hub | {"local_files_only": True}) for file in _SETTINGS)
    return any(path and b"Wav2Vec2ProcessorWithLM" in path.read_bytes() for path in settings)


def alphabet(name: Name, **hub: Any) -> list[str] | None:
    """The labels as pyctcdecode saved them: the blank is empty, and the word delimiter is a space."""
    if (path := _fetch(name, _ALPHABET, **hub)) is None:
        return None
    text = read_text(path)
    try:
        labels = json.loads(text)["labels"]
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f'{path} is not a JSON object with "labels": {error}') from None
    if not isinstance(labels, list) or "" not in labels or not all(isinstance(label, str) for label in labels):
        raise ValueError(f'{path}: "labels" must be a list of strings in which the blank is ""')
    return labels


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: byte {error.start}: the file must be saved as UTF-8") from None


def _lm_folder(name: Name, **hub: Any) -> Path | None:
    if (path := Path(name)).is_dir():
        if (path / LM_FOLDER).is_dir():
            return path / LM_FOLDER
        return path if path.name == LM_FOLDER or (path / WEIGHTS).is_file() else None
    if _fetch(name, f"{LM_FOLDER}/{WEIGHTS}", **hub) is None:
        return None
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(os.fspath(name), allow_patterns=f"{LM_FOLDER}/*", **hub), LM_FOLDER)


def _fetch(name: Name, file: str, **hub: Any) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(os.fspath(name), file, **hub))
    except EntryNotFoundError:
        return None
