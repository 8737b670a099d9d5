"""Fine-tune a Wav2Vec2 model to transcribe a new language. It also needs accelerate and jiwer.

    python finetune_ctc.py wavs/ line_index.tsv my-model/
    torchrun --nproc-per-node 2 finetune_ctc.py wavs/ line_index.tsv my-model/

Each row of the TSV is a file name, a tab and the transcript. Case and punctuation are learnt as they are written.
"""

import argparse
import json
import random
import re
import tempfile
import unicodedata
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jiwer
import numpy as np
import torch
import transformers

import w2v2_kernels
from w2v2_kernels.transcribe.sources import read_file

RATE = 16_000
SUFFIXES = ("", ".wav", ".flac", ".mp3", ".ogg", ".opus", ".m4a")
RENAMED = hasattr(transformers.TrainingArguments, "activation_checkpointing")
CHECKPOINTING = "activation_checkpointing" if RENAMED else "gradient_checkpointing"


class Row(NamedTuple):
    place: str
    path: Path
    text: str


def read_index(index: Path, folder: Path) -> list[Row]:
    rows = []
    for number, line in enumerate(index.read_text("utf-8-sig", errors="replace").split("\n"), 1):
        place = f"{index}, line {number}"
        if "\ufffd" in line:
            raise SystemExit(f"{place}: this is not valid UTF-8")
        # A spreadsheet quotes whole cells. Any other quote is text, which a CSV reader would run on from.
        cells = [cell.strip() for cell in line.split("\t")]
        cells = [cell[1:-1].replace('""', '"') if re.fullmatch(r'"([^"]|"")*"', cell) else cell for cell in cells]
        if not (cells := [cell.strip() for cell in cells if cell.strip()]):
            continue
        if len(cells) != 2:
            raise SystemExit(f"{place}: expected a file name, a tab and a transcript, not {line!r}")
        name, text = cells
        if not (paths := [path for suffix in SUFFIXES if (path := folder / (name + suffix)).is_file()]):
            raise SystemExit(f"{place}: {folder} has no audio file named {name!r}")
        rows.append(Row(place, paths[0], " ".join(unicodedata.normalize("NFC", text).split())))
    if len(rows) < 2:
        raise SystemExit(f"{index}: training and evaluation need at least one row each")
    return rows


def make_processor(rows: list[Row]) -> Any:
    """One token for each character, with "|" for the space, and the blank last."""
    tokens = [*sorted({character for row in rows for character in row.text} - {" ", "|"}), "|", "[UNK]", "[PAD]"]
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "vocab.json")).write_text(json.dumps({token: n for n, token in enumerate(tokens)}))
        tokenizer = transformers.Wav2Vec2CTCTokenizer(file, None, None, unk_token="[UNK]", pad_token="[PAD]")
    extractor = transformers.Wav2Vec2FeatureExtractor(sampling_rate=RATE, return_attention_mask=True)
    return transformers.Wav2Vec2Processor(extractor, tokenizer)


def make_model(checkpoint: str, tokenizer: Any) -> Any:
    model, loading = transformers.Wav2Vec2ForCTC.from_pretrained(
        checkpoint,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        ignore_mismatched_sizes=True,
        mask_time_prob=0.05,
        ctc_loss_reduction="mean",
        ctc_zero_infinity=True,
        output_loading_info=True,
    )
    if "wav2vec2.masked_spec_embed" in loading["missing_keys"]:
        torch.nn.init.uniform_(model.wav2vec2.masked_spec_embed)  # transformers 5.17 leaves it uninitialised.
    model.lm_head.reset_parameters()  # A head of the right size would be kept, though its tokens are others.
    model.freeze_feature_encoder()
    return w2v2_kernels.apply(model)  # The only line that a stock script lacks.


class Clips(torch.utils.data.Dataset):
    """Audio is decoded when it is asked for, so a corpus need not fit in memory."""

    def __init__(self, rows: list[Row], tokenizer: Any) -> None:
        self.rows, self.tokenizer = rows, tokenizer

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        place, path, text = self.rows[index]
        try:
            return {"input_values": read_file(path, RATE).numpy(), "labels": self.tokenizer(text).input_ids}
        except (OSError, ValueError) as error:
            raise SystemExit(f"{place}: {path}: {error}") from None


def collate(extractor: Any, clips: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    batch = extractor([clip["input_values"] for clip in clips], sampling_rate=RATE, padding=True, return_tensors="pt")
    labels = [torch.tensor(clip["labels"]) for clip in clips]
    return {**batch, "labels": torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=-100)}


def word_error_rate(tokenizer: Any, output: Any) -> dict[str, float]:
    heard, said = (np.where(ids < 0, tokenizer.pad_token_id, ids) for ids in (output.predictions, output.label_ids))
    return {"wer": jiwer.wer(tokenizer.batch_decode(said, group_tokens=False), tokenizer.batch_decode(heard))}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("audio", type=Path, help="the folder of audio files")
    parser.add_argument("index", type=Path, help="the TSV of file names and transcripts, with no header")
    parser.add_argument("output", help="the folder to save the model and its processor in")
    parser.add_argument("--model", default="facebook/wav2vec2-xls-r-300m", help="default: %(default)s")
    parser.add_argument("--epochs", type=float, default=30, help="default: %(default)s")
    parser.add_argument("--batch-size", type=int, default=18, help="clips for each device; default: %(default)s")
    parser.add_argument("--learning-rate", type=float, default=3e-4, help="default: %(default)s")
    options = parser.parse_args(argv)

    rows = read_index(options.index, options.audio)
    random.Random(0).shuffle(rows)
    held_out = max(1, len(rows) // 10)
    processor = make_processor(rows)
    gpu = torch.cuda.is_available()
    bf16 = gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    arguments = transformers.TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        learning_rate=options.learning_rate,
        warmup_steps=0.1,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        train_sampling_strategy="group_by_length",
        **{CHECKPOINTING: True},
        ddp_find_unused_parameters=True,  # Layerdrop leaves layers out.
        use_cpu=not gpu,
        bf16=bf16,
        fp16=gpu and not bf16,
        dataloader_num_workers=2 if gpu else 0,
        eval_on_start=True,
        eval_strategy="epoch",
        logging_strategy="epoch",
        save_strategy="epoch",
        save_total_limit=1,
    )
    if arguments.n_gpu > 1:
        raise SystemExit("start this with torchrun to use several GPUs, or choose one with CUDA_VISIBLE_DEVICES")
    transformers.set_seed(arguments.seed)
    trainer = transformers.Trainer(
        make_model(options.model, processor.tokenizer),
        arguments,
        train_dataset=Clips(rows[held_out:], processor.tokenizer),
        eval_dataset=Clips(rows[:held_out], processor.tokenizer),
        processing_class=processor,
        data_collator=partial(collate, processor.feature_extractor),
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        compute_metrics=partial(word_error_rate, processor.tokenizer),
    )
    trainer.train()
    trainer.save_model()
    trainer.save_state()
    trainer.accelerator.end_training()


if __name__ == "__main__":
    main()
