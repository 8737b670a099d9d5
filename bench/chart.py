"""One chart of the speed-ups in bench/results/."""

import matplotlib as mpl
from matplotlib.figure import Figure

KEYS = (
    "model.equal",
    "model.mixed",
    "model.single",
    "model.float32",
    "train",
    "transcribe",
    "greedy",
    "beam.lm",
    "align",
)
PEERS = ("sdpa", "pipeline", "pyctcdecode", "torchaudio", "batch_decode")
"""What users have today. Each case is drawn against the first of these that it has."""


def bars(measured):
    for key in KEYS:
        for case, record in measured.get(key, {}).items():
            if peer := next((peer for peer in PEERS if peer in record["ratio"]), None):
                yield f"{key}: {case}, against {peer}", record["ratio"][peer]


def draw(devices, path):
    found = {device: rows for device, measured in devices.items() if (rows := list(bars(measured)))}
    heights = [len(rows) + 1 for rows in found.values()]
    with mpl.rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart", "font.size": 9}):
        figure = Figure(figsize=(9, 0.8 + 0.26 * sum(heights)), layout="constrained")
        panels = figure.subplots(len(found), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
        for axes, (device, rows) in zip(panels, found.items(), strict=True):
            names, ratios = zip(*reversed(rows), strict=True)
            colours = ["#2b6cb0" if ratio >= 1 else "#c53030" for ratio in ratios]
            drawn = axes.barh(names, [ratio - 1 for ratio in ratios], left=1, color=colours)
            axes.bar_label(drawn, [f"{ratio:.3g}x" for ratio in ratios], padding=3)
            axes.set(xscale="log", xlim=(0.5, 200), title=device)
            axes.set_xticks([1, 2, 5, 10, 20, 50, 100], labels=["1x", "2x", "5x", "10x", "20x", "50x", "100x"])
            axes.axvline(1, color="black", linewidth=0.8)
            axes.spines[["top", "right"]].set_visible(False)
        panels[-1].set_xlabel("The peer's time over ours")
        figure.savefig(path, metadata={"Date": None})
