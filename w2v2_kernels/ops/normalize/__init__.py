"""Zero mean and unit variance for each clip, as `Wav2Vec2FeatureExtractor` gives them."""

from ...packing import Audio
from .. import backend
from . import plain


def normalize_(audio: Audio) -> None:
    """In place. The sums are in float64, since in float32 a long one loses the quiet signal on a DC offset."""
    gpu = backend.choose(audio.samples)
    if isinstance(gpu, str):
        plain.normalize_(audio)
    else:
        from . import kernels

        kernels.normalize_(gpu, audio)
