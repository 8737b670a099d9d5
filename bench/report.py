"""Rewrite the tables and the chart of docs/performance.md from bench/results/: `python -m bench.report`."""

from pathlib import Path

from . import chart, count, records

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
MARK = "<!-- Everything below is written by `python -m bench.report`. -->"
GPU_KEYS = {
    "model.equal": "2x SDPA, 1.25x best stock, 65% of the ceiling",
    "model.mixed": "5x SDPA, 3x best stock, a quarter of SDPA's memory",
    "model.single": "with graphs, 4x SDPA and ahead of best stock; without, ahead of SDPA",
    "model.float32": "ahead of SDPA on equal, 3x on mixed",
    "feature_encoder": "3x eager, 2x best stock",
    "positional_conv": "3x best stock",
    "attention": "5x SDPA on mixed; level with varlen_attn, and with cuDNN on equal",
    "greedy": "10x argmax and batch_decode",
    "beam": "2x torchaudio's `cuda_ctc_decoder`, at beam 10",
    "beam.lm": "100x pyctcdecode, 4x large's forward pass, ahead of our C++, at 256 clips",
    "train": "2x SDPA, in 60% of its memory",
    "ctc_loss": "2x `log_softmax` and `F.ctc_loss`",
    "align": "10x torchaudio's `forced_align`, on 100 segments",
    "transcribe": "10x the pipeline",
    "families": "those of the `model` keys",
    "sizes": "never slower than stock",
    "ways": "never slower than stock, once warm",
    "attention.bias": None,
    "qkv": None,
    "linear_gelu": None,
    "layer_norm": None,
}
CPU_KEYS = {
    "model.mixed": "5x SDPA",
    "model.single": "level with ONNX Runtime",
    "train": "2x SDPA on mixed clips",
    "transcribe": "at most 10% longer than the model alone, which is a ratio of 0.91x",
    "families": "never slower than stock",
    "sizes": "never slower than stock",
    "ways": "never slower than stock, once warm",
    "align": None,
    "beam.lm": "30x pyctcdecode, on one thread",
    "beam.threads": "near-linear",
    "beam.hotwords": "at most 1.5 times the time with none, which is a ratio of 0.67x",
    "beam.hour": "linear, which is a ratio of 1x",
    "lm.load": "level with KenLM, in at most twice its memory",
}
FIGURES = {
    "Of ceiling": lambda record: "of_ceiling" in record and f"{record['of_ceiling']:.0%}",
    "Per frame": lambda record: "us_per_frame" in record and f"{record['us_per_frame']:.3g} µs",
    "Memory / SDPA's": lambda record: memory(record, "sdpa"),
    "Memory / KenLM's": lambda record: memory(record, "kenlm"),
    "Error / limit": lambda record: (
        "limit" in record["parity"] and "{ours:.1e} / {limit:.1e}".format(**record["parity"])
    ),
}


def memory(record, peer):
    peaks = record.get("peak_mb", {})
    return peer in peaks and f"{peaks['ours']:,.0f} / {peaks[peer]:,.0f} MB"


def table(cases):
    peers = sorted(
        {peer for record in cases.values() for peer in record["ratio"]}, key=lambda peer: (peer[:4] != "sdpa", peer)
    )
    figures = {name: show for name, show in FIGURES.items() if any(map(show, cases.values()))}
    rows = [["Case", "Ours, ms", *peers, *figures], ["---"] * (2 + len(peers) + len(figures))]
    for case, record in cases.items():
        ratios = [f"{record['ratio'][peer]:.2f}x" if peer in record["ratio"] else "" for peer in peers]
        time = record["ms"]["ours"]
        rows.append(
            [
                case,
                f"{time:,.0f}" if time >= 100 else f"{time:.3g}",
                *ratios,
                *(show(record) or "" for show in figures.values()),
            ]
        )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def section(device, measured, cpu_keys):
    """A CPU leaves out the keys that only another CPU has."""
    yield f"## {device}"
    runs = [record for cases in measured.values() for record in cases.values()]
    if runs:
        versions = sorted({f"{name} {version}" for record in runs for name, version in record["versions"].items()})
        yield f"{', '.join(versions)}; commit {', '.join(sorted({record['commit'] for record in runs}))}."
    for key, target in (GPU_KEYS if "NVIDIA" in device else CPU_KEYS).items():
        if key in measured or (target and ("NVIDIA" in device or key not in cpu_keys)):
            yield f"### {key}"
            yield from [f"Target: {target}."] * bool(target)
            yield table(measured[key]) if key in measured else "Not measured."


def render():
    devices = {results["device"]: results["keys"] for results in records.load()}
    if not any("NVIDIA" in device for device in devices):
        devices = {"NVIDIA H100": {}} | devices
    chart.draw(devices, PAGE.with_suffix(".svg"))
    cpu_keys = {key for device, measured in devices.items() if "NVIDIA" not in device for key in measured}
    blocks = [block for device, measured in devices.items() for block in section(device, measured, cpu_keys)]
    blocks += ["## Launches, waits and bytes", "Counted, not timed.", count.table()]
    return "\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
