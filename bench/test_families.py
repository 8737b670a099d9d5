"""Each family at base's size, against its own stock form."""

import pytest
import torch

import w2v2_kernels as wk
from w2v2_kernels.parity import twin

from . import peers, workloads

GPU = torch.cuda.is_available()
DEVICE, DTYPE = ("cuda", torch.bfloat16) if GPU else ("cpu", torch.float32)
BATCHES = {name: workloads.samples(name) for name in ("equal", "mixed", "single")}
if not GPU:
    BATCHES = {"4 mixed": BATCHES["mixed"][-4:], "single": BATCHES["single"]}


def torchaudio_base():
    import torchaudio

    return torchaudio.models.wav2vec2_base(aux_num_out=32).to(DEVICE, DTYPE).eval().requires_grad_(False)


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", [*workloads.LOOKALIKES, "data2vec-audio", "wavlm", "torchaudio"])
def test_family(race, name, batch):
    stock = torchaudio_base() if name == "torchaudio" else workloads.stock_model(name, DTYPE, DEVICE)
    model, lengths = wk.apply(twin(stock), cuda_graphs=batch == "single"), BATCHES[batch]
    inputs = [workloads.audio(lengths, DTYPE, DEVICE) for _ in range(2)]
    if name == "torchaudio":
        inputs = [(rows, None if mask is None else mask.sum(1)) for rows, mask in inputs]

    if batch == "single":
        model(*inputs[0])  # The next call is a replay.
    clip = inputs[0][0][:1, : lengths[0]]
    found = model(*inputs[0])[0][0, : (lengths[0] - 80) // 320]
    parity = peers.parity(found, stock, lambda module, to: module(clip.to(to))[0][0])
    rivals = {"stock": lambda batch: stock(*batch)}
    rounds = 15 if GPU else 7 if batch == "single" else 2
    race.run("families", f"{name}, {batch}", lambda batch: model(*batch), rivals, inputs, parity, rounds=rounds)
