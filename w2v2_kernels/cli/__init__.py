"""The command line. PyTorch and transformers are imported late, so that help and mistakes are answered at once."""

import os
import sys
import warnings
from collections.abc import Sequence

from . import interrupts
from .arguments import parser
from .terminal import complain


def main(argv: Sequence[str] | None = None) -> int:
    arguments = parser().parse_args(argv)
    try:
        with interrupts.raised(), warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: complain(f"warning: {message}")  # type: ignore[misc, assignment]
            return 0 if arguments.run(arguments) else 1
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError) as error:
        complain(error)
        return 1
    except interrupts.Interrupt as interrupt:
        return 128 + interrupt.number
