"""A decoder from a 100 MB ARPA file, beside KenLM's model alone. Each load has a process of its own, for its memory."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np

from . import records

WORDS, TOKENS, ORDER = 200_000, 1_030_000, 4
ROUNDS = 5

# What to import, how to load `path`, and how to score `sentence`.
SIDES = {
    "ours": (
        "import string, w2v2_kernels.ctc as wk",
        "wk.CTCDecoder(['', ' ', *string.ascii_lowercase], lm=path)",
        "ids = {word: n for n, word in enumerate(model.lm.words)}\n"
        "scores = model.lm.ngrams.score([ids[word] for word in sentence.split()], True, True)",
    ),
    "kenlm": ("import kenlm", "kenlm.Model(path)", "scores = [row[0] for row in model.full_scores(sentence)]"),
}
PROGRAM = """
import json, re, sys, time
from pathlib import Path
{}

def megabytes(field):
    return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6

path, sentence = sys.argv[1:]
Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
before, start = megabytes("VmRSS"), time.perf_counter()
model = {}
ms, peak_mb = 1e3 * (time.perf_counter() - start), megabytes("VmHWM") - before
{}
print(json.dumps(dict(ms=ms, peak_mb=peak_mb, scores=scores)))
"""


def write_arpa(path):
    """Every n-gram of a text of Zipfian words, with random weights. Returns a sentence that is partly from the text."""
    rng = np.random.default_rng(0)
    spellings = {}
    while len(spellings) < WORDS:  # Frequent words are short.
        length = rng.integers(2, 4 + len(spellings).bit_length() // 2)
        spellings[rng.integers(ord("a"), ord("z") + 1, length, dtype=np.uint8).tobytes().decode()] = None
    words = np.array([*spellings, "<unk>", "<s>", "</s>"], dtype=object)
    frequency = 1 / np.arange(1, WORDS + 1)
    text = rng.choice(WORDS, TOKENS, p=frequency / frequency.sum())

    sections = [rng.permutation(len(words))[:, None]]
    for n in range(2, ORDER + 1):
        ngrams = np.unique(np.lib.stride_tricks.sliding_window_view(text, n)[:, ::-1], axis=0)
        sections.append(ngrams[:, ::-1])  # Sorted by their last words, as lmplz writes them.
    with open(path, "w") as file:
        file.write("\\data\\\n" + "".join(f"ngram {rows.shape[1]}={len(rows)}\n" for rows in sections))
        for rows in sections:
            file.write(f"\n\\{rows.shape[1]}-grams:\n")
            form = "{:.7g}\t{}\t{:.7g}\n" if rows.shape[1] < ORDER else "{:.7g}\t{}\n"
            probabilities, backoffs = rng.uniform(-6, 0, len(rows)), rng.uniform(-1, 0, len(rows))
            file.writelines(map(form.format, probabilities, map(" ".join, words[rows]), backoffs))
        file.write("\n\\end\\\n")
    return " ".join(words[np.concatenate([text[:500], text[:1000:2]])])


def load(side, path, sentence):
    command = [sys.executable, "-c", PROGRAM.format(*SIDES[side]), path, sentence]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_loading(tmp_path, benchmark):
    path = tmp_path / "model.arpa"
    sentence = write_arpa(path)
    megabytes = path.stat().st_size / 1e6
    runs = {side: [] for side in SIDES}

    def play():
        for side in SIDES:
            runs[side].append(load(side, path, sentence))

    # The fixture only sets the rounds. Its own times include starting Python.
    benchmark.pedantic(play, rounds=ROUNDS)
    path.unlink()
    error = float(np.abs(np.subtract(runs["ours"][0]["scores"], runs["kenlm"][0]["scores"])).max())
    assert error <= 1e-4
    if benchmark.disabled:
        return
    ms, peak_mb = (
        {side: statistics.median(run[key] for run in runs[side]) for side in SIDES} for key in ("ms", "peak_mb")
    )
    record = {
        "ms": ms,
        "ratio": {"kenlm": ms["kenlm"] / ms["ours"]},
        "parity": {"ours": error},
        "rounds": ROUNDS,
        "peak_mb": peak_mb,
    }
    benchmark.extra_info.update(record)
    records.save("lm.load", f"{ORDER}-gram ARPA, {megabytes:.0f} MB", record)
