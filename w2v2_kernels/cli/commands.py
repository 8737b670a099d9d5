"""The commands. Each returns whether all went well."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from contextlib import closing
from itertools import chain
from typing import TYPE_CHECKING, Any

from . import inputs, interrupts, outputs
from .terminal import complain

if TYPE_CHECKING:
    from ..ctc import Transcript
    from ..transcribe import AudioError, Transcriber
    from .progress import Progress

EXTENSIONS = {"text": ".txt", "jsonl": ".jsonl", "srt": ".srt", "vtt": ".vtt"}
_FORMAT_OF = {extension: name for name, extension in EXTENSIONS.items()} | {".json": "jsonl", ".ndjson": "jsonl"}
_SUBTITLES = ("srt", "vtt")


def transcribe(arguments: Namespace) -> bool:
    form, paths = _format(arguments), arguments.paths
    files, problems = inputs.find_audio(paths)
    for problem in problems:
        complain(problem)
    if not files:
        return False
    if form in _SUBTITLES and len(files) > 1 and not arguments.output_dir:
        raise ValueError("subtitles for several recordings need a file each: give --output-dir")
    if form == "text" and not arguments.output_dir and (len(paths) > 1 or os.path.isdir(paths[0])):
        form = "rows"
    output = _output(arguments, form, paths, files, also_read=arguments.lm)
    if arguments.existing == "resume":
        complain(f"resuming: {len(output.pending)} of {len(files)} files are left to do")
    for fault in output.faults:
        complain(f"{fault} (in an earlier run; delete its result to try again)")
    succeeded, pending = not problems and not output.faults, iter(output.pending)
    if not output.pending:
        return succeeded

    def deliver(results: "Iterable[Transcript | AudioError]") -> None:
        nonlocal succeeded
        for result in results:
            with interrupts.deferred():
                succeeded &= _deliver(output, form, next(pending), result, arguments.characters)
                progress.file_done()

    transcriber = _transcriber(arguments, **_decoding(arguments))
    with (
        closing(output),
        closing(_progress(output.pending)) as progress,
        closing(transcriber.each(output.pending, progress=progress.audio_done)) as results,
    ):
        try:
            deliver(results)
        except interrupts.Deferred as interrupt:
            # It gives the other results that are finished, and then raises the interrupt again.
            deliver(chain([results.throw(interrupt)], results))
    return succeeded


def align(arguments: Namespace) -> bool:
    form, file = _format(arguments), arguments.audio
    if os.path.isdir(file):
        raise ValueError(f"{file}: AUDIO is one recording, not a folder")
    os.stat(file)
    text = inputs.read_text(arguments.text)
    output = _output(arguments, form, [file], [file], also_read=arguments.text)

    transcriber = _transcriber(arguments, lm=False)
    with closing(_progress([file])) as progress:
        result = transcriber.align(file, text, progress=progress.audio_done)
    if guessed := [word.text for word in result.words if word.guessed]:
        complain(
            f"warning: the times of {len(guessed)} of {len(result.words)} words are guessed, "
            f"because the model cannot spell them. The first is {guessed[0]!r}"
        )
    with closing(output), interrupts.deferred():
        return _deliver(output, "words" if form == "text" else form, file, result, arguments.characters)


def check(arguments: Namespace) -> bool:
    from ..check import check

    _quieten_loading()
    return check(arguments.model, arguments.device, arguments.dtype)


def _format(arguments: Namespace) -> str:
    implied = _FORMAT_OF.get(os.path.splitext(arguments.output or "")[1].lower())
    form = arguments.format or implied or ("jsonl" if arguments.characters else "text")
    if arguments.characters and form != "jsonl":
        raise ValueError(f"--characters needs the format jsonl, not {form}")
    return form


def _output(
    arguments: Namespace, form: str, paths: list[str], files: list[str], *, also_read: str | bool
) -> outputs.Output:
    read: Iterable[str] = [*files, also_read] if isinstance(also_read, str) else files
    read_line = {"jsonl": outputs.read_json, "rows": outputs.read_row}.get(form)
    try:
        if arguments.output_dir:
            return outputs.Folder(arguments.output_dir, files, arguments.existing, paths, EXTENSIONS[form], read)
        if arguments.output not in (None, "-"):
            return outputs.OneFile(arguments.output, files, arguments.existing, read_line, read)
    except FileExistsError as error:
        resumable = arguments.run is transcribe and (arguments.output_dir or read_line)
        advice = "--resume to do only what is missing, or --overwrite" if resumable else "--overwrite to replace it"
        error.strerror = f"{error.strerror}. Add {advice}"
        raise
    if arguments.existing == "resume":
        raise ValueError("--resume needs --output or --output-dir")
    return outputs.Output(files)


def _decoding(arguments: Namespace) -> dict[str, Any]:
    """What is wrong with these shows before the model is loaded, which may mean a download."""
    from ..ctc import LanguageModel, options

    options.to_native({"beam_width": arguments.beam})
    lm = arguments.lm if isinstance(arguments.lm, bool) else LanguageModel.of(arguments.lm)
    return {"lm": lm, "beam_width": arguments.beam, "hotwords": arguments.hotword}


def _transcriber(arguments: Namespace, **decoding: Any) -> "Transcriber":
    from ..transcribe import Transcriber

    _quieten_loading()
    options = {"target_lang": arguments.language, "window": arguments.window}
    return Transcriber.from_pretrained(arguments.model, arguments.device, arguments.dtype, **options, **decoding)


def _progress(files: list[str]) -> "Progress":
    from .progress import Progress

    return Progress(files)


def _quieten_loading() -> None:
    from transformers.utils.logging import disable_progress_bar

    if not sys.stderr.isatty():
        disable_progress_bar()


def _deliver(output: outputs.Output, form: str, file: str, result: "Transcript | AudioError", characters: bool) -> bool:
    """A damaged file fails, and what could be read of it is written all the same."""
    fault = None
    if isinstance(result, Exception):
        complain(fault := str(result))
        if not result.partial or not result.partial.text:
            return False
        result = result.partial
    # A file marks the row of a damaged recording, for --resume. Programs that read our output expect two columns.
    shown = fault if form != "rows" or isinstance(output, outputs.OneFile) else None
    try:
        output.write(file, _render(form, file, result, characters, shown), fault)
    except OSError as error:
        # In a folder, a name that cannot be written costs only that result. One file that fails would fail for all.
        if not isinstance(output, outputs.Folder):
            raise
        complain(error)
        return False
    return fault is None


def _render(form: str, file: str, transcript: "Transcript", characters: bool, fault: str | None) -> str:
    """Besides the formats that users name, text takes the form of "rows" for many files and of "words" in `align`."""
    from ..transcribe import formats

    match form:
        case "text":
            return f"{transcript.text}\n"
        case "rows":
            return outputs.table_row(file, transcript.text, fault)
        case "jsonl":
            return formats.json_line(transcript, file, characters=characters, error=fault)
    return {"words": formats.word_table, "srt": formats.srt, "vtt": formats.vtt}[form](transcript)
