"""Agreement with runs of the .m files, and the kit that records and judges them."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse

import compare_runs
from compare_runs import REFERENCE, checksum, judge, load_run
from problems import randn, small_pca, spd

RUNS = sorted((REFERENCE / "runs").glob("*.mat"))
KIT = REFERENCE / "kit"
RECORD = "record_runs(getenv('code'), getenv('out'), getenv('own'))"


def test_there_are_enough_runs_and_they_are_small():
    assert len(RUNS) >= 40
    assert sum(path.stat().st_size for path in RUNS) < 5e6


@pytest.mark.parametrize("path", RUNS, ids=lambda path: path.stem)
def test_stored_run(path):
    run = load_run(path)
    assert run.source_hash == compare_runs.reference_hash(), "stale: see docs/parity.md"
    assert run.kit_hash == checksum(KIT / "record_runs.m", KIT / "stock_problems.m"), "stale"
    assert run.program == "Octave" and run.program_version
    verdict = judge(run)
    assert verdict.faults == []
    assert verdict.compared >= min(3, np.size(run.elg) - 1)


def test_a_run_recorded_in_format_1_still_opens_whole():
    """This file is never made again. It stands for the runs that users have stored."""
    run = load_run(Path(__file__).parent / "data" / "format_1.mat")
    assert run.W.shape == (20, 3) and run.cost is compare_runs.cost_ripple
    assert run.plg.shape == run.twin_plg.shape == (20, len(run.elg))
    verdict = judge(run)
    assert verdict.faults == [] and verdict.shared >= 3


FAULTS = {
    "Fletcher-Reeves": (
        "hecgd",
        "(square - _dot(g, old, free)) / old_square",
        "square / old_square",
    ),
    "no transport": ("hecgd", "(cos * tangent[0, i] - sin * point[0, i])\n", "tangent[0, i]\n"),
    "restart off by one": (
        "hecgd",
        "iteration % self.Nit_restart == 0",
        "iteration % self.Nit_restart == 1",
    ),
    "no re-projection": ("hecgd", "_basis(self.ellipsoid.plain_normals * keep), keep]", "keep]"),
    "wrong interval": ("hecgd", "(8 if self.symmetry else 4)", "(4 if self.symmetry else 8)"),
    "either tolerance stops": ("hecgd", "if settled and np.abs", "if settled or np.abs"),
    "gradient without D'": ("errsokm", "else (left + right) / 2", "else left"),
    "sign(0) = 1": ("errsokm", "(w[i] > 0) - (w[i] < 0)", "(w[i] >= 0) - (w[i] < 0)"),
}
FIND_FAULTS = """
import sys, compare_runs
compare_runs.default_margin = lambda run: 0.0  # No fault is in it, and it is slow to compile.
compare_runs.main(sys.argv[1:])
"""


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    module, right, wrong = FAULTS[fault]
    for name in ("hecgd", "errsokm"):
        source = (REFERENCE.parent / f"{name}.py").read_text()
        if name == module:
            assert source.count(right) == 1
            source = source.replace(right, wrong)
        (tmp_path / f"{name}.py").write_text(source)
    script = f"import sys; sys.path.append(sys.argv.pop()){FIND_FAULTS}"
    command = [sys.executable, "-c", script, REFERENCE / "runs", KIT]
    table = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    assert "FAIL: errsokm" in table or "FAIL: plg" in table


@pytest.fixture
def own(tmp_path):
    folder = tmp_path / "Ann's [own] problems"
    folder.mkdir()
    w, C, D, be = small_pca(50, seed=7)
    W, reduction = randn(1, 50, 2), {"reduction": True, "verbose": False}
    problems = {
        "plain": {},
        "with W": {"W": W},
        "reduced": {"opt": reduction},
        "reduced with W": {"W": W, "opt": reduction},
        "sparse C": {"C": scipy.sparse.csc_matrix(spd(0, 50)), "opt": {"errfun": "errsokm"}},
    }
    for name, extra in problems.items():
        scipy.io.savemat(folder / f"{name}.mat", {"w": w, "C": C, "D": D, "be": be} | extra)
    return folder


def test_live_runs_of_new_problems(octave, own, tmp_path):
    octave(RECORD, code=REFERENCE, out=tmp_path / "out", own=own)
    verdicts = [judge(load_run(path)) for path in (tmp_path / "out").glob("own_*.mat")]
    assert len(verdicts) == 5
    assert all(verdict.faults == [] and verdict.compared >= 3 for verdict in verdicts)


GOLDEN_SECTION = """a = fminbnd(along, -span / 64, span / 64);
    if along(a) >= E, a = 0; end"""
OTHER_AUTHORS = {
    "hecgd.m": {
        "a = line_search(along, E, G' * u, span, opt.Nit_inner);": GOLDEN_SECTION,
        "    if settled, break; end\nend\n": "    if settled, break; end\nend\n"
        "elg = elg(2:end)';\nplg = plg(:, 2:end)';\n",
    }
}
WRONG_COST = {"errsokm.m": {"be * ratio * sum(abs(w))": "be * sum(abs(w))"}}
NO_CONSTRAINT = {"hecgd.m": {"W = zeros(N, 0); end\n": "end\nW = zeros(N, 0);\n"}}
REFUSES = {"hecgd.m": {"w = w(:);": "error('no licence');"}}


@pytest.mark.parametrize(
    ("edits", "status", "text"),
    [
        (OTHER_AUTHORS, 0, " 0 do not"),
        (WRONG_COST, 1, "FAIL: errsokm"),
        (NO_CONSTRAINT, 1, "FAIL: constraints"),
        (REFUSES, 1, "stopped: no licence"),
    ],
)
def test_the_kit_on_other_files(edits, status, text, octave, own, tmp_path, capsys):
    code, out = tmp_path / """Roland's "m" files""", tmp_path / "Roland's runs"
    code.mkdir()
    for name in ("hecgd.m", "errsokm.m"):
        source = (REFERENCE / name).read_text()
        for old, new in edits.get(name, {}).items():
            assert old in source
            source = source.replace(old, new)
        (code / name).write_text(source)
    octave("addpath('matlab_reference');" + RECORD, code=code, out=out, own=own)
    assert compare_runs.main([str(out)]) == status
    assert text in capsys.readouterr().out


def test_logs_of_any_orientation_and_length_are_followed():
    run = load_run(REFERENCE / "runs" / "symmetric_dense.mat")
    run.source_hash, plg = 0, run.plg
    for run.plg, shared in [(plg.T[1:21], 20), (plg[:, :8], 7), (plg[:, 1], 1), (np.empty(0), 0)]:
        verdict = judge(run)
        assert verdict.faults == [] and verdict.shared == shared


def test_files_that_are_not_runs_fail_by_name(tmp_path, capsys):
    with pytest.raises(SystemExit):
        compare_runs.main([str(tmp_path)])
    shutil.copy(RUNS[0], tmp_path)
    scipy.io.savemat(tmp_path / "future.mat", {"format_version": 2})
    (tmp_path / "empty.mat").touch()
    assert compare_runs.main([str(tmp_path)]) == 1
    table = capsys.readouterr().out
    assert "format_version is 2" in table and "1 runs agree, 2 do not" in table
