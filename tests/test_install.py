"""The package installs from a wheel and from a git URL, and works away from the checkout."""

import shutil
import site
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from .support.checkpoints import SAMPLE_TEXT

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, stdout=subprocess.PIPE, text=True, check=True).stdout


@pytest.fixture
def repository(tmp_path):
    """The working tree as a fresh repository, so that uncommitted work is tested and no stale build is."""
    folder = tmp_path / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.fixture
def environment(tmp_path):
    """A new environment that borrows this one's packages, pip among them, so that PyTorch is not fetched again."""
    folder = tmp_path / "environment"
    venv.create(folder, symlinks=True)
    packages = sysconfig.get_path("purelib", "venv", {"base": folder})
    Path(packages, "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installs_and_transcribes(tmp_path, repository, environment, source):
    python = environment / "bin" / "python"
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "--no-deps", repository, cwd=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-deps", "--ignore-installed", requirement, cwd=tmp_path)
    shutil.rmtree(repository)

    package = Path(run(python, "-c", "import w2v2_kernels; print(*w2v2_kernels.__path__)", cwd=tmp_path).strip())
    assert package.is_relative_to(environment)
    text = run(environment / "bin" / "w2v2-kernels", "transcribe", package / "sample.flac", cwd=tmp_path)
    assert text == f"{SAMPLE_TEXT}\n"
