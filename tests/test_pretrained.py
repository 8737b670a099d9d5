"""Folders and Hub repositories that are laid out for `Wav2Vec2ProcessorWithLM`."""

import gzip
import json
import shutil

import pytest
import torch
from huggingface_hub import constants

import w2v2_kernels as wk

from .support import hub as local_hub
from .support.checkpoints import LABELS, save, talkative_model
from .support.spoken import LETTERS, add_lm, frames, say, write_lm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

WORDS = ["A", "BAD", "CAB"]
MISHEARD = say(LETTERS, "A BAD CAB", heard="A BAT KAB")


def corrects(decoder):
    return decoder.beam(MISHEARD)[0].text == "A BAD CAB"


@pytest.fixture
def own(tmp_path):
    return add_lm(tmp_path, LETTERS, WORDS, alpha=0.25, score_boundary=False)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """It has a plain checkpoint, one with a language model, and a language model with its alphabet."""
    for name in ("plain", "fused"):
        save(tmp_path / "user" / name, talkative_model())
    add_lm(tmp_path / "user/fused", LABELS, WORDS)
    add_lm(tmp_path / "user/lm", LETTERS, WORDS, alpha=0.25)
    with local_hub.serving(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture(params=["HF_HUB_OFFLINE", "local_files_only"])
def go_offline(request, hub, monkeypatch):
    """Returns the options that go with it. From then on the Hub must hear nothing."""

    def go():
        hub.requests.clear()
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", request.param == "HF_HUB_OFFLINE")
        return {"local_files_only": True} if request.param == "local_files_only" else {}

    yield go
    assert not hub.requests


def test_a_folder_gives_labels_weights_and_unigrams(tmp_path, own):
    (own / "unigrams.txt").write_text("a\nbad\ncab\n")
    decoder = wk.CTCDecoder.from_pretrained(tmp_path, frame_seconds=1)
    assert decoder.lm.weights == {"alpha": 0.25, "beta": 1.5, "unk_score_offset": -10, "lm_score_boundary": False}
    assert decoder.beam(MISHEARD)[0].words[1][:3] == ("BAD", 4, 9)
    (own / "unigrams.txt").write_text("A\n")
    assert wk.LanguageModel.from_pretrained(str(tmp_path)).listed.sum() == 1


def test_each_way_to_name_a_model(tmp_path, own):
    elsewhere = shutil.copytree(own, tmp_path / "elsewhere")
    for lm in (tmp_path, str(own), elsewhere):
        assert wk.CTCDecoder(LETTERS, lm=lm).lm.weights["alpha"] == 0.25
    assert wk.CTCDecoder(LETTERS, lm=own / "2gram.arpa").lm.weights == {}
    assert wk.CTCDecoder.from_pretrained(tmp_path, lm=elsewhere).lm.path.parent == elsewhere
    assert wk.CTCDecoder.from_pretrained(tmp_path, lm=False).lm is wk.CTCDecoder(LETTERS, lm=False).lm is None


def gzipped(own):
    (own / "2gram.ARPA.GZ").write_bytes(gzip.compress((own / "2gram.arpa").read_bytes()))
    (own / "2gram.arpa").unlink()


def linked(own):
    (own / "2gram.arpa").symlink_to((own / "2gram.arpa").rename(own.parent / "0123abcd"))


def with_a_bom(own):
    for file in (own / "attrs.json", own / "unigrams.txt", own.parent / "alphabet.json"):
        file.write_text(file.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")


@pytest.mark.parametrize(
    "change",
    [
        gzipped,
        linked,
        with_a_bom,
        pytest.param(lambda own: (own / "unigrams.txt").write_text(""), id="no unigrams"),
        pytest.param(lambda own: [(own / name).unlink() for name in ("attrs.json", "unigrams.txt")], id="bare"),
        pytest.param(lambda own: (own / "attrs.json").write_text('{"alpha": 1}'), id="one weight"),
        pytest.param(lambda own: [(own / name).touch() for name in ("._2gram.arpa", "README.md")], id="litter"),
    ],
)
def test_folders_as_people_have_them(tmp_path, own, change):
    change(own)
    assert corrects(wk.CTCDecoder.from_pretrained(tmp_path))
    assert corrects(wk.CTCDecoder(LETTERS, lm=own))


@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("language_model/5gram.bin", "", r"one ARPA file or KenLM binary, not \['2gram.arpa', '5gram.bin'\]"),
        ("language_model/2gram.arpa", "version https://git-lfs.github.com/spec/v1\n", r"2gram\.arpa.*Git LFS.*--no-lm"),
        ("language_model/attrs.json", '{"alpha": 0,5}', r"attrs\.json: .*line 1"),
        ("language_model/attrs.json", '{"alpha": "0.5"}', r"attrs\.json: alpha cannot be '0.5'"),
        ("language_model/attrs.json", '{"aplha": 0.5}', r"attrs\.json: 'aplha' is none of alpha"),
        ("language_model/attrs.json", "[0.5]", r"attrs\.json: must be a JSON object"),
        ("language_model/unigrams.txt", "DOG", "none of the unigrams"),
        ("alphabet.json", '["", "A"]', r'alphabet\.json is not a JSON object with "labels"'),
        ("alphabet.json", '{"labels": ["<pad>", "A"]}', r'alphabet\.json: .*the blank is ""'),
        ("alphabet.json", '{"labels": ["", 1]}', r"alphabet\.json: .*list of strings"),
    ],
)
def test_a_bad_file_is_named(tmp_path, own, file, text, cause):
    (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=cause):
        wk.CTCDecoder.from_pretrained(tmp_path)


@pytest.mark.parametrize("lose", [shutil.rmtree, lambda own: (own / "2gram.arpa").unlink()], ids=["folder", "file"])
def test_a_checkpoint_that_has_lost_its_model_says_so(tmp_path, own, lose):
    lose(own)
    with pytest.warns(UserWarning, match="was saved with a language model, but it cannot be found"):
        assert wk.CTCDecoder.from_pretrained(tmp_path).lm is None
    with pytest.raises(ValueError, match="has no language model"):
        wk.CTCDecoder(LETTERS, lm=tmp_path)


def test_without_an_alphabet_the_tokenizer_serves_and_weights_are_no_language_model(tmp_path):
    save(tmp_path, talkative_model(), do_lower_case=True)
    (tmp_path / "pytorch_model.bin").touch()
    logits = frames(LABELS, "B", "A", {"D": 0.4, "E": 0.6})
    assert wk.CTCDecoder.from_pretrained(tmp_path).beam(logits)[0].text == "bae"
    add_lm(tmp_path, LABELS, WORDS)
    (tmp_path / "alphabet.json").unlink()
    assert wk.CTCDecoder.from_pretrained(tmp_path).beam(logits)[0].text == "bad"


def test_an_alphabet_of_subwords(tmp_path, own):
    labels = ["▁⁇▁", "▁a", "▁b", "▁c", "ad", "ab", "", "<s>", "</s>"]
    (tmp_path / "alphabet.json").write_text(json.dumps({"labels": labels, "is_bpe": True}))
    logits = frames(labels[:7], "▁a", "", {"▁b": 0.4, "▁c": 0.6}, "ad", "▁⁇▁", "ab")
    assert wk.CTCDecoder.from_pretrained(tmp_path).beam(logits)[0].text == "a bad ⁇ ab"


def test_a_repository_gives_its_decoder_and_no_weights_are_fetched(hub):
    assert corrects(wk.CTCDecoder.from_pretrained("user/lm"))
    assert wk.CTCDecoder(LETTERS, lm="user/lm").lm.weights["alpha"] == 0.25
    assert wk.CTCDecoder.from_pretrained("user/fused", revision=local_hub.COMMIT).lm.order == 2
    assert wk.CTCDecoder.from_pretrained("user/plain").lm is None
    assert not [path for path in hub.requests if path.endswith("safetensors")]


def test_a_model_that_is_not_wanted_is_not_fetched(hub):
    assert wk.Transcriber.from_pretrained("user/fused", lm=False).decoder.lm is None
    assert not [path for path in hub.requests if "language_model" in path]


def test_names_that_lead_to_no_model(hub, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="user/plain has no language model"):
        wk.CTCDecoder(LETTERS, lm="user/plain")
    with pytest.raises(OSError, match="user/absent"):
        wk.CTCDecoder(LETTERS, lm="user/absent")
    hub.requests.clear()
    monkeypatch.chdir(tmp_path)
    for missing in ("absent", "absent/lm.arpa", "user/absent", str(tmp_path / "absent"), tmp_path / "absent"):
        with pytest.raises(FileNotFoundError, match="absent"):
            wk.CTCDecoder(LETTERS, lm=missing)
    assert not hub.requests


@pytest.mark.parametrize(
    ("name", "lm", "fused"), [("user/plain", True, False), ("user/fused", True, True), ("user/plain", "user/lm", True)]
)
def test_what_loaded_once_loads_offline(tmp_path, go_offline, name, lm, fused):
    options, clip = {"lm": lm, "cache_dir": tmp_path / "elsewhere"}, torch.randn(8000)
    online = wk.Transcriber.from_pretrained(name, **options)
    assert not (tmp_path / "cache").exists()
    offline = wk.Transcriber.from_pretrained(name, **options, **go_offline())
    assert (offline.decoder.lm is not None, offline(clip)) == (fused, online(clip))


def test_offline_with_a_cache_that_was_never_asked_for_a_language_model(go_offline):
    for name in ("user/plain", "user/fused"):
        wk.Transcriber.from_pretrained(name, lm=False)
    options = go_offline()
    assert wk.Transcriber.from_pretrained("user/plain", **options).decoder.lm is None
    assert wk.CTCDecoder.from_pretrained("user/plain", **options).lm is None
    with pytest.warns(UserWarning, match="user/fused was saved with a language model"):
        assert wk.Transcriber.from_pretrained("user/fused", **options).decoder.lm is None


def test_the_checkpoints_revision_is_not_asked_of_another_repository(hub):
    assert wk.CTCDecoder.from_pretrained("user/plain", "user/lm", revision=local_hub.COMMIT).lm.order == 2
    assert "/user/lm/resolve/main/language_model/attrs.json" in hub.requests


def test_a_local_file_serves_a_checkpoint_from_the_hub(hub, tmp_path):
    file = write_lm(tmp_path / "mine.arpa", WORDS)
    assert wk.CTCDecoder.from_pretrained("user/lm", file).lm.path == file
    assert not [path for path in hub.requests if "language_model" in path]
