from ...packing import Audio
from ..backend import to_float64

VARIANCE_FLOOR = 1e-7
"""As in `Wav2Vec2FeatureExtractor`."""


def normalize_(audio: Audio) -> None:
    for clip in map(audio.clip, range(len(audio.lengths))):
        values = to_float64(clip)
        values = values - values.mean()
        clip.copy_(values.mul_((values.square().mean() + VARIANCE_FLOOR).rsqrt()).to(clip.dtype))
