"""Reading ARPA files and KenLM binaries."""

import bz2
import functools
import gc
import gzip
import itertools
import math
import random
import re
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from w2v2_kernels.ctc import _native, ngram_files

from .support import arpa

FIXTURES = Path(__file__).parent / "fixtures"
BINARIES = sorted(path.name for path in FIXTURES.glob("*.bin"))
# Lengths on both sides of the eight bytes that are scanned at once, and characters that are spaces only to Unicode.
WORDS = ["a", "seven..", "eight...", "nine.....", "sixteen.........", "sixteen........!", "-1.5", "\\x", "é", "猫"]
WORDS += ["no\xa0break", "wide\u3000space", "tab\vform\f"]
TINY = """\\data\\
ngram 1=5
ngram 2=3

\\1-grams:
-2.0\t<unk>
-99\t<s>\t-0.5
-1.0\t</s>
-0.75\tcat\t-0.25
-1.25\tsat\t0.125

\\2-grams:
-0.5\t<s> cat
-0.25\tcat sat
-0.125\tsat </s>

\\end\\
"""


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "model"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return ngram_files.read(path)

    return read


@pytest.fixture
def refusal(read, tmp_path):
    """The message for a bad file, after its name."""

    def refusal(content):
        with pytest.raises(ValueError, match=rf"^{re.escape(str(tmp_path / 'model'))}: (line|byte) \d+: ") as caught:
            read(content)
        return str(caught.value).removeprefix(f"{tmp_path / 'model'}: ")

    return refusal


def words_of(loaded):
    return loaded.words.decode().split("\n")[:-1]


def ids_of(loaded):
    return {word: index for index, word in reversed(list(enumerate(words_of(loaded))))}


def scores(loaded, sentence, bos=True, eos=True):
    ids = ids_of(loaded)
    return loaded.score([ids.get(word, 0) for word in sentence.split()], bos, eos)


def sentences(ngrams):
    """Each n-gram alone, and followed by another so that it is backed off from."""
    rng = random.Random(0)
    return [*ngrams, *((*ngram, *rng.choice(ngrams)) for ngram in ngrams), ("unheard-of", *ngrams[-1], "unheard-of")]


def assert_scores_as(loaded, model):
    ids = ids_of(loaded)
    assert set(ids) == {"<unk>"} | {ngram[0] for ngram in model if len(ngram) == 1}
    ours, expected = [], []
    for number, sentence in enumerate(sentences(list(model))):
        marked = number % 2 == 1
        start = ["<s>"] if marked and "<s>" in ids else []
        whole = [*start, *sentence, *(["</s>"] if marked and "</s>" in ids else [])]
        ours += loaded.score([ids.get(word, 0) for word in sentence], marked, marked)
        expected += [arpa.score(model, whole[:at], whole[at]) for at in range(len(start), len(whole))]
    np.testing.assert_allclose(ours, expected, rtol=1e-6, atol=1e-6)


def test_scores_and_fields_by_hand(read):
    loaded = read(TINY)
    assert scores(loaded, "cat sat") == [-0.5, -0.25, -0.125]
    assert scores(loaded, "sat cat dog") == [-0.5 - 1.25, 0.125 - 0.75, -0.25 - 2, -1]
    assert scores(loaded, "cat", bos=False, eos=False) == [-0.75]
    assert (loaded.order, loaded.counts, loaded.words) == (2, [5, 3], b"<unk>\n<s>\n</s>\ncat\nsat\n")


def test_arrays_are_read_only_and_keep_their_model_alive(read):
    unigram_scores, has_backoff = read(TINY).unigram_scores, read(TINY).has_backoff
    gc.collect()
    read(TINY.replace("5\t", "7\t"))
    assert (unigram_scores.dtype, unigram_scores.tolist()) == (np.float32, [-2, -99, -1, -0.75, -1.25])
    assert (has_backoff.dtype, has_backoff.tolist()) == (np.uint8, [0, 1, 0, 1, 1])
    assert not unigram_scores.flags.writeable and not has_backoff.flags.writeable


@pytest.mark.parametrize("word", [-1, 5, 2**32])
def test_ids_are_checked(read, word):
    with pytest.raises(IndexError, match=str(word)):
        read(TINY).score([3, word], True, True)


@pytest.mark.parametrize("order", range(1, 7))
def test_random_models_score_by_the_definition(tmp_path, order):
    model = arpa.write(tmp_path / "model.arpa", WORDS, order, seed=order)
    loaded = ngram_files.read(tmp_path / "model.arpa")
    assert loaded.counts == [sum(len(ngram) == n for ngram in model) for n in range(1, order + 1)]
    assert_scores_as(loaded, model)


SPELLINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "bom": lambda text: "\ufeff" + text,
    "spaces for tabs": lambda text: text.replace("\t", "  "),
    "tabs for spaces": lambda text: text.replace(" ", "\t"),
    "blanks around lines": lambda text: text.replace("\n", " \t\n "),
    "blank lines": lambda text: text.replace("\n", "\n\n"),
    "no blank lines": lambda text: text.replace("\n\n", "\n"),
    "no last line feed": str.rstrip,
    "preamble": lambda text: "Made by a toolkit, whose \\data\\ follows.\n# ngram 1=7\n\n" + text,
    "padded header": lambda text: re.sub(r"ngram (\d)=", r"ngram  \1=     ", text),
    "upper-case headers": lambda text: re.sub(r"(?m)^(\\|ngram).*", lambda found: found[0].upper(), text),
    "upper-case unknown": lambda text: text.replace("<unk>", "<UNK>"),
    "exponents": lambda text: re.sub(r"(?m)^-[\d.]+", lambda found: f"{float(found[0]):E}", text),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip in two members": lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_other_spellings_give_the_same_scores(read, spelling):
    model = arpa.random_model(WORDS, 3, seed=0)
    assert_scores_as(read(SPELLINGS[spelling](arpa.text(model))), model)


OMISSIONS = {
    "<unk>": lambda ngram: "<unk>" in ngram,
    "<s>": lambda ngram: "<s>" in ngram,
    "</s>": lambda ngram: "</s>" in ngram,
    "prefixes and suffixes": lambda ngram: len(ngram) in (2, 3) and len("".join(ngram)) % 2,
    "a whole order": lambda ngram: len(ngram) == 2,
}


@pytest.mark.parametrize("omission", OMISSIONS)
def test_models_may_lack(read, omission):
    model = {ngram: row for ngram, row in arpa.random_model(WORDS, 4, seed=0).items() if not OMISSIONS[omission](ngram)}
    assert_scores_as(read(arpa.text(model)), model)


def test_the_first_of_a_repeat_counts_but_the_last_unknown(read):
    text = TINY.replace("1=5", "1=7").replace("2=3", "2=4").replace("-0.75\tcat", "-7\t</s>\n-3\t<UNK>\n-0.75\tcat")
    loaded = read(text.replace("cat sat\n", "cat sat\n-7\tcat sat\n"))
    assert loaded.counts == [5, 3]
    assert scores(loaded, "cat sat") == [-0.5, -0.25, -0.125]
    assert scores(loaded, "dog", bos=False) == [-3, -1]


@pytest.mark.parametrize(
    ("written", "value"),
    [("-inf", -math.inf), ("-Infinity", -math.inf), ("-1e99", -math.inf), ("3.2e-07", 0), ("+0", 0), ("-.5", -0.5)],
)
def test_unusual_probabilities(read, written, value):
    assert scores(read(TINY.replace("-0.25\tcat sat", f"{written}\tcat sat")), "cat sat") == [-0.5, value, -0.125]


def test_a_back_off_may_be_minus_infinity(read):
    assert scores(read(TINY.replace("cat\t-0.25", "cat\t-inf")), "cat") == [-0.5, -math.inf]


@given(
    st.floats(max_value=0, allow_infinity=False, width=32), st.sampled_from(["{:.9g}", "{!r}", "{:.60f}", "{:.30e}"])
)
def test_every_float32_is_read_back_exactly(value, form):
    chunks = iter([TINY.replace("-2.0", form.format(value)).encode(), b""])
    assert _native.read_arpa(lambda size: next(chunks), 0).unigram_scores[0] == value


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_lines_may_straddle_blocks(read, refusal, ending):
    # The first block ends at each byte of some lines in turn.
    start = TINY.replace("\n", ending).index("-0.5\t<s> cat")
    for shift in range(start - 3, start + 18):
        text = "#" * (2**20 - shift - len(ending)) + ending + TINY.replace("\n", ending)
        assert scores(read(text), "cat sat") == [-0.5, -0.25, -0.125]
        assert refusal(text.replace("sat </s>", "dog </s>")).startswith("line 16: ")


def test_tables_grow_when_the_size_is_unknown():
    model = arpa.random_model([f"w{n}" for n in range(100)], 3, seed=0)
    lines = iter(arpa.text(model).encode().splitlines(keepends=True))
    assert_scores_as(_native.read_arpa(lambda size: next(lines, b""), 0), model)


def test_a_signal_interrupts_loading():
    # The source must run no Python code, which would handle the signal in the reader's stead.
    blocks = itertools.repeat(b"\n" * 2**20, 2000)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            _native.read_arpa(functools.partial(next, blocks), 0)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert next(blocks, None) is not None


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("ngram 1=5", "ngram 1=five", 'line 2: expected "ngram 1=COUNT", found "ngram 1=five"'),
        ("ngram 1=5", "ngram 1=0", "line 2: a model has from 1 to"),
        ("ngram 2=3", "ngram 3=3", 'line 3: expected "ngram 2=COUNT"'),
        ("ngram 2=3", "ngram 2=" + "9" * 30, 'line 3: expected "ngram 2=COUNT"'),
        ("ngram 2=3", "\n".join(f"ngram {n}=3" for n in range(2, 8)), "line 8: models of an order above 6"),
        ("ngram 1=5", "ngram 1=4", "line 10: there are more than the 4 1-grams that the header counts"),
        ("ngram 1=5", "ngram 1=4000000000", "line 12: the section ends after 5 of the 4000000000 1-grams"),
        ("ngram 2=3", f"ngram 2={10**19}", f"line 17: the section ends after 3 of the {10**19} 2-grams"),
        ("ngram 2=3\n", "", 'line 11: expected \\end\\, found "\\2-grams:"'),
        ("\\2-grams:", "\\3-grams:", 'line 12: expected \\2-grams:, found "\\3-grams:"'),
        ("-0.75", "-0,75", 'line 9: the log10 probability "-0,75" is not a number'),
        ("-0.75", "nan", 'line 9: the log10 probability "nan" is not a number'),
        ("-0.75", "-", 'line 9: the log10 probability "-" is not a number'),
        ("-0.75", "-1e", 'line 9: the log10 probability "-1e" is not a number'),
        ("-0.75", "0.75", 'line 9: the log10 probability "0.75" is too large'),
        ("cat\t-0.25", "cat\tinf", 'line 9: the back-off weight "inf" is too large'),
        ("cat sat", "cat sat down", 'line 14: the back-off weight "down" is not a number'),
        ("cat sat", "cat sat 0 0", "line 14: the line has too many fields"),
        ("cat sat", "cat", "line 14: the line has too few words"),
        ("cat sat", "猫 sat", 'line 14: the word "猫" is not among the 1-grams'),
        ("cat sat", "cat " + "s" * 2**20, "line 14: the line is over a megabyte long"),
        ("\\end\\\n", "", "line 16: the file ends before \\end\\"),
        ("\\end\\\n", "\\end\\\n\\data\\\n", "line 18: there is text after \\end\\"),
    ],
    ids=lambda value: value[:24],
)
def test_arpa_errors_say_where_and_what(refusal, old, new, message):
    assert refusal(TINY.replace(old, new)).startswith(message)


def test_messages_escape_what_is_not_utf8(refusal):
    word = b"\xe9\x00\xed\xa0\x80\xc0\xaf" + "é".encode() + b"\xe7\x8c"
    assert r'"\xe9\x00\xed\xa0\x80\xc0\xafé\xe7\x8c"' in refusal(TINY.encode().replace(b"cat sat", b"cat " + word))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "byte 0: the file is empty"),
        (gzip.compress(b""), "line 1: found no \\data\\ header"),
        (TINY.encode("utf-16"), "line 1: the file is in UTF-16"),
        ("<!DOCTYPE html>\n<p>404", 'not an ARPA file; it starts with "<!DOCTYPE html>"'),
        (bytes(range(256)), "line 1: found no \\data\\ header"),
        ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("iARPA\n" + TINY, "compile-lm"),
        (bz2.compress(TINY.encode()), "compressed with bzip2"),
        (gzip.compress(TINY.encode())[:-20], "the gzip stream is truncated"),
        (gzip.compress(TINY.encode())[:-8] + bytes(8), "the gzip stream is corrupt"),
        (gzip.compress(TINY.encode())[:10] + b"\xff" * 99, "the gzip stream is corrupt"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:24],
)
def test_other_files_are_named_for_what_they_are(refusal, content, message):
    assert message in refusal(content)


def test_a_missing_file_is_an_os_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        ngram_files.read(tmp_path / "absent")


def test_every_truncated_arpa_file_is_called_so(refusal):
    for size in range(len("\\data\\"), len(TINY) - 1):
        assert "truncated" in refusal(TINY[:size])


@pytest.mark.parametrize("name", BINARIES)
def test_binaries_score_as_their_arpa_files(name):
    model = arpa.parse(FIXTURES / f"{name.split('.')[0]}.arpa")
    loaded = ngram_files.read(FIXTURES / name)
    assert (loaded.order, loaded.has_backoff.size) == (max(map(len, model)), 0)
    assert_scores_as(loaded, model)


def test_of_a_repeated_word_a_trie_uses_the_copy_that_has_ngrams(read):
    # Ids 4 and 5 are both </s>. Giving the second the first's pointer hands it the first's 2-grams.
    content = bytearray((FIXTURES / "patched.trie-qa.bin").read_bytes())
    second = content.index(struct.pack("<ff", -0.5, -0.25))
    content[second + 8 : second + 16] = content[second - 8 : second]
    assert_scores_as(read(content), arpa.parse(FIXTURES / "patched.arpa") | {("</s>",): (-0.5, -0.25)})


def test_a_binary_may_be_gzipped(read):
    loaded = read(gzip.compress((FIXTURES / "4gram.trie.bin").read_bytes()))
    assert_scores_as(loaded, arpa.parse(FIXTURES / "4gram.arpa"))


@pytest.mark.parametrize("name", ["4gram.probing.bin", "4gram.trie-qa.bin"])
def test_every_truncated_binary_is_called_so(name):
    whole = (FIXTURES / name).read_bytes()
    for size in range(len(whole)):
        with pytest.raises(ValueError, match=r"^byte \d+: the file is truncated"):
            _native.read_kenlm(whole[:size])


NAN = struct.pack("<f", math.nan)
# In 4gram.*.bin, the header ends at byte 144, and the 23 words' index at 560 in a probing file and at 336 in a trie.
DAMAGE = [
    ("probing", 34, b"incomplete\n", "byte 0: build_binary stopped before"),
    ("probing", 49, b"4", 'byte 0: the file has "format version 4"'),
    ("probing", 60, struct.pack(">f", 1), "byte 56: the file is corrupt, or was made on a big-endian"),
    ("probing", 88, b"\7", "byte 88: models of an order above 6"),
    ("probing", 92, NAN, "byte 92: the number of hash-table slots"),
    ("probing", 96, b"\6", "byte 96: the layout 6 is unknown"),
    ("probing", 100, b"\0", "byte 100: the file was made with `build_binary -v`"),
    (
        "probing",
        116,
        struct.pack("<Q", 2**61),
        f"byte 116: the file is truncated or corrupt: it has no room for {2**61}",
    ),
    ("probing", 148, b"\xff", "byte 148: the number of words disagrees"),
    ("probing", 568, NAN, "byte 568: a weight is too large or not a number"),
    ("probing", 752, bytes(2000), "byte 752: the table holds"),
    ("probing", 752, struct.pack("<Q", 100), "byte 752: the hash of one of the 2-grams is corrupt"),
    ("trie", 104, b"\0", "byte 104: version 0 of this layout"),
    ("trie", 340, struct.pack("<f", math.inf), "byte 336: a weight is too large or not a number"),
    ("trie", 360, b"\xff\xff", "byte 360: a pointer into the 2-grams is out of"),
    ("trie", 736, b"\xff", "byte 736: a word of the 2-grams is out of"),
    ("trie-q", 336, b"\1", "byte 336: the codebooks have an unknown version"),
    ("trie-q", 337, b"\x40", "byte 337: quantised weights must have from 1 to 25 bits"),
    ("trie-a", 736, b"\1", "byte 736: the compressed pointers have an unknown version"),
]


@pytest.mark.parametrize(("layout", "at", "damage", "message"), DAMAGE, ids=[row[-1][:40] for row in DAMAGE])
def test_binary_errors_say_where_and_what(refusal, layout, at, damage, message):
    content = bytearray((FIXTURES / f"4gram.{layout}.bin").read_bytes())
    content[at : at + len(damage)] = damage
    assert refusal(content).startswith(message)


def test_keys_that_pile_up_are_refused_before_they_take_quadratic_time(refusal):
    # Small keys are each at home in KenLM's table, and would all start from the first slot of ours.
    count = 100_000
    slots = np.zeros(count * 3 // 2, dtype=[("key", "<u8"), ("probability", "<f4")])
    slots["key"][1 : count + 1] = np.arange(1, count + 1)
    header = (FIXTURES / "patched.probing.bin").read_bytes()[:108] + struct.pack("<QQ4x", 1, count)
    content = header + struct.pack("<II24x16x", 0, 1) + slots.tobytes() + b"<unk>\0"
    assert "nearly the same hash" in refusal(content)


def assert_agrees_with_kenlm(path, ngrams):
    import kenlm

    theirs, loaded = kenlm.Model(str(path)), ngram_files.read(path)
    ids = ids_of(loaded)
    assert loaded.order == theirs.order and all(word in theirs for word in ids if word != "<unk>")
    ours, expected = [], []
    for number, sentence in enumerate(sentences(ngrams)):
        bos, eos = number % 2 == 1, number % 3 == 1
        ours += loaded.score([ids.get(word, 0) for word in sentence], bos, eos)
        expected += [score for score, _, _ in theirs.full_scores(" ".join(sentence), bos, eos)]
    np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-4, err_msg=path.name)


def ngrams_in(path):
    """Up to 20,000 from the ARPA file that `path` is or was made from."""
    (source,) = path.parent.glob(f"{path.name.split('.')[0]}.arpa*")
    content = gzip.decompress(source.read_bytes()) if source.suffix == ".gz" else source.read_bytes()
    ngrams = [tuple(row.split("\t")[1].split()) for row in content.decode().split("\n") if "\t" in row]
    return random.Random(0).sample(ngrams, min(len(ngrams), 20_000))


@pytest.mark.slow
@pytest.mark.parametrize("name", [*BINARIES, "4gram.arpa", "6gram.arpa", "patched.arpa"])
def test_fixtures_agree_with_kenlm(name):
    assert_agrees_with_kenlm(FIXTURES / name, ngrams_in(FIXTURES / name))


@pytest.mark.slow
def test_real_models_agree_with_kenlm(data):
    paths = sorted((data / "lm").iterdir())
    assert {".gz", ".arpa", ".bin"} <= {path.suffix for path in paths}
    for path in paths:
        assert_agrees_with_kenlm(path, ngrams_in(path))
