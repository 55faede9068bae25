import math
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest

import errsokm

ROOT = Path(__file__).resolve().parents[1]


@pytest.fixture(scope="session")
def octave():
    """Run Octave code. Keywords reach it through getenv, so that they stay text."""
    if not shutil.which("octave-cli"):
        pytest.skip("Octave is not installed")

    def run(code, /, **texts):
        command = ["octave-cli", "--norc", "--eval", "addpath('matlab_reference/kit');" + code]
        environment = os.environ | {name: str(text) for name, text in texts.items()}
        done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr

    return run


@pytest.fixture
def second_thread(monkeypatch):
    """Yield a size at which dense products use a second thread, and fail unless one is started."""
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda self: (started.append(1), start(self)))
    yield math.isqrt(errsokm._THREADED) + 1
    assert started, "the second thread never ran"


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
