"""Real logits and the 3-gram. `python -m bench.speech FOLDER` saves them for a machine that is offline."""

import functools
import os
import shutil
import sys
from pathlib import Path

import numpy as np

from tests.support import speech

LM = "lm/en-us-3gram.arpa.gz"
SAVED = "logits.npz"


def folder():
    assert "W2V2_KERNELS_DATA" in os.environ, "set W2V2_KERNELS_DATA: see docs/performance.md"
    return Path(os.environ["W2V2_KERNELS_DATA"])


@functools.cache
def logits():
    """The labels, and each clip's `[frames, tokens]`."""
    if (folder() / SAVED).exists():
        labels, *clips = np.load(folder() / SAVED).values()
        return labels.tolist(), clips
    labels, clips = speech.logits(folder())
    return labels, list(clips.values())


if __name__ == "__main__":
    target = Path(sys.argv[1])
    (target / LM).parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(folder() / LM, target / LM)
    labels, clips = logits()
    np.savez(target / SAVED, labels, *clips)
