"""Forced alignment: the cheapest path through the CTC lattice of each clip's frames and labels.

On a frame, a token costs the distance from its logit up to the frame's best, which ranks paths as their probabilities
do. Costs are whole units, so their sums are exact at any length and every back end finds the same path. They are
capped, so that a token at -inf spoils its own confidence and nothing else.

The label after the last token is a wildcard, which stands for any speech. It costs more than a token that is heard and
much less than one that is not, so it takes the speech that its neighbours cannot explain. Where the blank is heard it
costs next to nothing, so it spans a pause within that speech, but stops at the silence around it.

This package has the problem and its Triton kernel. The CPU's solver is csrc/align, and `ctc.paths` picks between them.
"""

from typing import NamedTuple

import numpy as np

UNITS_PER_NAT = 1 << 20
MOST_NATS = 1024
ON_PADDING = 2047 * UNITS_PER_NAT
"""What a label costs on a frame that `Trainer` padded. The blank is free there."""
WILDCARD_ON_SPEECH = 2 * UNITS_PER_NAT
WILDCARD_ON_BLANK = UNITS_PER_NAT >> 10

MAX_FRAMES = 1 << 21
"""Per clip, which is 11.6 hours. No path then costs more than a float64 holds exactly."""

PADDED = -1


class Clips(NamedTuple):
    """For each clip, in int64: its first row of the logits, its frames, its first label, and its number of labels."""

    rows: np.ndarray
    frames: np.ndarray
    firsts: np.ndarray
    counts: np.ndarray

    def only(self, chosen: np.ndarray) -> "Clips":
        return Clips(*(field[chosen] for field in self))


class Paths(NamedTuple):
    """The frames of every clip, end to end.

    Attributes:
        places: The index of the frame's label among its clip's, or -1 on a blank.
        heard: The frame's best token. It is `PADDED` if its logit is -100, and the token after the last if the frame
            has no probabilities.
        probabilities: That of the label, or for a wildcard of the token heard. It is 0 on a blank.
    """

    places: np.ndarray
    heard: np.ndarray
    probabilities: np.ndarray
