"""The commands' arguments and help."""

import math
from argparse import ArgumentParser, ArgumentTypeError

from . import commands
from .terminal import PROGRAM

DEFAULT_MODEL = "facebook/wav2vec2-base-960h"
_MODEL = "a name on the Hugging Face Hub, or a folder (default: %(default)s)"


def parser() -> ArgumentParser:
    program = ArgumentParser(PROGRAM, description="Wav2Vec2 on packed, fused kernels.")
    command = program.add_subparsers(required=True, metavar="COMMAND").add_parser

    transcribe = command(
        "transcribe",
        help="turn audio files into text or subtitles",
        description="Print the text of one file, or for several a line each with the name, a tab and the text. "
        "The exit status is 1 if any file could not be transcribed.",
    )
    transcribe.add_argument(
        "paths", nargs="+", metavar="PATH", help="audio or video in a format that FFmpeg reads, or a folder to search"
    )
    _add_output(transcribe, resumable=True)
    _add_model(transcribe)
    _add_decoding(transcribe)
    transcribe.set_defaults(run=commands.transcribe)

    align = command(
        "align",
        help="find when each word of a text is spoken",
        description="Print a line for each word of the text: its start and end in seconds, and the word. "
        'One that the model cannot spell is placed between its neighbours, and marked "guessed".',
    )
    align.add_argument("audio", metavar="AUDIO", help="audio or video in a format that FFmpeg reads")
    align.add_argument("text", metavar="TEXT", help="a UTF-8 file with the words that are spoken")
    _add_output(align, resumable=False)
    _add_model(align)
    align.set_defaults(run=commands.align)

    check = command(
        "check",
        help="compare results and speed with stock transformers",
        description="Print each part's back end, then parity and speed against stock transformers on this machine. "
        "The exit status is 1 if parity fails.",
    )
    check.add_argument("model", nargs="?", default=DEFAULT_MODEL, metavar="MODEL", help=_MODEL)
    _add_placement(check)
    check.set_defaults(run=commands.check)
    return program


def _add_output(command: ArgumentParser, *, resumable: bool) -> None:
    group = command.add_argument_group("output")
    group.add_argument(
        "-f", "--format", choices=commands.EXTENSIONS, help="(default: by the extension of --output, or else text)"
    )
    group.add_argument("--characters", action="store_true", help="write JSON Lines, with each character's times too")
    place = group.add_mutually_exclusive_group()
    place.add_argument("-o", "--output", type=_path, metavar="FILE", help="write here, and not to standard output")
    place.add_argument(
        "-d", "--output-dir", type=_path, metavar="FOLDER", help="write a file for each recording, such as a.mp3.srt"
    )
    existing = group.add_mutually_exclusive_group()
    choices = {"overwrite": "replace output files that exist"}
    if resumable:
        choices["resume"] = "keep the results that are there, and do the other recordings"
    for choice, meaning in choices.items():
        existing.add_argument(f"--{choice}", dest="existing", action="store_const", const=choice, help=meaning)
    command.set_defaults(existing="refuse")


def _add_model(command: ArgumentParser) -> None:
    command.add_argument("--model", default=DEFAULT_MODEL, help=_MODEL)
    command.add_argument("--language", metavar="CODE", help="the language of an MMS checkpoint, such as fra")
    command.add_argument(
        "--window", type=_seconds, metavar="SECONDS", help="the longest stretch of audio that the model hears at once"
    )
    _add_placement(command)


def _add_placement(command: ArgumentParser) -> None:
    command.add_argument("--device", help="such as cpu or cuda:1 (default: the GPU if there is one)")
    command.add_argument(
        "--dtype", choices=("float32", "float16", "bfloat16"), help="(default: float16 on a GPU, float32 on the CPU)"
    )


def _add_decoding(command: ArgumentParser) -> None:
    group = command.add_argument_group("decoding")
    lm = group.add_mutually_exclusive_group()
    lm.add_argument(
        "--lm",
        help="an n-gram language model: an ARPA file, a KenLM binary, or a folder or Hub repository with one "
        "(default: the checkpoint's, if it has one)",
    )
    lm.add_argument("--no-lm", dest="lm", action="store_false", help="ignore the checkpoint's language model")
    group.add_argument(
        "--beam",
        type=int,
        metavar="WIDTH",
        help="search with this many beams (default: 100 with a language model or hotwords, else greedy decoding)",
    )
    group.add_argument("--hotword", action="append", metavar="TEXT", help="words to favour; may be repeated")
    command.set_defaults(lm=True)


def _path(text: str) -> str:
    """An unset variable in a script must not send the results elsewhere."""
    if not text:
        raise ArgumentTypeError("the path is empty")
    return text


def _seconds(text: str) -> float:
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise ArgumentTypeError(f"expected a positive number of seconds, not {text!r}")
