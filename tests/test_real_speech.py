"""The real checkpoint on real speech, in shuffled, masked batches."""

import pytest
import torch
from transformers import AutoTokenizer, Wav2Vec2ForCTC

import w2v2_kernels as wk
from bench.workloads import CHECKPOINT
from w2v2_kernels.parity import relative_error

from .support import speech
from .support.models import assert_as_alone, assert_stock, call, swapped

pytestmark = pytest.mark.slow


@pytest.fixture
def stock():
    return Wav2Vec2ForCTC.from_pretrained(CHECKPOINT, use_kernels=False)


def test_every_clip_gets_the_text_it_gets_alone(data):
    texts, tokenizer = speech.stock_texts(data), AutoTokenizer.from_pretrained(CHECKPOINT)
    decoder, logits = wk.CTCDecoder.from_tokenizer(tokenizer), speech.logits(data)[1]
    assert len(texts) == 96
    assert {name: tokenizer.decode(clip.argmax(1).tolist()) for name, clip in logits.items()} == texts
    assert {name: decoder.greedy(clip[None])[0].text for name, clip in logits.items()} == texts


def test_clips_of_all_lengths_get_the_logits_they_get_alone(native, data, stock):
    clips, logits = speech.clips(data), speech.logits(data)[1]
    assert_stock(stock.to(native.device))
    for name in sorted(clips, key=lambda name: len(clips[name]))[:: -1 if native.triton else -12]:
        with torch.no_grad():
            alone = stock(clips[name][None].to(native.device)).logits[0]
        assert relative_error(torch.from_numpy(logits[name]), alone) < 1e-4, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_tolerance_rule(native, data, stock, dtype):
    names = sorted(clips := speech.clips(data), key=lambda name: len(clips[name]))[:48:6]
    batch = [clips[name] for name in names]
    logits = call(swapped(stock, native, dtype), batch).logits
    assert_as_alone(logits, stock, batch, dtype=dtype)
    if dtype == torch.float32:
        texts = AutoTokenizer.from_pretrained(CHECKPOINT).batch_decode(logits.argmax(-1))
        assert texts == [speech.stock_texts(data)[name] for name in names]
