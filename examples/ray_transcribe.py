"""Transcribe a folder on a Ray cluster, with one `Transcriber` in each actor. It also needs `ray[data]`.

    python ray_transcribe.py /shared/recordings /shared/transcripts

Every node must see both folders. The second is made, and gets JSON Lines files with `file`, `text` and `error`.
"""

import argparse
import os
from typing import Any

import ray

import w2v2_kernels as wk
from w2v2_kernels.cli.inputs import find_audio

FILES_PER_CALL = 256
CORES_PER_ACTOR = 4


class Transcribe:
    def __init__(self, model: str) -> None:
        # Ray shows an actor only its own GPU, if it has one.
        self.transcriber = wk.Transcriber.from_pretrained(model)

    def __call__(self, batch: dict[str, Any]) -> dict[str, Any]:
        # `each` yields an unreadable file's error, where calling the transcriber would raise it and lose the batch.
        results = list(self.transcriber.each(batch["file"].tolist()))
        return {
            "file": batch["file"],
            "text": [result.text if isinstance(result, wk.Transcript) else "" for result in results],
            "error": ["" if isinstance(result, wk.Transcript) else str(result) for result in results],
        }


def transcribe(files: list[str], output: str, model: str) -> None:
    cluster = ray.cluster_resources()
    gpus, cores = int(cluster.get("GPU", 0)), max(1, int(cluster["CPU"]) - 1)  # One core is for writing.
    actors = min(gpus or max(1, cores // CORES_PER_ACTOR), len(files))
    per_call = min(FILES_PER_CALL, len(files) // actors)
    rows = ray.data.from_items([{"file": file} for file in files], override_num_blocks=len(files) // per_call)
    rows.map_batches(
        Transcribe,
        fn_constructor_args=[model],
        batch_size=per_call,
        compute=ray.data.ActorPoolStrategy(size=actors),
        num_gpus=1 if gpus else 0,
        num_cpus=max(1, min(CORES_PER_ACTOR, cores // actors)),
    ).write_json(output, force_ascii=False)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", type=os.path.abspath)
    parser.add_argument("output", type=os.path.abspath)
    parser.add_argument("--model", default="facebook/wav2vec2-base-960h")
    arguments = parser.parse_args(argv)
    files, problems = find_audio([arguments.recordings])
    if problems:
        parser.error(str(problems[0]))
    if os.path.exists(arguments.output):
        parser.error(f"{arguments.output} exists, and the results of two runs would be mixed in it")
    ray.init(ignore_reinit_error=True)  # It joins the cluster that RAY_ADDRESS names, or starts one on this machine.
    model = os.path.abspath(arguments.model) if os.path.isdir(arguments.model) else arguments.model
    transcribe(files, arguments.output, model)


if __name__ == "__main__":
    main()
