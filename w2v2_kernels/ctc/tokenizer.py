"""Loading a transformers tokenizer, and reading it by its attributes alone."""

from collections.abc import Callable
from functools import partial
from typing import Any

from .pretrained import Name
from .vocabulary import WORD_START


def load_tokenizer(name: Name, **options: Any) -> Any:
    from transformers import AutoTokenizer

    try:
        # A phoneme tokenizer needs phonemizer only to encode.
        return AutoTokenizer.from_pretrained(name, trust_remote_code=False, do_phonemize=False, **options)
    except TypeError as error:
        # This is how transformers fails to open a vocabulary that it did not find.
        raise ValueError(f"{name} has no usable tokenizer: is its vocab.json missing?") from error


def describe(tokenizer: Any) -> dict[str, Any]:
    """The arguments with which `CTCDecoder` writes the text that `tokenizer.batch_decode` would."""
    tokenizer = getattr(tokenizer, "tokenizer", tokenizer)
    # In a multilingual tokenizer `get_vocab` mixes languages, and `convert_ids_to_tokens` does not.
    labels = tokenizer.convert_ids_to_tokens(list(range(max(tokenizer.get_vocab().values()) + 1)))
    if tokenizer.pad_token not in labels:
        raise ValueError(f"{type(tokenizer).__name__} has no pad token to serve as the CTC blank")
    blank = labels.index(tokenizer.pad_token)
    spare = set(tokenizer.all_special_tokens)
    if getattr(tokenizer, "target_lang", None):
        # Tokens of the languages that were set before stay on, past the end of this one's.
        spare.update(set(labels[tokenizer.vocab_size :]) - set(labels[: tokenizer.vocab_size]))

    delimiter = getattr(tokenizer, "_word_delimiter_token", None)
    delimiter = None if delimiter is None else str(delimiter)
    if hasattr(tokenizer, "do_phonemize"):
        spelled = {label: "" if label == delimiter else WORD_START + label for label in labels}
    else:
        spelled = {delimiter: getattr(tokenizer, "replace_word_delimiter_char", " ")}

    steps: list[Callable[[str], str]] = [str.lower] if getattr(tokenizer, "do_lower_case", False) else []
    if tokenizer.clean_up_tokenization_spaces:
        steps.append(tokenizer.clean_up_tokenization)
    return {
        "labels": [spelled.get(label, label) for label in labels],
        "blank": blank,
        "word_delimiter": " ",
        "spare": {spelled.get(label, label) for label in spare},
        "tidy": partial(_in_turn, steps) if steps else None,
    }


def _in_turn(steps: list[Callable[[str], str]], text: str) -> str:
    for step in steps:
        text = step(text)
    return text
