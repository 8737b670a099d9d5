"""`Transcriber` on arrays, and loading checkpoints. Files, which need PyAV, are in `test_transcriber_files.py`."""

import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from transformers import (
    AutoConfig,
    AutoModelForCTC,
    BertConfig,
    Wav2Vec2FeatureExtractor,
    Wav2Vec2ForCTC,
    Wav2Vec2Model,
)

import w2v2_kernels as wk
from w2v2_kernels.integrations.families import MODEL_TYPES
from w2v2_kernels.transcribe import AudioError, sources

from .support.checkpoints import LABELS, numbered, save, stock_text, talkative_model
from .support.models import KINDS, TINY, device_map, noise, perturb, stock_model
from .support.spoken import add_lm, write_lm

WORDS = ["A", "BAD", "CAB", "FED", "HI", "JIG"]


class Decoder:
    """As `datasets` yields them."""

    def __init__(self, array, rate):
        self.fields = {"array": array, "sampling_rate": rate}

    def __getitem__(self, key):
        if self.fields[key] is None:
            raise RuntimeError("Could not receive frame")
        return self.fields[key]


@pytest.fixture
def transcriber(tmp_path, native):
    model = talkative_model()
    return wk.Transcriber(model.to(native.device), save(tmp_path, model))


def texts(transcripts):
    return [transcript.text for transcript in transcripts]


def load(folder, route, **options):
    return wk.Transcriber.from_pretrained(folder, route.device, torch.float32, **options)


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_each_clip_is_as_alone(native, tmp_path, kind, normalize):
    model = talkative_model(kind)
    processor = save(tmp_path, model, normalize=normalize)
    clips = [0.7 * clip + 0.3 for clip in noise(9000, 400, 16_000, 3000, 5000)]
    expected = [stock_text(model, processor, clip) for clip in clips]
    assert len(set(expected)) == len(clips)
    for batch_frames in (None, 40):
        assert texts(load(tmp_path, native, batch_frames=batch_frames)(clips)) == expected


def test_the_kernels_run_from_samples_to_text(triton_route, tmp_path):
    model = talkative_model(num_hidden_layers=1)
    processor = save(tmp_path, model)
    clips = noise(2000, 1100)
    assert texts(load(tmp_path, triton_route)(clips)) == [stock_text(model, processor, clip) for clip in clips]
    triton_route.assert_ran("_standardize", "_first_conv", "_attention", "_write_runs")


def test_int16_scale_does_not_overflow_half_precision(transcriber):
    transcriber.model.half()
    (clip,) = noise(4000)
    # Both are far above the floor on the variance, so they normalise to the same bits.
    assert transcriber(clip * 2**15).text == transcriber(clip * 2**8).text != ""


def test_arrays_in_every_form(transcriber):
    pcm = (3000 * torch.randn(4000)).short()
    clip = pcm / 2**15
    before = clip.clone()
    backwards = np.frombuffer(clip.flip(0).numpy().tobytes(), np.float32)[::-1]
    forms = [clip.double().numpy(), backwards, pcm, pcm.numpy(), clip.to(transcriber.model.device, copy=True)]
    expected = transcriber(clip)
    assert isinstance(expected, wk.Transcript)
    assert texts(transcriber(iter([*forms, clip.clone().requires_grad_()]))) == [expected.text] * 6
    assert torch.equal(clip, before)


def test_one_clip_in_every_form(transcriber, monkeypatch):
    monkeypatch.setitem(sys.modules, "w2v2_kernels.transcribe.files", None)  # None of these needs PyAV.
    left, right = (3000 * torch.randn(2, 4000)).short().numpy() // 2 * 2
    pcm, stereo = (left + right) // 2, np.stack([left, right])
    clip = (pcm / 2**15).astype(np.float32)
    row = {"array": clip, "sampling_rate": np.int64(16_000), "path": "missing.wav"}
    forms = [clip.tolist(), tuple(clip), pcm.tolist(), pcm.astype(">i2"), clip[None], clip[:, None], stereo, stereo.T]
    forms += [torch.from_numpy(stereo).to(transcriber.model.device), stereo.T / 2**15, row, {"audio": row, "id": 7}]
    forms += [{"raw": clip, "sampling_rate": 16_000}, Decoder(clip, 16_000), {"audio": Decoder(clip, 16_000)}]
    for form in forms:
        assert [piece.tolist() for piece in sources.recording(form, 0, 16_000).pieces] == [clip.tolist()]
    expected = transcriber(clip).text
    assert [transcriber(form).text for form in forms] == texts(transcriber(forms)) == [expected] * len(forms)


def test_many_clips_in_every_form(transcriber):
    clips = [clip.numpy() for clip in noise(3000, 2000)]

    class Dataset:
        __len__, __getitem__ = clips.__len__, clips.__getitem__

    def refilling():
        buffer = np.empty(3000, np.float32)
        for clip in clips:
            buffer[: len(clip)] = clip
            yield buffer[: len(clip)]

    expected = texts(map(transcriber, clips))
    for many in (tuple(clips), [clip.tolist() for clip in clips], np.array(clips, object), Dataset()):
        assert texts(transcriber(many)) == texts(transcriber.each(many)) == expected
    assert texts(transcriber(refilling())) == texts(transcriber.each(refilling())) == expected


def test_a_generator_may_refill_a_memory_map(transcriber, tmp_path):
    clips, buffer = noise(3000, 3000), np.memmap(tmp_path / "buffer", np.float32, "w+", shape=3000)
    refilled = (np.copyto(buffer, clip.numpy()) or buffer for clip in clips)
    assert texts(transcriber(refilled)) == texts(transcriber(clips))


def test_clips_with_no_frames_have_no_text(transcriber):
    clips = noise(0, 1, 399, 5000)
    assert texts(transcriber(clips)) == ["", "", "", transcriber(clips[3]).text]
    assert texts(transcriber(clips[:1])) == [""]
    assert transcriber([]) == []


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.zeros((3, 800), np.float32), r"expected .* not shape \(3, 800\): pass list\(array\) if the rows are clips"),
        (np.zeros(800, np.int64), "samples must be floating-point or int16, not int64"),
        ([0, 2**20], "samples must be floating-point or int16, not int64"),
        (0.5, "expected a path, an array or a dictionary with one, not float"),
        (np.float32(0.5), "expected a path, an array or a dictionary with one, not float32"),
        (torch.tensor([0.0] * 8000 + [torch.nan] + [0.0] * 800), "the audio holds NaN or infinity at 0.5 s"),
        ({"text": "HI"}, r"a dictionary needs .* and this has \['text'\]"),
        ({"audio": [{"array": np.zeros(800)}]}, "this is a batch of rows"),
        ({"array": np.zeros(800), "sampling_rate": 44.1}, "sampling_rate must be from 1000 to 768000"),
        (Decoder(None, None), "this Decoder gives no audio"),
        (torch.zeros(800).to_sparse(), "can't convert .*[Ss]parse"),
    ],
    ids=["batch", "dtype", "integers", "type", "scalar", "nan", "keys", "rows", "rate", "decoder", "sparse"],
)
def test_a_bad_clip_is_named_and_spares_the_others(transcriber, bad, cause):
    first, last = noise(3000, 4000)
    with pytest.raises(AudioError, match=f"^clip 1: {cause}"):
        transcriber([first, bad, last])
    before, error, after = transcriber.each([first, bad, last])
    assert isinstance(error, AudioError)
    assert texts([before, after]) == texts(transcriber([first, last]))


def test_overflow_is_not_blamed_on_the_audio(transcriber):
    torch.nn.init.constant_(transcriber.model.half().lm_head.bias, torch.inf)
    with pytest.raises(AudioError, match="the model gave NaN or infinity; try bfloat16"):
        transcriber(torch.randn(800))


@pytest.mark.parametrize(
    ("overrides", "seconds"),
    [({}, 0.02), ({"conv_stride": (5, 2, 2, 2, 2, 2, 1)}, 0.01), ({"add_adapter": True}, 0.16)],
    ids=["base", "stride", "adapter"],
)
def test_word_times_follow_the_models_frames(native, tmp_path, overrides, seconds):
    model = talkative_model(**overrides)
    model.lm_head.bias.data[0] = 1000
    save(tmp_path, model)
    frames = int(model._get_feat_extract_output_lengths(32_000))
    assert load(tmp_path, native)(torch.randn(32_000)).words == [wk.Word("A", 0, pytest.approx(frames * seconds), 1)]


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name != "wav2vec2"])
def test_other_families(native, tmp_path, model_type):
    model = perturb(AutoModelForCTC.from_config(AutoConfig.for_model(model_type, **TINY))).eval()
    model.lm_head.bias.data -= model(torch.randn(1, 16_000)).logits[0].mean(0).detach()
    processor, clips = save(tmp_path, model), noise(9000, 4000)
    expected = [stock_text(model, processor, clip) for clip in clips]
    assert all(expected)
    assert texts(load(tmp_path, native)(clips)) == expected


def test_defaults(tmp_path):
    save(tmp_path, talkative_model())
    model = wk.Transcriber.from_pretrained(tmp_path).model
    expected = ("cuda", torch.float16) if torch.cuda.is_available() else ("cpu", torch.float32)
    assert (model.device.type, model.dtype) == expected
    assert wk.Transcriber.from_pretrained(str(tmp_path), "cpu", "bfloat16").model.dtype == torch.bfloat16


def alone(transcriber, clip):
    """The logits of stock transformers."""
    values = Wav2Vec2FeatureExtractor()(clip.numpy(), sampling_rate=16_000, return_tensors="pt").input_values
    with torch.no_grad():
        return transcriber.model(values.to(transcriber.model.device)).logits


def test_a_checkpoint_with_a_language_model_uses_it_unless_told_not_to(native, tmp_path):
    model = talkative_model()
    processor = save(tmp_path, model)
    add_lm(tmp_path, LABELS, WORDS, beta=4.0)
    clips, transcriber = noise(5000, 100, 9000), load(tmp_path, native)
    decoder = wk.CTCDecoder(LABELS, 3, lm=tmp_path / "language_model" / "2gram.arpa")
    first, last = (decoder.beam(alone(transcriber, clip), beta=4)[0] for clip in clips[::2])
    found = transcriber(clips)
    assert texts(found) == [first.text, "", last.text]
    assert found[2].score == pytest.approx(last.score, abs=1e-3)
    for none in (False, None):
        assert load(tmp_path, native, lm=none)(clips[2]).text == stock_text(model, processor, clips[2]) != last.text


@pytest.mark.parametrize("options", [{"beam_width": 3}, {"hotwords": ["bad", "AH"]}, {"hotwords": "AH"}], ids=str)
def test_a_beam_or_hotwords_turn_the_search_on(native, tmp_path, options):
    save(tmp_path, talkative_model())
    transcriber, (clip,) = load(tmp_path, native, **options), noise(9000)
    (expected,) = transcriber.decoder.beam(alone(transcriber, clip), **options)
    found = transcriber(clip)
    assert (found.text, found.score) == (expected.text, pytest.approx(expected.score, abs=1e-3))


def test_history_is_pruned_only_late_in_a_clip(native, tmp_path, monkeypatch):
    save(tmp_path, talkative_model())
    transcriber, (clip,) = load(tmp_path, native, beam_width=50), noise(32_000)
    logits, scores = alone(transcriber, clip), []
    for start in (1000, 20):
        monkeypatch.setattr("w2v2_kernels.transcribe.decoding.FULL_HISTORY_FRAMES", start)
        scores.append(transcriber(clip).score)
    whole, late = (
        transcriber.decoder.beam(logits, None, 50, prune_history=on, prune_history_from=20) for on in (False, True)
    )
    assert scores == pytest.approx([whole[0].score, late[0].score], abs=1e-3)
    assert abs(scores[0] - scores[1]) > 0.01


def test_another_language_model_replaces_the_checkpoints(native, tmp_path):
    save(tmp_path, talkative_model())
    (add_lm(tmp_path, LABELS, WORDS) / "2gram.arpa").write_text("damaged")
    with pytest.raises(ValueError, match=r"2gram\.arpa: line 1.*lm=False"):
        load(tmp_path, native)
    other = write_lm(tmp_path / "other.arpa", ["HI"])
    for lm in (other, str(other), wk.LanguageModel(other)):
        assert load(tmp_path, native, lm=lm).decoder.lm.path == other


def test_the_search_spares_the_other_clips_of_a_bad_one(native, tmp_path):
    model = talkative_model()
    transcriber = wk.Transcriber(model.to(native.device), save(tmp_path, model), hotwords=iter(["AH"]))
    (clip,) = noise(4000)
    error, after = transcriber.each([clip * torch.nan, clip])
    assert (str(error), after.text) == ("clip 0: the audio holds NaN or infinity at 0.0 s", transcriber(clip).text)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"beam_width": 0}, "beam_width"),
        ({"lm": ""}, "lm must be"),
        ({"window": 0}, "window must be from 0.16 to 3600"),
        ({"window": float("nan")}, "window must be"),
        ({"target_lang": "fra"}, "has no language adapters"),
    ],
)
def test_bad_options_are_refused_before_any_audio(native, tmp_path, options, cause):
    save(tmp_path, talkative_model())
    with pytest.raises(ValueError, match=cause):
        load(tmp_path, native, **options)


@pytest.mark.parametrize(
    ("options", "cause"), [({"window": 4000}, "window must be"), ({"target_lang": "xyz"}, "has no language 'xyz'")]
)
def test_some_are_refused_before_the_weights_load(tmp_path, options, cause):
    save(
        tmp_path, talkative_model("layer", adapter_attn_dim=8), vocabulary={"eng": numbered(LABELS)}, target_lang="eng"
    )
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ValueError, match=cause):
        wk.Transcriber.from_pretrained(tmp_path, "cpu", **options)


def test_an_mms_language(native, tmp_path):
    languages = {"eng": numbered(LABELS), "ell": numbered([*"δλ|", "<pad>", *"πω"])}
    model = talkative_model("layer", adapter_attn_dim=8)
    processor = save(tmp_path, model, vocabulary=languages, target_lang="eng")
    greek = talkative_model("layer", adapter_attn_dim=8, vocab_size=6)
    save_file(greek._get_adapters(), tmp_path / "adapter.ell.safetensors")
    save_file(model._get_adapters(), tmp_path / "adapter.eng.safetensors")
    model.config.name_or_path = str(tmp_path)
    model.load_adapter("ell")
    processor.tokenizer.set_target_lang("ell")
    (clip,) = noise(5000)
    add_lm(tmp_path, LABELS, WORDS)  # It is for the language that the checkpoint was saved in.
    assert load(tmp_path, native, target_lang="ell")(clip).text == stock_text(model, processor, clip)
    assert load(tmp_path, native, target_lang="eng").decoder.lm.order == 2


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: stock_model(cls=Wav2Vec2Model).save_pretrained(folder), "has no CTC head"),
        (lambda folder: BertConfig().save_pretrained(folder), "is a bert model, not one of wav2vec2, "),
        (lambda folder: stock_model(num_hidden_layers=3).config.save_pretrained(folder), "lacks 16 of the weights"),
        (lambda folder: stock_model(vocab_size=9).config.save_pretrained(folder), "do not fit its config"),
        (lambda folder: stock_model(vocab_size=9).save_pretrained(folder), "the logits have 9 tokens"),
        (lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"), "are damaged"),
        (lambda folder: (folder / "vocab.json").unlink(), "no usable tokenizer"),
    ],
    ids=["no-head", "bert", "layers", "shapes", "vocabulary", "damaged", "no-tokenizer"],
)
def test_a_checkpoint_that_would_give_random_text_is_refused(tmp_path, spoil, cause):
    save(tmp_path, talkative_model())
    spoil(tmp_path)
    with pytest.raises(ValueError, match=cause):
        wk.Transcriber.from_pretrained(tmp_path, "cpu")


def test_the_constructor_takes_only_a_ctc_model(tmp_path):
    model = talkative_model()
    processor = save(tmp_path, model)
    with pytest.raises(TypeError, match="not a Wav2Vec2Model"):
        wk.Transcriber(model.wav2vec2, processor)


def test_a_model_that_is_being_trained_runs_in_eval_mode_and_is_handed_back(transcriber):
    (clip,) = noise(9000)
    expected = transcriber(clip).text
    transcriber.model.train()
    assert texts(transcriber.each(clip)) == [expected]
    assert all(module.training for module in transcriber.model.modules())


class Mirrored(Wav2Vec2ForCTC):
    def forward(self, input_values):
        output = super().forward(input_values)
        output.logits = output.logits.flip(1)
        return output


@pytest.mark.parametrize("cls", [Mirrored, Wav2Vec2ForCTC], ids=["its own forward", "offloaded"])
def test_models_that_cannot_run_packed(native, tmp_path, cls):
    stock, clips = talkative_model(cls=cls), noise(9000, 4000, 10)
    processor = save(tmp_path, stock)
    placing = device_map(native, None if cls is Mirrored else "wav2vec2")
    model = cls.from_pretrained(tmp_path, use_kernels=False, device_map=placing, offload_folder=tmp_path / "offload")
    expected = [stock_text(stock, processor, clip) for clip in clips[:2]]
    assert texts(wk.Transcriber(model, processor)(clips)) == [*expected, ""]


def test_aligning_one_recording_or_many(transcriber):
    clips, said = noise(9000, 5000), ["Bad, cab!", "hi"]
    expected = [
        transcriber.decoder.align(alone(transcriber, clip), None, [text])[0]
        for clip, text in zip(clips, said, strict=True)
    ]
    found = [*transcriber.align(iter(clips), iter(said)), transcriber.align(clips[0], said[0])]
    assert [word.text for word in found[0].words] == ["Bad,", "cab!"]
    for ours, theirs in zip(found, [*expected, expected[0]], strict=True):
        assert [word[:3] for word in ours.words] == [word[:3] for word in theirs.words]


def test_a_failed_alignment_raises_for_one_and_is_marked_among_many(transcriber):
    (clip,) = noise(2000)
    with pytest.raises(AudioError, match=r"^clip 0: the text is too long"):
        transcriber.align(clip, "bad " * 9)
    long, broken, wrong, good = transcriber.align([clip, clip * torch.nan, None, clip], ["bad " * 9, "a", "b", "hi"])
    assert long.error.startswith("clip 0: the text is too long")
    assert broken.error.startswith("clip 1: the audio holds NaN")
    assert (wrong.text, wrong.words, wrong.error[:16]) == ("b", [], "clip 2: expected")
    assert (good.error, len(good.words)) == (None, 1)


def test_recordings_and_texts_must_pair_up(transcriber):
    clips = noise(2000, 2000)
    for audio, said in ((clips, ["a"]), (iter(clips), ["a"]), (iter(clips), ["a"] * 3)):
        with pytest.raises(ValueError, match=f"there are {len(said)} texts for"):
            transcriber.align(audio, said)
    for audio, said in ((clips, "ab"), (clips[0], ["a"]), (clips, ["a", None])):
        with pytest.raises(TypeError, match="string"):
            transcriber.align(audio, said)
