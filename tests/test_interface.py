"""What hecgd returns, and what its options do."""

import dataclasses
import inspect
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import yardstick
from errsokm import errsokm
from hecgd import ConvergenceWarning, _Options, hecgd, hecgd_components
from problems import assert_descends, randn, small_pca, solve, violation

methods = pytest.mark.parametrize("method", ["auto", "classic"])


@methods
@pytest.mark.parametrize("shape", [(60,), (60, 1), (1, 60)])
def test_the_result(shape, method):
    start, C, D, be = small_pca()
    W = randn(1, 60, 2)
    result = solve(start.reshape(shape), C, D, be, W, method=method)
    w, elg, plg = result
    assert w is result.w is result[0] and elg is result.elg and plg is result.plg
    assert w.shape == shape and plg.shape == (60, len(elg)) and elg.ndim == 1
    assert_array_equal(plg[:, -1], w.ravel())
    assert_allclose(elg, [yardstick.cost(point, D, be) for point in plg.T], rtol=1e-11)
    assert violation(plg, C, W) < 1e-12
    assert_descends(result, D, be)
    start = start - W @ np.linalg.solve(W.T @ C @ W, W.T @ C @ start)
    assert_allclose(plg[:, 0], start / np.sqrt(start @ C @ start), rtol=0, atol=1e-12)
    assert len(repr(result)) < 100 and f"converged={result.converged}," in repr(result)
    assert result.message.startswith("Not converged") == (not result.converged)
    assert_array_equal(pickle.loads(pickle.dumps(result)).plg, plg)


@methods
def test_runs_repeat_exactly_and_leave_their_inputs_alone(method):
    w, C, D, be = small_pca(200)
    arrays = [w, C, D, randn(1, 200, 2)]
    copies = [array.copy() for array in arrays]
    first, second = (solve(w, C, D, be, arrays[3], method=method, reduction=True) for _ in "12")
    assert_array_equal(first.plg, second.plg)
    for array, copy in zip(arrays, copies, strict=True):
        assert_array_equal(array, copy)
        assert array.flags.writeable


@methods
def test_every_form_of_W(method):
    problem, W = small_pca(), randn(1, 60, 2)

    def run(W):
        return solve(*problem, W, method=method, Nit=3 if method == "classic" else 100).w

    for empty in ([], np.empty((0, 0)), np.empty((60, 0)), np.zeros(60)):
        assert_allclose(run(empty), run(None), rtol=0, atol=1e-9)
    for vector in (W[:, 0], W[:, :1].T, list(W[:, 0])):
        assert_array_equal(run(vector), run(W[:, :1]))
    dependent = np.c_[1e-9 * W[:, 0], W.sum(axis=1), 1e9 * W, np.zeros(60), np.tile(W, 40)]
    assert_allclose(run(dependent), run(W), rtol=0, atol=1e-7)


@pytest.mark.parametrize("name", [option.name for option in dataclasses.fields(_Options)])
def test_each_field_is_a_named_keyword_that_is_read(name):
    for function, arguments in ((hecgd, (1, 1, 1, 0)), (hecgd_components, (1, 1, 0, 1))):
        assert name in inspect.signature(function).parameters
        with pytest.raises((TypeError, ValueError), match=name):
            function(*arguments, **{name: "bad"})


@methods
def test_verbose(method, capsys):
    result = hecgd(*small_pca(), method=method)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == len(result.elg) and result.message in lines[-1]
    hecgd(*small_pca(), [], {"verbose": True, "method": method}, verbose=False)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "fields", [{"be": 0}, {"be": 0.1}, {"be": 0, "errfun": lambda *a: errsokm(*a)}]
)
def test_auto_warns_at_its_limit_and_returns_its_best_point(fields):
    w, C, D, _ = small_pca(300)
    with pytest.warns(ConvergenceWarning, match=r"Nit \(optimality \d\.\de") as caught:
        result = solve(w, C, D, Nit=2, Nit_inner=2, **fields)
    assert caught[0].filename.endswith("problems.py")
    assert not result.converged and result.optimality > 1e-6
    assert len(result.elg) <= 3 and result.elg[-1] < result.elg[0]
    assert violation(result.plg, C) < 1e-12


def test_classic_is_silent_at_its_limit():
    result = solve(*small_pca(), method="classic", Nit=4)
    assert not result.converged and len(result.elg) == 5


def test_tol_tightens_auto_and_never_loosens_it():
    w, C, D, be = small_pca(300)
    assert solve(w, C, D, be, tol=[1, 1, 0]).optimality <= 1e-6
    assert solve(w, C, D, be, tol=[0, 0, 0]).optimality <= 1e-11
    assert solve(w, C, D, 0, tol=[0, 0, 0]).converged


@pytest.mark.parametrize("tol", [[1e-10, 1e-4, 0], [1e-4, 1e-10, 0]])
def test_either_tolerance_tightens_auto(tol):
    def quadratic(w, D, be):
        return w @ D @ w, 2 * D @ w

    w, C, D, _ = small_pca(100)
    usual, tight = (solve(w, C, D, 0, errfun=quadratic, **f) for f in ({}, {"tol": tol}))
    assert tight.optimality < 1e-10 < usual.optimality


def test_three_thousand_classic_iterations_do_not_drift():
    (w, C, D, be), W = small_pca(100), randn(1, 100, 3)
    result = solve(w, C, D, be, W, method="classic", Nit=3000, tol=[0, 0, 0])
    assert len(result.elg) == 3001
    assert_descends(result, D, be)
    assert violation(result.plg, C, W) < 1e-12


@methods
@pytest.mark.parametrize("be", [0, 0.003])
def test_reduction(be, method):
    (w, C, D, _), W = small_pca(), randn(1, 60, 3)
    plain = solve(w, C, D, be, W, method=method).w
    result = solve(w, C, D, be, W, method=method, reduction=True, tol=[1e-4, 1e-4, 0.02])
    assert np.count_nonzero(result.w) < np.count_nonzero(plain)
    assert np.abs(result.w[result.w != 0]).min() >= 0.02
    assert violation(result.plg, C, W) < 1e-12
    assert_allclose(result.elg[-1], yardstick.cost(result.w, D, be))


@pytest.mark.parametrize("be", [0, 0.003])
def test_a_threshold_that_no_admissible_point_meets(be):
    problem, fields = (*small_pca()[:3], be, randn(1, 60, 3)), {"tol": [1e-4, 1e-4, 1e9]}
    with pytest.warns(ConvergenceWarning, match=r"weights below tol\[2\] are left"):
        result = solve(*problem, reduction=True, **fields)
    assert not result.converged and violation(result.plg, problem[1], problem[4]) < 1e-12
    plain, refused = (solve(*problem, method="classic", reduction=r, **fields) for r in (0, 1))
    assert_array_equal(refused.w, plain.w)
    assert not refused.converged
