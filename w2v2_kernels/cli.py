"""The command line. PyTorch and transformers are imported inside the commands, so that `--help` is instant."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

PROGRAM = "w2v2-kernels"
DEFAULT_MODEL = "facebook/wav2vec2-base-960h"


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        if not sys.stderr.isatty():
            from transformers.utils.logging import disable_progress_bar

            disable_progress_bar()
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_: _complain(f"warning: {message}")  # type: ignore[misc, assignment]
            return 0 if arguments.run(arguments) else 1
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (OSError, ValueError) as error:
        _complain(error)
        return 1
    except KeyboardInterrupt:
        return 130


def _transcribe(arguments: argparse.Namespace) -> bool:
    from .transcribe import AudioError, Transcriber

    transcriber = Transcriber.from_pretrained(
        arguments.model,
        arguments.device,
        arguments.dtype,
        lm=arguments.lm,
        beam_width=arguments.beam,
        hotwords=arguments.hotword,
    )
    files, succeeded = arguments.files, True
    for file, result in zip(files, transcriber.each(files), strict=True):
        if isinstance(result, AudioError):
            _complain(result)
            succeeded = False
        else:
            print(f"{file}\t{result.text}" if len(files) > 1 else result.text, flush=True)
    return succeeded


def _check(arguments: argparse.Namespace) -> bool:
    from .check import check

    return check(arguments.model, arguments.device, arguments.dtype)


def _complain(error: Exception | str) -> None:
    print(f"{PROGRAM}: {error}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(PROGRAM, description="Wav2Vec2 on packed, fused kernels.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    model = "a name on the Hugging Face Hub, or a folder (default: %(default)s)"

    transcribe = commands.add_parser(
        "transcribe",
        help="print the text of audio files",
        description="Print the text of one file, or for several a line each with the name, a tab and the text. "
        "The exit status is 1 if any file could not be transcribed.",
    )
    transcribe.add_argument("files", nargs="+", metavar="FILE", help="audio or video in a format that FFmpeg reads")
    transcribe.add_argument("--model", default=DEFAULT_MODEL, help=model)
    lm = transcribe.add_mutually_exclusive_group()
    lm.add_argument(
        "--lm",
        help="an n-gram language model: an ARPA file, a KenLM binary, or a folder or Hub repository with one "
        "(default: the checkpoint's, if it has one)",
    )
    lm.add_argument("--no-lm", dest="lm", action="store_false", help="ignore the checkpoint's language model")
    transcribe.add_argument(
        "--beam",
        type=int,
        metavar="WIDTH",
        help="search with this many beams (default: 100 with a language model or hotwords, else greedy decoding)",
    )
    transcribe.add_argument("--hotword", action="append", metavar="TEXT", help="words to favour; may be repeated")
    transcribe.set_defaults(run=_transcribe, lm=True)

    check = commands.add_parser(
        "check",
        help="compare results and speed with stock transformers",
        description="Print each part's back end, then parity and speed against stock transformers on this machine. "
        "The exit status is 1 if parity fails.",
    )
    check.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=model)
    check.set_defaults(run=_check)

    for command in (transcribe, check):
        command.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
        command.add_argument(
            "--dtype",
            choices=("float32", "float16", "bfloat16"),
            help="(default: float16 on a GPU, float32 on the CPU)",
        )
    return parser
