"""The scripts in examples/, as users run them."""

import csv
import json
import shutil

import pytest
import torch
from accelerate.state import AcceleratorState
from transformers import AutoProcessor, Wav2Vec2CTCTokenizer, Wav2Vec2ForCTC

import w2v2_kernels as wk
from bench.workloads import CHECKPOINT
from examples import finetune_ctc, own_encoder

from .support.models import assert_stock, stock_model
from .support.spying import packed_runs
from .support.torchrun import ROOT, torchrun

SAMPLE = ROOT / "w2v2_kernels" / "sample.flac"
TEXTS = ["ខ្ញុំ ស្រឡាញ់ អ្នក", "नमस्ते दुनिया", '"well, she said', 'a "b" , c', "ẹ́ 日本"]
INDEX = "".join(f"clip.{number}\t{text}\n" for number, text in enumerate(TEXTS))


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture
def corpus(tmp_path):
    for number in range(len(TEXTS)):
        shutil.copy(SAMPLE, tmp_path / f"clip.{number}.flac")
    return tmp_path


def read(corpus, index):
    (corpus / "index.tsv").write_bytes(index if isinstance(index, bytes) else index.encode())
    return finetune_ctc.read_index(corpus / "index.tsv", corpus)


def history(folder, name):
    return [
        entry[name] for entry in json.loads((folder / "trainer_state.json").read_text())["log_history"] if name in entry
    ]


@pytest.mark.parametrize(
    "index",
    [
        INDEX,
        "\ufeff" + INDEX.replace("\n", "\r\n"),
        "\n" + INDEX.replace("\n", "\n\t\t\n \n").rstrip(),
        INDEX.replace("\t", "\t\t"),
        INDEX.replace("\t", "  \t ").replace("clip", " clip").replace(" c\n", "\xa0 c\t\n"),
        INDEX.replace("\t", ".flac\t"),
        INDEX.replace('"well, she said', '"""well, she said"').replace('a "b" , c', '"a ""b"" , c"'),
        INDEX.replace("\u1eb9", "e\u0323"),
    ],
    ids=["clean", "windows", "blank rows", "middle column", "padded", "extensions", "spreadsheet", "decomposed"],
)
def test_an_index_as_people_save_it(corpus, index):
    expected = [(corpus / f"clip.{number}.flac", text) for number, text in enumerate(TEXTS)]
    assert [(row.path, row.text) for row in read(corpus, index)] == expected


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (b"gone\ttext", "no audio file named 'gone'"),
        (b"clip.0 text", "expected a file name"),
        (b"clip.0\t", "expected a file name"),
        (b"clip.0\tspeaker\ttext", "expected a file name"),
        (b"clip.0\tcaf\xe9", "not valid UTF-8"),
        (b"index.tsv\ttext", "audio"),
    ],
)
def test_a_bad_row_is_named(corpus, row, message):
    with pytest.raises(SystemExit, match=f"index.tsv, line 7: .*{message}"):
        rows = read(corpus, INDEX.encode() + b"\n" + row)
        list(finetune_ctc.Clips(rows, finetune_ctc.make_processor(rows).tokenizer))


def test_the_saved_vocabulary_spells_every_text_and_ends_with_the_blank(corpus):
    finetune_ctc.make_processor(read(corpus, INDEX)).tokenizer.save_pretrained(corpus / "saved")
    tokenizer = Wav2Vec2CTCTokenizer.from_pretrained(corpus / "saved")
    assert tokenizer.convert_ids_to_tokens(len(tokenizer) - 1) == tokenizer.pad_token == "[PAD]"
    assert tokenizer.batch_decode(tokenizer(TEXTS).input_ids, group_tokens=False) == TEXTS


def test_a_head_of_the_same_size_is_replaced(corpus):
    tokenizer = finetune_ctc.make_processor(read(corpus, INDEX)).tokenizer
    (old := stock_model(vocab_size=len(tokenizer), mask_time_prob=0.0)).save_pretrained(corpus / "old")
    new = finetune_ctc.make_model(corpus / "old", tokenizer)
    kept = {name for name, weight in old.state_dict().items() if torch.equal(weight, new.state_dict()[name])}
    assert old.state_dict().keys() - kept == {"lm_head.weight", "lm_head.bias"}
    embedding = new.wav2vec2.masked_spec_embed
    assert embedding.min() >= 0 and embedding.max() < 1 and embedding.std() > 0.1


@pytest.mark.slow
def test_fine_tuning_under_torchrun(corpus):
    read(corpus, INDEX)
    stock_model("layer", layerdrop=0.5).save_pretrained(corpus / "start")
    options = ["--model", corpus / "start", "--epochs=4", "--batch-size=1", "--learning-rate=3e-3"]
    torchrun(finetune_ctc.__file__, corpus, corpus / "index.tsv", corpus / "out", *options)
    losses = history(corpus / "out", "loss")
    assert len(history(corpus / "out", "eval_wer")) == 5 and losses[-1] < losses[0]
    assert max(history(corpus / "out", "step")) == 8  # The ranks share four clips.
    assert isinstance(wk.Transcriber.from_pretrained(corpus / "out")(SAMPLE).text, str)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="with several GPUs the example asks for torchrun")
def test_fine_tuning_the_real_checkpoint(data, tmp_path):
    with open(data / "speech" / "manifest.tsv", newline="") as file:
        rows = sorted(
            csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE), key=lambda row: float(row["seconds"])
        )
    index, out = tmp_path / "line_index.tsv", tmp_path / "out"
    index.write_text("".join(f"{row['file'].removesuffix('.flac')}\t\t{row['text'].lower()}\n" for row in rows[:5]))
    with packed_runs() as runs:
        finetune_ctc.main([*map(str, (data / "speech", index, out)), "--model", CHECKPOINT, "--epochs=4"])
    assert runs.count(True) > 4 * 12 and runs.count(False) == 5 * 12
    losses = history(out, "loss")
    assert len(history(out, "eval_wer")) == 5 and losses[-1] < 0.95 * losses[0]

    model, loading = Wav2Vec2ForCTC.from_pretrained(out, use_kernels=False, output_loading_info=True)
    processor = AutoProcessor.from_pretrained(out)
    assert_stock(model)
    assert not any(loading.values())
    assert model.config.pad_token_id == processor.tokenizer.pad_token_id == model.config.vocab_size - 1

    def loss_of(row):
        audio = finetune_ctc.read_file(data / "speech" / row["file"], 16_000).numpy()
        batch = processor(audio=audio, text=row["text"].lower(), sampling_rate=16_000, return_tensors="pt")
        with torch.no_grad():
            return model(**batch).loss.item()

    # One of these was held out. On a GPU, it was evaluated under autocast.
    last = pytest.approx(history(out, "eval_loss")[-1], rel=2e-2 if torch.cuda.is_available() else 1e-4)
    assert last in map(loss_of, rows[:5])
    shutil.rmtree(out)  # A gigabyte and a half.


@pytest.mark.slow
def test_own_encoder_learns_its_language(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["own_encoder.py", "--steps", "80"])
    own_encoder.main()
    assert int(capsys.readouterr().out.splitlines()[-1].split()[0]) >= 45
