"""Beam search from logits to text, beside pyctcdecode, flashlight and torchaudio."""

import functools
import gzip
import math
import random

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

import w2v2_kernels as wk
from w2v2_kernels.parity import twin

from . import speech, workloads
from .measure import cpu


@pytest.fixture(scope="module")
def arpa(tmp_path_factory):
    path = tmp_path_factory.mktemp("lm") / "3gram.arpa"
    path.write_bytes(gzip.decompress((speech.folder() / speech.LM).read_bytes()))
    return str(path)


@pytest.fixture(scope="module")
def decoder(arpa):
    return wk.CTCDecoder(speech.logits()[0], lm=arpa)


class Batch:
    def __init__(self, clips, device="cpu"):
        self.clips, self.lengths = clips, [len(clip) for clip in clips]
        self.rows = pad_sequence(list(map(torch.from_numpy, clips)), batch_first=True).to(device)

    def per_frame(self, seconds):
        return {"us_per_frame": 1e6 * seconds / sum(self.lengths)}


def texts(decoder, batch, **options):
    return [transcript.text for transcript in decoder.beam(batch.rows, batch.lengths, **options)]


def differences(ours, theirs):
    return sum(a != b for a, b in zip(ours, theirs, strict=True))


def pyctcdecode(arpa):
    from pyctcdecode import build_ctcdecoder

    peer = build_ctcdecoder(speech.logits()[0], arpa)
    return lambda batch: [peer.decode_beams(clip)[0][0] for clip in batch.clips]


def flashlight(arpa):
    """Its lexicon decoder, with the nearest settings. It spells only known words, so its texts are not compared."""
    from flashlight.lib.text import decoder as fl
    from flashlight.lib.text.decoder.kenlm import KenLM
    from flashlight.lib.text.dictionary import Dictionary

    labels = speech.logits()[0]
    words = ["<unk>", *filter(set(labels).issuperset, wk.LanguageModel(arpa).words)]
    lm, trie = KenLM(arpa, Dictionary(words)), fl.Trie(len(labels), labels.index("|"))
    for index, word in list(enumerate(words))[1:]:
        trie.insert([labels.index(letter) for letter in word + "|"], index, lm.score(lm.start(False), index)[1])
    trie.smear(fl.SmearingMode.MAX)
    options = fl.LexiconDecoderOptions(100, 32, 10, 0.5 * math.log(10), 1.5, -math.inf, 0, True, fl.CriterionType.CTC)
    peer = fl.LexiconDecoder(options, trie, lm, labels.index("|"), 0, 0, [], False)

    def decode(batch):
        rows = (torch.from_numpy(clip).log_softmax(1) for clip in batch.clips)
        return [peer.decode(row.data_ptr(), *row.shape)[:1] for row in rows]

    return decode


@cpu
@pytest.mark.parametrize("case", ["beam", "batch_decode", "decode_beams", "no LM", "flat logits"])
def test_one_thread(race, arpa, decoder, case):
    labels, clips = speech.logits()
    if case == "flat logits":
        clips = list(np.random.default_rng(0).standard_normal((2, 100, len(labels)), np.float32))
    if case == "no LM":
        decoder, peers = wk.CTCDecoder(labels), {"pyctcdecode": pyctcdecode(None)}
    else:
        peers = {"pyctcdecode": pyctcdecode(arpa), "flashlight": flashlight(arpa)}
    ours = {
        "batch_decode": lambda batch: decoder.batch_decode(batch.clips, num_processes=1).text,
        "decode_beams": lambda batch: [decoder.decode_beams(clip)[0][0] for clip in batch.clips],
    }.get(case, functools.partial(texts, decoder, threads=1))
    batch = Batch(clips)
    wrong = differences(ours(batch), peers["pyctcdecode"](batch))
    race.run("beam.lm", case, ours, peers, [batch], wrong, rounds=5, extra=batch.per_frame)


@cpu
def test_threads(race, decoder):
    batch, threads = Batch(speech.logits()[1]), torch.get_num_threads()
    ours, alone = (functools.partial(texts, decoder, threads=count) for count in (threads, 1))
    wrong = differences(ours(batch), alone(batch))
    race.run("beam.threads", f"{threads} threads", ours, {"one": alone}, [batch], wrong, extra=batch.per_frame)


@cpu
@pytest.mark.parametrize("weight", [10, 1])
def test_hotwords(race, decoder, weight):
    """A strong hotword also narrows the beam, which hides its cost. A weak one does not."""
    words = random.Random(0).sample([word for word in decoder.lm.words if word.isalpha()], 1000)
    batch, none = Batch(speech.logits()[1]), functools.partial(texts, decoder, threads=1)
    ours = functools.partial(none, hotwords=words, hotword_weight=weight)
    wrong = differences(ours(batch), ours(batch, threads=2))
    race.run("beam.hotwords", f"1,000 of weight {weight}", ours, {"none": none}, [batch], wrong, extra=batch.per_frame)


@cpu
def test_an_hour(race, decoder):
    tenth = np.concatenate(speech.logits()[1])[:18_000]
    hour, tenths = Batch([np.tile(tenth, (10, 1))]), Batch([tenth] * 10)
    ours = functools.partial(texts, decoder, threads=1)
    lost = abs(len(ours(hour)[0].split()) / len(" ".join(ours(tenths)).split()) - 1) > 0.01
    peers = {"ten of 6 minutes": lambda _: ours(tenths)}
    race.run("beam.hour", "180,000 frames", ours, peers, [hour], int(lost), rounds=5, extra=hour.per_frame)


def on_gpu(clips):
    return Batch((speech.logits()[1] * 3)[:clips], "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("clips", [1, 32, 256])
def test_cuda_without_lm(race, clips):
    from torchaudio.models.decoder import cuda_ctc_decoder

    labels, batch = speech.logits()[0], on_gpu(clips)
    on_cpu = functools.partial(texts, wk.CTCDecoder(labels), beam_width=10)
    ours = functools.partial(on_cpu, backend="cuda")
    peer, lengths = cuda_ctc_decoder(labels, beam_size=10), torch.tensor(batch.lengths, dtype=torch.int32).cuda()

    def torchaudio(batch):
        return ["".join(best.words) for (best,) in peer(batch.rows.log_softmax(-1), lengths)]

    peers = {"torchaudio": torchaudio, "our C++": on_cpu}
    race.run("beam", f"{clips} clips", ours, peers, [batch], differences(ours(batch), on_cpu(batch)))


@pytest.mark.gpu
@pytest.mark.parametrize("clips", [1, 32, 256])
def test_cuda_with_lm(race, arpa, decoder, clips):
    batch, on_cpu = on_gpu(clips), functools.partial(texts, decoder)
    ours = functools.partial(on_cpu, backend="cuda")
    large = wk.apply(twin(workloads.stock_model("large", torch.bfloat16, "cuda")))
    audio = workloads.audio([320 * frames + 80 for frames in batch.lengths], torch.bfloat16, "cuda")
    peers = {"pyctcdecode": pyctcdecode(arpa), "our C++": on_cpu, "large's forward": lambda _: large(*audio)}
    race.run("beam.lm", f"{clips} clips", ours, peers, [batch], differences(ours(batch), on_cpu(batch)), rounds=5)
