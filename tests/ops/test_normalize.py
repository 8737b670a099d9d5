import torch
from transformers import Wav2Vec2FeatureExtractor

from w2v2_kernels.ops.normalize import normalize_
from w2v2_kernels.packing import Audio

from ..support.models import assert_parity


def test_each_clip_is_as_in_transformers(route):
    # The first is long enough for each program to take several blocks.
    signal, hum = torch.randn(70_000), torch.sin(torch.arange(9000) * 0.02)
    clips = [0.9 + 1e-3 * signal, 8000 * signal[:777], torch.full((500,), 0.3), hum, signal[:1]]
    packed = [signal[:0], torch.full((9,), torch.nan), *clips, torch.ones(5)]
    audio = Audio.from_packed(torch.cat(packed).to(route.device), [len(clip) for clip in packed[:-1]])
    normalize_(audio)
    route.assert_ran("_sum_samples", "_standardize")
    for index, clip in enumerate(clips, 2):
        stock, exact = Wav2Vec2FeatureExtractor.zero_mean_unit_var_norm([clip.numpy(), clip.double().numpy()], None)
        torch.testing.assert_close(audio.clip(index).cpu(), torch.from_numpy(exact).float())
        if exact.any():
            assert_parity(audio.clip(index), torch.from_numpy(stock), torch.from_numpy(exact))
    assert audio.samples[-5:].tolist() == [1] * 5
