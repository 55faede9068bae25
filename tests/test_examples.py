"""The example scripts, and the code in the docs."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).resolve().parents[1]


@pytest.mark.parametrize("script", ["kernel_pca", "kernel_sfa", "kernel_cca", "budget", "tradeoff"])
def test_script(script, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "docs" / "examples" / f"{script}.py"))
    assert (tmp_path / f"{script}.png").stat().st_size > 10_000
    if script in ("kernel_sfa", "kernel_cca"):
        assert abs(names["correlation"]) > 0.99


@pytest.mark.parametrize("flags", [[], ["--dask"]])
def test_the_large_data_script(flags):
    script = [sys.executable, ROOT / "docs" / "examples" / "large_data.py", "--samples", "120000"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run([*script, *flags], env=environment, capture_output=True, text=True)
    assert "12 points give features" in done.stdout and "large graph" not in done.stderr, (
        done.stderr
    )


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if python_blocks(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(python_blocks(page)), {})
