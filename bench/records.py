"""One JSON file per device under results/. A run replaces only the cases that it measured."""

import json
import os
import re
import subprocess
from importlib import metadata
from pathlib import Path

import torch

RESULTS = Path(__file__).parent / "results"
LIBRARIES = ("torch", "triton", "transformers", "onnxruntime", "pyctcdecode", "kenlm", "flashlight-text", "torchaudio")


def save(key, case, record):
    device = _device()
    path = RESULTS / (re.sub(r"\W+", "-", device.lower()).strip("-") + ".json")
    results = json.loads(path.read_text()) if path.exists() else {"device": device, "keys": {}}
    installed = {found.name: found.version for found in metadata.distributions()}
    record = record | {
        "commit": _commit(),
        "versions": {name: installed[name] for name in LIBRARIES if name in installed},
    }
    # Four digits are more than any timing here repeats to.
    results["keys"].setdefault(key, {})[case] = json.loads(
        json.dumps(record), parse_float=lambda x: float(f"{float(x):.4g}")
    )
    RESULTS.mkdir(exist_ok=True)
    path.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")


def load():
    """Each device's file. The counts, which belong to none, have no dash in their name."""
    return [json.loads(path.read_text()) for path in sorted(RESULTS.glob("*-*.json"), reverse=True)]


def _device():
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    import cpuinfo  # It comes with pytest-benchmark.

    # Virtual machines give CPUs of very different speed one brand.
    info = cpuinfo.get_cpu_info()
    family = f" family {info['family']}" if "family" in info else ""
    return f"{info['brand_raw']}{family}, {torch.get_num_threads()} threads"


def _commit():
    """A copy of the tree without its history can be told the commit through the environment."""
    command = ["git", "describe", "--always", "--exclude=*"]
    told = os.environ.get("W2V2_KERNELS_COMMIT")
    return (
        told or subprocess.run(command, cwd=RESULTS.parent, capture_output=True, text=True).stdout.strip() or "unknown"
    )
