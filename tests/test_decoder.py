"""`CTCDecoder.greedy`: from runs of tokens to text and words."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import Wav2Vec2CTCTokenizer, Wav2Vec2PhonemeCTCTokenizer

import w2v2_kernels as wk
from w2v2_kernels.ctc import Word

from .support.checkpoints import numbered

LETTERS = ["<pad>", "<s>", "</s>", "<unk>", "|", *"ETAONIHSRDLUMWCFGYPBVK'XJQZ"]


def spell(labels, *frames):
    """One clip whose frames are sure of these labels."""
    return 20 * torch.eye(len(labels))[[labels.index(label) for label in frames]][None]


def text(decoder, *batch):
    (transcript,) = decoder.greedy(*batch)
    return transcript.text


@pytest.fixture
def make_tokenizer(tmp_path):
    def make(vocabulary, cls=Wav2Vec2CTCTokenizer, **options):
        (tmp_path / "vocab.json").write_text(json.dumps(vocabulary))
        return cls(str(tmp_path / "vocab.json"), **options)

    return make


def assert_as_batch_decode(tokenizer, tokens):
    logits = torch.randn(8, 100, tokens).repeat_interleave(torch.randint(1, 3, (100,)), 1)
    found = wk.CTCDecoder.from_tokenizer(tokenizer).greedy(logits)
    assert [transcript.text for transcript in found] == tokenizer.batch_decode(logits.argmax(2))


def test_a_blank_separates_repeats(route):
    logits = spell(LETTERS, "L", "<pad>", "L", "|", "A").to(route.device)
    assert text(wk.CTCDecoder(LETTERS), logits) == "LL A"


def test_a_likelier_blank_gives_nothing(route):
    logits = torch.tensor([[[0.55, 0.45]] * 2], device=route.device).log()
    (transcript,) = wk.CTCDecoder(["_", "a"]).greedy(logits)
    assert (transcript.text, transcript.words, transcript.confidence) == ("", [], 0)


def test_padding_is_as_the_trimmed_row(route):
    labels = ["A", "B", "[PAD]"]
    decoder, logits = wk.CTCDecoder(labels, blank=2), spell(labels, "B", "B", "A", "A").to(route.device)
    trimmed = decoder.greedy(logits[:, :2])
    assert trimmed[0].text == "B"
    assert decoder.greedy(logits, [2]) == trimmed
    logits[:, 2:] = -100
    assert decoder.greedy(logits) == trimmed


@pytest.mark.parametrize("size", [3, 40, 10_000])
@pytest.mark.parametrize("place", ["first", "middle", "last"])
def test_the_blank_can_be_anywhere(native, size, place):
    labels = ["é", "語", *map(str, range(size - 3))]
    blank = {"first": 0, "middle": size // 2, "last": size - 1}[place]
    labels.insert(blank, "[PAD]")
    logits = torch.zeros(1, 5, size)
    logits[0, range(5), [labels.index(label) for label in ("語", "語", "[PAD]", "語", "é")]] = 1
    assert text(wk.CTCDecoder(labels, blank), logits.to(native.device)) == "語語é"


@pytest.mark.parametrize(
    "frames",
    [
        ("▁un", "do", "▁it"),
        ("un", "do", "▁", "it"),
        ("un", "##do", "it"),
        ("un", "do", " ", "it"),
        ("un", "do", "|", "it"),
    ],
    ids="".join,
)
def test_subwords(frames):
    labels = ["<pad>", *frames]
    (transcript,) = wk.CTCDecoder(labels).greedy(spell(labels, *frames))
    assert transcript.text == "undo it"
    last = 0.02 * len(frames)
    assert [word[:3] for word in transcript.words] == [("undo", 0, 0.04), ("it", pytest.approx(last - 0.02), last)]


def test_words_have_times_and_confidence(route):
    labels = ["_", "|", "a", "b"]
    frames = [("|", 0.9), ("a", 0.5), ("a", 0.8), ("_", 0.4), ("b", 0.7), ("_", 0.9), ("|", 0.3), ("b", 0.6)]
    probabilities = [[sure if label == best else (1 - sure) / 3 for label in labels] for best, sure in frames]
    logits = torch.tensor([probabilities[::-1], probabilities], device=route.device).log()
    transcript = wk.CTCDecoder(labels, frame_seconds=0.1).greedy(logits)[1]
    assert transcript.words == [Word("ab", 0.1, 0.5, pytest.approx(0.7)), Word("b", 0.7, 0.8, pytest.approx(0.6))]
    assert transcript.confidence == pytest.approx(0.65)
    assert str(transcript) == "ab b"


def test_word_times_are_the_tokenizers(make_tokenizer):
    tokenizer = make_tokenizer(numbered(LETTERS[:8]))
    logits = torch.randn(1, 300, 8)
    offsets = tokenizer.decode(logits[0].argmax(1), output_word_offsets=True).word_offsets
    (transcript,) = wk.CTCDecoder.from_tokenizer(tokenizer, frame_seconds=1).greedy(logits)
    assert [word[:3] for word in transcript.words] == [(o["word"], o["start_offset"], o["end_offset"]) for o in offsets]


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        (LETTERS, {}),
        (LETTERS, {"do_lower_case": True}),
        (["<pad>", "|", "Σ", "Δ"], {"do_lower_case": True}),
        (["a", "|", "ch", "[UNK]", "[PAD]"], {"pad_token": "[PAD]", "unk_token": "[UNK]"}),
        (["<pad>", "a", "|", "_"], {"word_delimiter_token": "_"}),
        (["<pad>", "a", " "], {}),
        (["<pad>", "a", "|"], {"replace_word_delimiter_char": ""}),
        (["<pad>", "s", "|", "'", "."], {"clean_up_tokenization_spaces": True}),
    ],
)
def test_text_is_the_tokenizers(make_tokenizer, labels, options):
    assert_as_batch_decode(make_tokenizer(numbered(labels), **options), len(labels))


def test_each_language_of_a_nested_vocabulary(make_tokenizer):
    languages = {"big": ["a", "b", *LETTERS, "ch", "sh"], "small": [*LETTERS[:5], "ñ", "ll"]}
    tokenizer = make_tokenizer({name: numbered(labels) for name, labels in languages.items()}, target_lang="big")
    for name, labels in languages.items():
        tokenizer.set_target_lang(name)
        assert_as_batch_decode(tokenizer, len(labels))


@pytest.mark.parametrize("delimiter", [None, "|"])
def test_phonemes(make_tokenizer, delimiter):
    labels = ["<pad>", "|", "tʃ", "ə", "n"]
    options = {"do_phonemize": False, "word_delimiter_token": delimiter}
    assert_as_batch_decode(make_tokenizer(numbered(labels), Wav2Vec2PhonemeCTCTokenizer, **options), len(labels))


def test_only_special_tokens_may_lack_logits():
    logits = spell(LETTERS, "O", "K")
    assert text(wk.CTCDecoder([*LETTERS, "<mask>", "[SEP]"]), logits) == "OK"
    with pytest.raises(ValueError, match=r"32 tokens.*34"):
        wk.CTCDecoder([*LETTERS, "É", "Ñ"]).greedy(logits)
    with pytest.raises(ValueError, match=r"32 tokens.*30"):
        wk.CTCDecoder(LETTERS[:30]).greedy(logits)


def test_nan_names_its_clip(native):
    logits = torch.randn(3, 9, 32, device=native.device)
    logits[1, 4, 7] = torch.nan
    with pytest.raises(ValueError, match="clip 1 are NaN"):
        wk.CTCDecoder(LETTERS).greedy(logits)


def test_bad_labels():
    with pytest.raises(ValueError, match="the blank is token 2"):
        wk.CTCDecoder(["a", "b"], blank=2)
    with pytest.raises(TypeError, match="in the order of the logits"):
        wk.CTCDecoder({"b": 1, "a": 0})


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_numpy(dtype):
    logits = spell(LETTERS, "O", "N").numpy().astype(dtype)
    logits.flags.writeable = False
    assert text(wk.CTCDecoder(LETTERS), logits) == "ON"
    assert text(wk.CTCDecoder(LETTERS), logits[:, ::-1], np.array([1])) == "N"


def test_transcripts_pickle(make_tokenizer):
    tokenizer = make_tokenizer(numbered(LETTERS), do_lower_case=True, clean_up_tokenization_spaces=True)
    transcripts = wk.CTCDecoder.from_tokenizer(tokenizer).greedy(torch.randn(2, 50, 32))
    assert pickle.loads(pickle.dumps(transcripts)) == transcripts


def test_decoding_needs_no_transformers():
    script = (
        "import sys; sys.modules['transformers'] = None; import torch, w2v2_kernels as wk;"
        "print(*wk.CTCDecoder('_ab').greedy(torch.eye(3)[None]))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "ab\n"
