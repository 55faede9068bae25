import os
import shutil
import subprocess
from pathlib import Path

import pytest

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


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
