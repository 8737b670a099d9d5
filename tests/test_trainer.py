"""`Trainer` and accelerate, which wrap a model's `forward` as we do."""

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from transformers import Trainer, TrainerCallback, TrainingArguments, Wav2Vec2ForCTC

import w2v2_kernels as wk

from .support.models import assert_as_alone, assert_stock, backends, call, noise, pad, stock_model
from .support.spying import packed_runs
from .support.training import STEADY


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


STEPS, EVERY = 100, 25
CURVE = {"rtol": 1e-3, "atol": 0}
"""Rounding grows from step to step. One other layer dropped, or one other frame masked, is far past this."""


def melodies(count):
    """A tone of two frames for each label."""
    time, random = torch.arange(640), torch.Generator().manual_seed(count)
    for clip in range(count):
        labels = 4 + torch.randperm(4, generator=random).repeat(2)[: 3 + clip % 4]
        samples = torch.sin(0.3 * (labels[:, None] - 3) * time).flatten()
        yield {"input_values": samples + 0.1 * torch.randn(samples.shape, generator=random), "labels": labels}


def collate(clips):
    rows, mask = pad([clip["input_values"] for clip in clips], fill=0.0)
    labels = torch.nn.utils.rnn.pad_sequence([clip["labels"] for clip in clips], True, -100)
    return {"input_values": rows, "attention_mask": mask, "labels": labels}


class Reseed(TrainerCallback):
    """Stock transformers 5.17 draws for layerdrop in an evaluation too, which later releases and we do not."""

    def on_evaluate(self, args, state, control, **kwargs):
        torch.manual_seed(state.global_step)


@pytest.fixture(scope="module", autouse=True)
def _one_thread():
    """Threads only wait for each other on so small a model."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def fine_tune(model, folder, resume=None):
    """The loss of each step, and that of each evaluation."""
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        learning_rate=2e-3,
        per_device_train_batch_size=3,
        gradient_checkpointing=True,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=EVERY,
        save_steps=EVERY,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model.freeze_feature_encoder()
    trainer = Trainer(model, arguments, collate, list(melodies(24)), list(melodies(4)), callbacks=[Reseed])
    trainer.train(resume)
    history = trainer.state.log_history
    return [torch.tensor([entry[name] for entry in history if name in entry]) for name in ("loss", "eval_loss")]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    """A saved model, and stock's curves from it."""
    torch.manual_seed(0)
    random = {"layerdrop": 0.2, "mask_time_prob": 0.1, "mask_time_length": 1, "mask_time_min_masks": 1}
    model, folder = stock_model("layer", ctc_loss_reduction="mean", **STEADY | random), tmp_path_factory.mktemp("start")
    model.save_pretrained(folder)
    curves = fine_tune(model, tmp_path_factory.mktemp("stock"))
    assert_stock(model)
    return folder, curves


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing` is deprecated")
@pytest.mark.parametrize("way", ["apply", "use_kernels"])
def test_a_hundred_steps_follow_stocks_curve_and_resume(start, way, tmp_path):
    def load():
        model = Wav2Vec2ForCTC.from_pretrained(folder, use_kernels=way == "use_kernels")
        return wk.apply(model) if way == "apply" else model

    folder, expected = start
    wk.register()
    with packed_runs() as runs:
        losses, evaluations = curves = fine_tune(model := load(), tmp_path)
    torch.testing.assert_close(curves, expected, **CURVE)
    assert len(losses) == STEPS and losses[-10:].mean() < losses[:10].mean() / 2 and evaluations[-1] < evaluations[0]
    # Each of two layers runs twice in a step unless it is dropped, and once in an evaluation.
    assert 3 * STEPS < runs.count(True) < 4 * STEPS and runs.count(False) == 2 * STEPS // EVERY

    saved, loading = Wav2Vec2ForCTC.from_pretrained(
        tmp_path / f"checkpoint-{STEPS}", use_kernels=False, output_loading_info=True
    )
    assert not any(loading.values())
    clips = [clip["input_values"] for clip in melodies(3)]
    assert_as_alone(call(model.eval(), clips).logits, saved, clips)

    with packed_runs() as runs:
        resumed = fine_tune(load(), tmp_path / "resumed", str(tmp_path / f"checkpoint-{STEPS - EVERY}"))
    torch.testing.assert_close(resumed, curves, **CURVE)
    assert 0 < runs.count(True) <= 4 * EVERY
