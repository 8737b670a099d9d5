"""The real checkpoint on real speech, in shuffled, masked batches."""

import random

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


def test_every_clip_gets_the_text_and_logits_it_gets_alone(native, data, stock):
    clips, texts = speech.clips(data), speech.stock_texts(data)
    names = random.Random(0).sample(list(clips), len(clips))
    assert len(names) == 96
    model, tokenizer = swapped(stock, native), AutoTokenizer.from_pretrained(CHECKPOINT)
    assert_stock(stock.to(native.device))
    for start in range(0, len(names), 16):
        batch = names[start : start + 16]
        logits = call(model, [clips[name] for name in batch]).logits
        expected = [texts[name] for name in batch]
        assert tokenizer.batch_decode(logits.argmax(-1)) == expected
        assert [one.text for one in wk.CTCDecoder.from_tokenizer(tokenizer).greedy(logits)] == expected
        for name, row in zip(batch, logits, strict=True):
            with torch.no_grad():
                alone = stock(clips[name][None].to(native.device)).logits[0]
            assert relative_error(row[: len(alone)], alone) < 1e-4, name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_tolerance_rule(native, data, stock, dtype):
    clips = sorted(speech.clips(data).values(), key=len)[:48:6]
    assert_as_alone(call(swapped(stock, native, dtype), clips).logits, stock, clips, dtype=dtype)
