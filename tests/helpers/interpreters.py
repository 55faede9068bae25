"""Copies of the two files, and new interpreters that run code beside them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

ROOT = Path(__file__).resolve().parents[2]
PRELUDE = """
import os, sys
import numpy as np

def check(module, N=5):
    result = module.hecgd(np.ones(N), np.eye(N), np.diag(np.arange(1.0, N + 1)), 0.5, verbose=False)
    assert result.converged and abs(result.elg[-1] - 1.5) < 1e-12, result
    return result.w

def misses(module):
    kernels = [k for m in (module, module.base) for k in vars(m).values() if hasattr(k, "py_func")]
    return sum(len(k.stats.cache_misses) for k in kernels)
"""


def vendor(root, package="pkg"):
    folder = root / package / "_vendor"
    folder.mkdir(parents=True)
    for parent in (folder, folder.parent):
        (parent / "__init__.py").touch()
    for name in ("hecgd.py", "errsokm.py"):
        shutil.copy(ROOT / name, folder)
    return folder


def launch(folder, code, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"} | variables
    command = [sys.executable, "-c", PRELUDE + dedent(code)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, cwd=folder, env=environment, **pipes)


def run(folder, code, **variables):
    with launch(folder, code, **variables) as process:
        try:
            output = process.communicate(timeout=300)[0]
        finally:
            process.kill()
    assert process.returncode == 0, output
    return output
