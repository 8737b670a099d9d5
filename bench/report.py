"""Rewrite the tables in docs/performance.md from bench/results/: `python -m bench.report`."""

from pathlib import Path

from . import records

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
MARK = "<!-- Everything below is written by `python -m bench.report`. -->"
GPU_KEYS = {
    "model.equal": "2x SDPA, 1.25x best stock, 65% of the ceiling",
    "model.mixed": "5x SDPA, 3x best stock, a quarter of SDPA's memory",
    "model.single": "ahead of SDPA, without CUDA graphs",
    "model.float32": "ahead of SDPA on equal, 3x on mixed",
    "feature_encoder": "3x eager, 2x best stock",
    "positional_conv": "3x best stock",
    "attention": "5x SDPA on mixed; level with varlen_attn, and with cuDNN on equal",
    "greedy": "10x argmax and batch_decode",
    "qkv": None,
    "linear_gelu": None,
    "layer_norm": None,
}
CPU_KEYS = {"model.mixed": "5x SDPA", "model.single": "level with ONNX Runtime"}
FIGURES = {
    "Of ceiling": lambda record: "of_ceiling" in record and f"{record['of_ceiling']:.0%}",
    "Memory / SDPA's": lambda record: (
        "peak_mb" in record and "{ours:,.0f} / {sdpa:,.0f} MB".format(**record["peak_mb"])
    ),
    "Error / limit": lambda record: (
        "limit" in record["parity"] and "{ours:.1e} / {limit:.1e}".format(**record["parity"])
    ),
}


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


def section(device, measured):
    yield f"## {device}"
    runs = [record for cases in measured.values() for record in cases.values()]
    if runs:
        versions = sorted({f"{name} {version}" for record in runs for name, version in record["versions"].items()})
        yield f"{', '.join(versions)}; commit {', '.join(sorted({record['commit'] for record in runs}))}."
    for key, target in (GPU_KEYS if "NVIDIA" in device else CPU_KEYS).items():
        if key in measured or target:
            yield f"### {key}"
            yield from [f"Target: {target}."] * bool(target)
            yield table(measured[key]) if key in measured else "Not measured."


def render():
    devices = {results["device"]: results["keys"] for results in records.load()}
    if not any("NVIDIA" in device for device in devices):
        devices = {"NVIDIA H100": {}} | devices
    blocks = [block for device, measured in devices.items() for block in section(device, measured)]
    return "\n\n".join([PAGE.read_text().partition(MARK)[0] + MARK, *blocks]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
