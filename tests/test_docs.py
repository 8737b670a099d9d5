"""Every Python example in the docs runs: those of a page in order, in a process of their own."""

import gzip
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
EXAMPLES = {
    page.name: blocks
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if (blocks := re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))
}


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLES)
def test_examples_run(page, data, tmp_path):
    (tmp_path / "w2v2_kernels").mkdir()
    for folder in (tmp_path, tmp_path / "w2v2_kernels"):
        shutil.copy(ROOT / "w2v2_kernels" / "sample.flac", folder)
    (tmp_path / "3gram.arpa").write_bytes(gzip.decompress((data / "lm" / "libri-4gram.arpa.gz").read_bytes()))
    (tmp_path / "page.py").write_text("\n".join(EXAMPLES[page]))
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, check=True)


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in slugs, (page.name, name, anchor)
