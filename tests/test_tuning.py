"""The sweep of launch settings, as far as it can run with no GPU: on tiny sizes, and with made-up times."""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest
import torch

from bench import tune
from bench.tuning_cases import FAMILIES, Case, Setting, Size
from w2v2_kernels.ops import backend

from .support import routes

TINY = Size("tiny", 32, 2, 64, 8, 2, True, {"equal": [3, 3], "mixed": [5, 2], "single": [3], "grouped": [4, 3]})


@pytest.mark.parametrize("family", FAMILIES)
def test_a_variant_runs_with_its_own_settings_and_is_ranked(family, monkeypatch, tmp_path, capsys):
    route, cases, times = routes.Route(routes.NAMES[1], monkeypatch), FAMILIES[family], count(1000, -1)

    def two_of_each(on, size):
        for name, variants in cases(on, size):
            names = list(variants)
            yield Case(name, {one: variants[one] for one in (*names[:2], *names[-1:] * (family == "product"))})

    def timer(run):
        launched.append(route.launches[:])
        route.launches.clear()
        return next(times)

    launched = []
    monkeypatch.setitem(FAMILIES, family, two_of_each)
    route.pretend(backend.probe(route.device).capability, multiprocessors=1)
    on = Setting(backend.probe(route.device), route.device, torch.float16)
    tune.sweep(on, [family], [TINY], tmp_path / "tuning.json", {}, timer)

    rankings = json.loads((tmp_path / "tuning.json").read_text()).values()
    assert rankings and not any(ranking["failed"] for ranking in rankings)
    assert all(len(ranking["us"]) > 1 and list(ranking["us"])[-1] == ranking["present"] for ranking in rankings)
    assert capsys.readouterr().out.count("<- in use") == len(rankings)
    for name, launches in zip([name for one in rankings for name in reversed(one["us"])], launched, strict=True):
        settings = {tuple(setting.split("=")) for setting in name.split() if "=" in setting}
        used = [{(key, str(one)) for key, one in given.items() if isinstance(one, int)} for _, given in launches]
        assert not settings or any(settings <= one for one in used), name


def test_a_variant_that_is_wrong_or_writes_nothing_is_not_ranked():
    right = torch.randn(64)
    variants = {"present": right.clone, "wrong": lambda: 1.1 * right, "idle": lambda: torch.empty(64)}
    ranking = tune.rank(variants | {"same": right.clone}, torch.bfloat16, lambda run: 1.0)
    assert list(ranking["us"]) == ["present", "same"]
    assert "1.0e-01" in ranking["failed"]["wrong"] and "nan" in ranking["failed"]["idle"]


@pytest.mark.slow
def test_the_dry_run_compiles_in_other_processes(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "bench.tune", "first_conv", "layer_norm", "--models", "large", "--dry-run"]
    environment["TRITON_CACHE_DIR"] = str(tmp_path)
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[1], check=True)
    assert {path.stem for path in tmp_path.glob("*/*.cubin")} == {"_first_conv", "_layer_norm"}
