"""`Trainer` and accelerate, which wrap a model's `forward` as we do."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainingArguments, Wav2Vec2ForCTC

import w2v2_kernels as wk

from .support.models import backends, call, noise, pad, stock_model


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def watch_precision(model):
    seen = set()
    model.lm_head.register_forward_hook(lambda _, args, logits: seen.add(logits.dtype))
    return seen


def assert_packed(model):
    """NaN padding is harmless, and comes out as a blank."""
    logits = call(model.eval(), noise(4000, 1000)).logits
    assert logits.isfinite().all() and (logits[1, 2:].softmax(-1)[:, model.config.pad_token_id] == 1).all()


@pytest.mark.parametrize("way", ["apply", "use_kernels"])
def test_trainer_keeps_its_mixed_precision(way, tmp_path):
    stock_model(mask_time_prob=0.0).save_pretrained(tmp_path)
    wk.register()
    model = Wav2Vec2ForCTC.from_pretrained(tmp_path, use_kernels=way == "use_kernels")
    seen = watch_precision(wk.apply(model) if way == "apply" else model)
    rows, mask = pad(noise(4000, 3000))
    data = [{"input_values": x, "attention_mask": m, "labels": [1, 2]} for x, m in zip(rows, mask, strict=True)]
    arguments = TrainingArguments(tmp_path, bf16=True, use_cpu=True, max_steps=2, report_to=[], disable_tqdm=True)
    trainer = Trainer(model, arguments, train_dataset=data, eval_dataset=data)
    assert trainer.train().training_loss > 0 and trainer.evaluate()["eval_loss"] > 0
    assert seen == {torch.bfloat16}
    assert backends(model)["feature_encoder"] == "pytorch"
    assert_packed(model)
    assert_packed(trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False))


def test_apply_and_revert_after_accelerate_has_wrapped_the_model():
    model = Accelerator(mixed_precision="bf16", cpu=True).prepare(stock_model())
    seen, wrapper = watch_precision(model), model.forward
    assert_packed(wk.apply(model))
    assert seen == {torch.bfloat16} and wk.revert(model).forward is wrapper
