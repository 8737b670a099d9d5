"""torchaudio's `Wav2Vec2Model`."""

import copy

import pytest
import torch
from transformers import Wav2Vec2ForCTC

import w2v2_kernels as wk
from w2v2_kernels.transcribe.sources import read_file

from .support.models import assert_parity, assert_stock, backends, both_precisions, noise, pad, perturb, swapped
from .support.spying import packed_runs
from .support.training import assert_trains_as_stock

models = pytest.importorskip("torchaudio.models")

KINDS = pytest.mark.parametrize("kind", ["group", "layer", "wavlm"])
LENGTHS = 4000, 1300, 6500


def tiny(kind, dropout=0.0):
    settings = {
        "extractor_mode": "group_norm" if kind == "group" else "layer_norm",
        "extractor_conv_layer_config": [(16, 10, 5), *[(16, 3, 2)] * 4, *[(16, 2, 2)] * 2],
        "extractor_conv_bias": kind != "group",
        "encoder_layer_norm_first": kind != "group",
        "encoder_embed_dim": 32,
        "encoder_pos_conv_kernel": 16,
        "encoder_pos_conv_groups": 2,
        "encoder_num_layers": 2,
        "encoder_num_heads": 2,
        "encoder_ff_interm_features": 48,
        "aux_num_out": 12,
    } | {f"encoder_{name}dropout": dropout for name in ("", "projection_", "attention_", "ff_interm_")}
    if kind == "wavlm":
        model = models.wavlm_model(**settings, encoder_layer_drop=0, encoder_num_buckets=8, encoder_max_distance=6)
    else:
        model = models.wav2vec2_model(**settings, encoder_layer_drop=0)
    return perturb(model).eval()


def padded(clips, device="cpu"):
    rows, mask = pad(clips)
    return rows.to(device), mask.sum(1).to(device)


def assert_as_alone(rows, counts, stock, clips, run=lambda model, clip: model(clip)[0]):
    same, exact = both_precisions(stock, lambda m, to, at: [run(m, clip[None].to(at, to))[0] for clip in clips])
    assert counts.tolist() == [len(clip) for clip in exact]
    assert_parity([row[:count] for row, count in zip(rows, counts, strict=True)], same, exact)


@KINDS
def test_forward_and_extract_features(kind, native):
    stock, clips = tiny(kind), noise(*LENGTHS)
    model, (rows, lengths) = swapped(stock, native), padded(clips, native.device)
    with torch.no_grad(), packed_runs() as runs:
        logits, counts = model(rows, lengths.int())
        states, same_counts = model.extract_features(rows, lengths, num_layers=1)
        assert model(rows[2:])[1] is None and len(model.extract_features(rows[2:])[0]) == 2
    assert len(runs) == 7 and counts.dtype == torch.int32 and "stock" not in backends(model).values()
    assert_as_alone(logits, counts, stock, clips)
    assert (logits[1, 3:].softmax(1)[:, 0] == 1).all()
    assert len(states) == 1 and not states[0][1, 3:].any()
    assert_as_alone(states[0], same_counts, stock, clips, lambda model, clip: model.extract_features(clip)[0][0])


@KINDS
def test_gradients(kind, native):
    stock = tiny(kind).train()

    def ours(model, batch):
        logits, counts = model(*padded(batch, native.device))
        return sum(row[:count].sin().sum() for row, count in zip(logits, counts, strict=True))

    def theirs(model, batch):
        return sum(model(clip[None].to(model.aux.weight))[0].sin().sum() for clip in batch)

    assert_trains_as_stock(swapped(stock, native), stock, ours, theirs, [noise(*LENGTHS) for _ in range(12)])


@pytest.mark.parametrize(
    ("kind", "hooked"),
    [
        *(("group", name) for name in ("feature_extractor", "encoder", "encoder.transformer", "aux")),
        *((kind, f"encoder.transformer.layers.{index}") for kind in ("group", "wavlm") for index in (0, 1)),
    ],
)
def test_hooks_fire_and_clips_stay_as_alone(kind, hooked, native):
    stock, clips, calls = tiny(kind), noise(*LENGTHS), []
    model = swapped(stock, native)
    model.get_submodule(hooked).register_forward_hook(lambda *_: calls.append(1))
    with torch.no_grad():
        assert_as_alone(*model(*padded(clips, native.device)), stock, clips)
        assert calls == [1]
        states, counts = model.extract_features(*padded(clips, native.device))
    assert_as_alone(states[1], counts, stock, clips, lambda model, clip: model.extract_features(clip)[0][1])


def test_a_hooked_wavlm_hides_padding_or_refuses_it(native):
    stock, clips = tiny("wavlm"), noise(*LENGTHS)
    del stock.encoder.transformer.layers[0]  # As layerdrop may, and the bias with it.
    model = swapped(stock, native)
    model.encoder.transformer.layers[0].register_forward_hook(lambda *_: None)
    assert_as_alone(*model(*padded(clips, native.device)), stock, clips)
    model.encoder.register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="takes no padding"):
        model(*padded(clips, native.device))


def test_dropout_copies_revert_and_refusals(native):
    model, (rows, lengths) = swapped(tiny("group", dropout=0.3), native), padded(noise(*LENGTHS), native.device)
    assert torch.equal(model(rows, lengths)[0], model(rows, lengths)[0])
    twin = copy.deepcopy(model).train()
    assert twin.extract_features.__self__ is twin
    assert not torch.equal(twin(rows, lengths)[0], twin(rows, lengths)[0])
    with pytest.raises(ValueError, match="do not fit audio"):
        model(rows, lengths + 1)
    with pytest.raises(ValueError, match="num_layers"):
        model.extract_features(rows, lengths, 3)
    with pytest.raises(ValueError, match="swapped whole"):
        wk.apply(model, "attention")
    assert_stock(wk.revert(model))
    assert "extract_features" not in vars(model) and set(backends(model).values()) == {"stock"}


@pytest.mark.slow
def test_real_weights_imported_from_transformers(data, native):
    source = Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h", use_kernels=False)
    stock = models.wav2vec2.utils.import_huggingface_model(source).eval()
    files = sorted((data / "speech").glob("*.flac"), key=lambda file: file.stat().st_size)
    clips = [read_file(file, 16_000) for file in (files[0], files[30], files[10])]
    model = swapped(stock, native)
    with torch.no_grad(), packed_runs() as runs:
        logits, counts = model(*padded(clips, native.device))
        states, _ = model.extract_features(*padded(clips, native.device), num_layers=3)
    assert len(runs) == 15
    assert_as_alone(logits, counts, stock, clips)
    assert_as_alone(states[2], counts, stock, clips, lambda model, clip: model.extract_features(clip, None, 3)[0][2])
