"""Loading a checkpoint, and refusing one that would give random text."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, Wav2Vec2FeatureExtractor, Wav2Vec2Processor
from transformers.utils import logging

from ..ctc import LanguageModel
from ..ctc.pretrained import Name
from ..ctc.tokenizer import load_tokenizer
from ..integrations.families import MODEL_TYPES, TRANSFORMERS


def placement(device: torch.device | str | None, dtype: torch.dtype | str | None) -> tuple[torch.device, torch.dtype]:
    """By default, float16 on a GPU if there is one, and float32 on the CPU."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.empty(0, device=device).device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise ValueError(f"cannot use device {device}: {str(error).splitlines()[0]}") from error
    if dtype is None:
        return device, torch.float16 if device.type == "cuda" else torch.float32
    found = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise ValueError(f"dtype must be a floating-point type, not {dtype}")
    return device, found


def load_config(name: Name, **hub: Any) -> Any:
    config = AutoConfig.from_pretrained(name, trust_remote_code=False, **hub)
    if config.model_type not in MODEL_TYPES:
        raise ValueError(f"{name} is a {config.model_type} model, not one of {', '.join(MODEL_TYPES)}")
    return config


def check_language(name: Name, config: Any, target_lang: str, **hub: Any) -> None:
    if not getattr(config, "adapter_attn_dim", None):
        raise ValueError(f"{name} has no language adapters, so it cannot take {target_lang!r}")
    try:
        load_tokenizer(name, target_lang=target_lang, **hub)
    except KeyError:
        raise ValueError(f"{name} has no language {target_lang!r}") from None


def load_model(head: str, name: Name, config: Any, device: torch.device, dtype: torch.dtype, **options: Any) -> Any:
    """A stock model in eval mode, all of whose weights come from the checkpoint. `head` is "Model" or "ForCTC"."""
    cls: Any = TRANSFORMERS[config.model_type].classes(head)[0]
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    try:
        with _errors_only():
            # With kernels on, transformers fetches a GELU from the Hub for a model on a GPU, and fails offline.
            model, report = cls.from_pretrained(name, config=config, dtype=dtype, use_kernels=False, **options)
    except SafetensorError as error:
        raise ValueError(f"the weights of {name} are damaged: {error}") from error
    if misfits := sorted(key for key, *_ in report["mismatched_keys"]):
        raise ValueError(f"the weights of {name} do not fit its config, {misfits[0]} for one")
    # Only training reads this one, and many checkpoints leave it out.
    if missing := sorted(key for key in report["missing_keys"] if not key.endswith("masked_spec_embed")):
        if all(key.startswith("lm_head.") for key in missing):
            raise ValueError(f"{name} has no CTC head: it is not fine-tuned for speech recognition")
        raise ValueError(f"{name} lacks {len(missing)} of the weights of {type(model).__name__}, such as {missing[0]}")
    return model.to(device)


def load_processor(name: Name, target_lang: str | None, **hub: Any) -> Any:
    """By parts, because for a checkpoint with a language model `AutoProcessor` needs pyctcdecode."""
    language = {"target_lang": target_lang} if target_lang else {}
    feature_extractor = Wav2Vec2FeatureExtractor.from_pretrained(name, **hub)
    return Wav2Vec2Processor(feature_extractor, load_tokenizer(name, **language, **hub))


def load_own_lm(name: Name, target_lang: str | None, **hub: Any) -> LanguageModel | None:
    """A checkpoint's language model is for the language that it was saved in."""
    if target_lang and target_lang != getattr(load_tokenizer(name, **hub), "target_lang", None):
        return None
    return LanguageModel.find(name, **hub)


@contextmanager
def _errors_only() -> Iterator[None]:
    """Hold back transformers' report on the weights, which `load_model` reads itself."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
