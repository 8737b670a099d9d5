"""`Wav2Vec2Model`, its five heads and its adapters: each row as the clip alone, and nothing in the padding."""

import pytest
import torch
import transformers
from transformers import Wav2Vec2Model

from .support.models import (
    KINDS,
    assert_as_alone,
    assert_parity,
    both_precisions,
    call,
    noise,
    pad,
    stock_model,
    swapped,
)

kinds = pytest.mark.parametrize("kind", KINDS)
weighted = pytest.mark.parametrize("use_weighted_layer_sum", [False, True])
FRAMES = (28, 19)
LENGTHS = (9100, 6200)


def alone(stock, clips, run, device):
    """`run(model, index, row)` for each clip, in float32 and float64."""
    return both_precisions(
        stock, lambda m, dtype, at: [run(m, i, clip.to(at, dtype)[None]) for i, clip in enumerate(clips)], device=device
    )


@kinds
def test_base_model(native, kind):
    stock, clips = stock_model(kind, Wav2Vec2Model), noise(*LENGTHS)
    output = call(swapped(stock, native), clips)
    assert type(output) is type(stock(clips[0][None])) and list(output) == ["last_hidden_state", "extract_features"]
    for name, rows in output.items():
        assert rows.shape[:2] == (2, FRAMES[0]) and not rows[1, FRAMES[1] :].any()
        assert_as_alone(rows, stock, clips, lambda output, name=name: output[name])


@pytest.mark.parametrize("kwargs", [{}, {"output_hidden_states": True}], ids=["packed head", "stock head"])
def test_padded_logits_are_a_confident_blank(native, kwargs):
    stock, clips = stock_model(), noise(*LENGTHS)
    logits = call(swapped(stock, native), clips, **kwargs).logits
    assert_as_alone(logits, stock, clips)
    assert (logits[1, FRAMES[1] :].softmax(-1)[:, stock.config.pad_token_id] == 1).all()


def test_ctc_loss_is_the_sum_over_clips_alone(native):
    stock, clips = stock_model(ctc_loss_reduction="sum"), noise(*LENGTHS)
    # One number is too few to measure an error on: stock's can be zero by chance.
    draws = torch.randint(4, 12, (12, 2, 4), device=native.device)
    draws[:, 1, 2:] = -100
    model = swapped(stock, native)
    losses = torch.stack([call(model, clips, labels=labels).loss for labels in draws])

    def each_draw(reference, index, row):
        return torch.stack([reference(row, labels=labels[index, None]).loss for labels in draws])

    assert_parity(losses, *map(sum, alone(stock, clips, each_draw, native.device)))


@kinds
@pytest.mark.parametrize("kernel", [3, 5])
def test_output_adapter_does_not_read_past_a_clip(native, kind, kernel):
    stock = stock_model(kind, add_adapter=True, output_hidden_size=24, num_adapter_layers=2, adapter_kernel_size=kernel)
    clips = noise(9100, 6200, 5500, 0)
    logits = call(swapped(stock, native), clips).logits
    assert_as_alone(logits[:3], stock, clips[:3])
    real = (logits.softmax(-1)[..., stock.config.pad_token_id] < 1).sum(1).tolist()
    assert real == [stock(clip[None]).logits.shape[1] for clip in clips[:3]] + [0]


@weighted
def test_sequence_classification(native, use_weighted_layer_sum):
    cls = transformers.Wav2Vec2ForSequenceClassification
    stock, clips = stock_model(cls=cls, use_weighted_layer_sum=use_weighted_layer_sum, num_labels=9), noise(*LENGTHS)
    output = call(swapped(stock, native), clips)
    assert output.hidden_states is None
    assert_as_alone(output.logits, stock, clips)


@weighted
def test_frame_classification_averages_its_loss_over_real_frames(native, use_weighted_layer_sum):
    cls = transformers.Wav2Vec2ForAudioFrameClassification
    stock, clips = stock_model(cls=cls, use_weighted_layer_sum=use_weighted_layer_sum, num_labels=3), noise(*LENGTHS)
    labels = torch.eye(3)[torch.randint(3, (2, FRAMES[0]))].to(native.device)
    output = call(swapped(stock, native), clips, labels=labels)
    assert_as_alone(output.logits, stock, clips)
    assert not output.logits[1, FRAMES[1] :].any()

    def share(model, index, row):
        return model(row, labels=labels[index, : FRAMES[index]]).loss * FRAMES[index] / sum(FRAMES)

    assert_parity(output.loss, *map(sum, alone(stock, clips, share, native.device)))


@pytest.mark.parametrize("adapter", [False, True])
def test_x_vector_pools_only_its_own_frames(native, adapter):
    cls = transformers.Wav2Vec2ForXVector
    stock = stock_model(cls=cls, tdnn_dim=(16,) * 5, xvector_output_dim=24, add_adapter=adapter, num_adapter_layers=1)
    model, clips = swapped(stock, native), noise(19_100, 13_200)
    assert_as_alone(call(model, clips).embeddings, stock, clips, lambda output: output.embeddings)
    with pytest.raises(ValueError, match=r"clip 1 has \d frames, and an x-vector needs more than 14"):
        call(model, noise(19_100, 2000))


def pre_training_model():
    sizes = {"num_codevectors_per_group": 6, "codevector_dim": 8, "proj_codevector_dim": 8}
    return stock_model(cls=transformers.Wav2Vec2ForPreTraining, **sizes)


def test_pre_training_with_a_time_mask_and_negatives(native):
    stock, clips = pre_training_model(), noise(*LENGTHS)
    masked = torch.zeros(2, FRAMES[0], dtype=torch.bool, device=native.device)
    masked[:, 3:12] = True
    negatives = torch.randint(3, 12, (2, FRAMES[0], 4), device=native.device)
    flat = negatives + FRAMES[0] * torch.arange(2, device=native.device)[:, None, None]
    output = call(swapped(stock, native), clips, mask_time_indices=masked, sampled_negative_indices=flat)

    def run(model, index, row):
        frames = (index, None, slice(FRAMES[index]))
        return model(row, mask_time_indices=masked[frames], sampled_negative_indices=negatives[frames])

    same, exact = alone(stock, clips, run, native.device)
    assert_parity(output.contrastive_loss, *(sum(one.contrastive_loss for one in side) for side in (same, exact)))
    for name in ("projected_states", "projected_quantized_states"):
        found = [row[None, :frames] for row, frames in zip(output[name], FRAMES, strict=True)]
        assert_parity(found, [one[name] for one in same], [one[name] for one in exact])
        assert not output[name][1, FRAMES[1] :].any()


def test_pre_training_perplexity_leaves_out_padding(native):
    stock, clips = pre_training_model(), noise(6200)
    output = call(swapped(stock, native), clips, width=20_000)
    assert_as_alone(output.projected_states, stock, clips)
    torch.testing.assert_close(output.codevector_perplexity.cpu(), stock(clips[0][None]).codevector_perplexity)


def test_heads_take_half_precision_masks(native):
    model = swapped(stock_model(cls=transformers.Wav2Vec2ForSequenceClassification), native)
    clips = noise(*LENGTHS)
    rows, mask = pad(clips)
    with torch.no_grad():
        assert model(rows.to(native.device), mask.to(native.device, torch.bfloat16)).logits.equal(call(model, clips)[0])
