"""Agreement with runs of the .m files, and the kit that records and judges them."""

import re
import runpy
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.linalg
import scipy.sparse

import compare_runs
import mirror
from compare_runs import REFERENCE, checksum, judge, load_run
from problems import randn, small_pca, solve, spd

RUNS = sorted((REFERENCE / "runs").glob("*.mat"))
KIT = REFERENCE / "kit"
RECORD = "record_runs(getenv('code'), getenv('out'), getenv('own'), false)"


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
    assert verdict.faults == [] and verdict.compared >= 3


def verdicts_of_the_mirror(fault, monkeypatch):
    monkeypatch.setattr(compare_runs, "default_margin", lambda run: (0.0, 0))
    monkeypatch.setattr(compare_runs, "hecgd", partial(mirror.hecgd, fault))
    monkeypatch.setattr(compare_runs, "errsokm", cost := partial(mirror.errsokm, fault))
    return (judge(load_run(path, compare_runs.COSTS | {"errsokm": cost})) for path in RUNS)


def test_the_mirror_agrees_when_no_fault_is_planted(monkeypatch):
    assert [str(v) for v in verdicts_of_the_mirror(None, monkeypatch)] == ["ok"] * len(RUNS)


@pytest.mark.parametrize("fault", mirror.FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    symptom = mirror.FAULTS[fault]
    assert any(symptom in verdict.faults for verdict in verdicts_of_the_mirror(fault, monkeypatch))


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
        "sparse C": {"C": scipy.sparse.csc_array(spd(0, 50)), "opt": {"errfun": "errsokm"}},
    }
    for name, extra in problems.items():
        scipy.io.savemat(folder / f"{name}.mat", {"w": w, "C": C, "D": D, "be": be} | extra)
    return folder


def test_live_runs_of_new_problems(octave, own, tmp_path):
    octave(RECORD, code=REFERENCE, out=tmp_path / "out", own=own)
    verdicts = [judge(load_run(path)) for path in (tmp_path / "out").glob("*.mat")]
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


def test_files_that_are_not_runs_fail_by_name_and_hide_no_others(tmp_path, capsys):
    with pytest.raises(SystemExit):
        compare_runs.main([str(tmp_path)])
    whole = Path(shutil.copy(RUNS[0], tmp_path / "whole.mat")).read_bytes()
    partial_run = {k: v for k, v in scipy.io.loadmat(RUNS[0]).items() if k[0] != "_" and k != "plg"}
    scipy.io.savemat(tmp_path / "incomplete.mat", partial_run)
    scipy.io.savemat(tmp_path / "future.mat", {"format_version": 3})
    (tmp_path / "empty.mat").touch()
    (tmp_path / "truncated.mat").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "scrambled.mat").write_bytes(whole[:400] + whole[400:][::-1])
    (tmp_path / "hdf5.mat").write_bytes(whole[:124] + b"\0\2IM" + bytes(400))
    assert compare_runs.main([str(tmp_path)]) == 1
    table = capsys.readouterr().out
    rows = {line.split()[0]: line for line in table.splitlines()}
    causes = {"future": "is 3", "incomplete": "lacks plg", "hdf5": "-v7.3", "whole": " ok"}
    for name, cause in (
        causes | dict.fromkeys(["empty", "truncated", "scrambled"], "dama")
    ).items():
        assert cause in rows[name]
    assert "1 runs agree, 6 do not" in table


def test_a_users_cost_is_found_beside_their_problems_and_judged_once_it_is_ported(
    octave, tmp_path, capsys
):
    (own := tmp_path / "own").mkdir()
    (own / "mine.m").write_text(
        "function [E, G] = mine(w, b, be)\nE = b' * w + be' * w .^ 2; G = b + 2 * be .* w;\nend\n"
    )
    (costs := tmp_path / "my costs.py").write_text(
        "def mine(w, b, be):\n    return b @ w + be @ w**2, b + 2 * be * w\n"
    )
    w, b, be = randn(0, 3, 8, 1)
    opt = {"errfun": "mine", "symmetry": False, "verbose": False}
    scipy.io.savemat(own / "a.mat", {"w": w, "C": spd(0, 8), "D": b, "be": be**2, "opt": opt})
    octave(RECORD, code=REFERENCE, out=tmp_path / "out", own=own)
    assert compare_runs.main([str(tmp_path / "out")]) == 1
    table = capsys.readouterr().out
    assert "NOT COMPARED: give mine" in table and "0 runs agree, 0 do not, 1 not compared" in table
    assert compare_runs.main([str(tmp_path / "out"), "--costs", str(costs)]) == 0
    run = load_run(tmp_path / "out" / "own_a.mat", runpy.run_path(costs))
    assert judge(run).margin <= 0 and judge(run).compared >= 3


def test_whole_numbers_that_are_stored_as_small_integers(octave, tmp_path):
    """MATLAB narrows the stored values, and keeps the class double. So patch the class in."""
    (own := tmp_path / "own").mkdir()
    A = np.random.default_rng(0).integers(0, 4, (8, 8))
    numbers = {
        "w": A[0] * 30 + 7,
        "C": A @ A.T + 9 * np.eye(8),
        "D": 80 * A,
        "be": 3,
        "W": 70 * A[:, :2],
    }
    scipy.io.savemat(own / "a.mat", {k: np.asarray(v, float) for k, v in numbers.items()})
    octave(RECORD, code=REFERENCE, out=tmp_path, own=own)
    run = {k: v for k, v in scipy.io.loadmat(tmp_path / "own_a.mat").items() if k[0] != "_"}
    narrow = {name: run[name].astype(np.uint8) for name in ("w0", "C", "D", "be", "W")}
    scipy.io.savemat(path := tmp_path / "narrow.mat", run | narrow)
    flags = b"\6\0\0\0\x08\0\0\0"
    path.write_bytes(path.read_bytes().replace(flags + b"\x09\0", flags + b"\6\0"))
    assert scipy.io.loadmat(path)["C"].dtype == np.uint8
    assert judge(load_run(path)).faults == []


def test_the_margin_is_meaningful_when_the_dense_eigenvalue_is_zero():
    run = load_run(REFERENCE / "runs" / "sfa_sparse.mat")
    run.D = run.D - scipy.linalg.eigvalsh(run.D, run.C)[0] * run.C
    assert -1 <= compare_runs.default_margin(run)[0] <= 0


@pytest.mark.parametrize(
    "mistake",
    [
        lambda w, D, be: compare_runs.cost_ripple(w, D, 0),
        lambda w, D, be: (compare_runs.cost_ripple(w, D, be)[0], (D + D.T) @ w),
    ],
    ids=["no penalty", "none in the gradient"],
)
def test_a_cost_that_was_ported_wrongly_fails_whoever_wrote_the_m_files(mistake):
    run = load_run(REFERENCE / "runs" / "ripple_whole.mat", {"cost_ripple": mistake})
    run.source_hash = 0
    assert "another cost or gradient" in str(judge(run))


def test_format_1_shows_a_wrong_cost_by_its_log():
    costs = {"cost_ripple": lambda w, D, be: compare_runs.cost_ripple(w, D, 0)}
    run = load_run(Path(__file__).parent / "data" / "format_1.mat", costs)
    assert "another cost or gradient" in str(judge(run))


def test_the_margin_is_that_of_the_porters_call():
    run = load_run(REFERENCE / "runs" / "page_pca_reduction_W.mat")
    run.be /= 10
    ours = solve(run.w0, run.C, run.D, run.be, run.W, run.opt)
    plain = solve(run.w0, run.C, run.D, run.be, run.W)
    assert np.count_nonzero(ours.w) < np.count_nonzero(plain.w)
    assert judge(run).nonzeros == f"{np.count_nonzero(ours.w)}/{np.count_nonzero(run.w)}"


@pytest.mark.parametrize(("closing", "text"), [(10, "ok: .*effort=10"), (1e3, "FAIL: margin")])
def test_a_higher_minimum_fails_only_if_no_effort_closes_the_gap(closing, text, monkeypatch):
    def margin(run, effort=1):
        return 0.01 * (effort < closing), 5

    monkeypatch.setattr(compare_runs, "default_margin", margin)
    assert re.match(text, str(judge(load_run(RUNS[0]))))


def test_no_problem_stops_the_recording_of_others(octave, tmp_path, capsys):
    (own := tmp_path / "own").mkdir()
    (own / "mine.m").write_text("function [E, G] = mine(w, D, be)\nE = D.b' * w; G = D.b;\nend\n")
    (costs := tmp_path / "costs.py").write_text("def mine(w, D, be): return D['b'] @ w, D['b']\n")
    opt = {"errfun": "mine", "symmetry": False, "verbose": False}
    problem = {"w": [1.0, 1], "C": np.eye(2), "D": {"b": [[3.0], [4]]}, "be": 0, "opt": opt}
    scipy.io.savemat(own / "struct.mat", problem)
    scipy.io.savemat(own / "lacking.mat", {"w": 1})
    scipy.io.savemat(own / "odd.mat", problem | {"C": "text"})
    (own / "damaged.mat").write_text("?")
    octave(RECORD, code=REFERENCE, out=tmp_path / "out", own=own)
    assert compare_runs.main([str(tmp_path / "out"), "--costs", str(costs)]) == 1
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert rows["own_struct"].endswith(" ok") and "must hold w, C, D" in rows["own_lacking"]
    assert all("FAIL: the recording stopped" in rows[name] for name in ("own_odd", "own_damaged"))


def test_a_cost_that_is_complex_outside_its_domain(octave, tmp_path):
    """The start has a negative weight until W is taken out of it."""
    (own := tmp_path / "own").mkdir()
    (own / "mine.m").write_text(
        "function [E, G] = mine(w, D, be)\nE = -D' * log(w); G = -D ./ w;\nend\n"
    )
    opt = {"errfun": "mine", "symmetry": False, "verbose": False}
    problem = {"w": [3, -0.5, 1], "C": np.eye(3), "D": [1.0, 2, 3], "be": 0, "W": [1.0, -1, 0]}
    scipy.io.savemat(own / "a.mat", problem | {"opt": opt}, oned_as="column")
    octave(RECORD, code=REFERENCE, out=tmp_path, own=own)

    def verdict(cost):
        return str(judge(load_run(tmp_path / "own_a.mat", {"mine": cost})))

    assert verdict(lambda w, D, be: (-D @ np.log(w), -D / w)) == "ok"
    assert "another cost" in verdict(lambda w, D, be: (-D @ np.log(w), -1 / w))


def test_folders_may_be_string_objects(octave, own, tmp_path):
    """Octave has no string class. This one, like MATLAB's, is not a char array until converted."""
    (tmp_path / "quoted.m").write_text(
        "classdef quoted\nproperties\ntext\nend\nmethods\n"
        "function s = quoted(text), s.text = text; end\n"
        "function text = char(s), text = s.text; end\nend\nend\n"
    )
    code = "addpath(getenv('here'));" + re.sub(r"getenv\(.*?\)", r"quoted(\g<0>)", RECORD)
    octave(code, here=tmp_path, code=REFERENCE, out=tmp_path / "out", own=own)
    assert [load_run(path).failure for path in (tmp_path / "out").glob("*.mat")] == [""] * 5
