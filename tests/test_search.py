"""The search among local minima: how sparse and how low it ends, and what steers it."""

import json
from functools import cache

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import minima
import problems
import yardstick
from problems import (
    assert_minimum,
    components,
    kernel,
    pca,
    pca_eigenvalue,
    randn,
    sample,
    small_pca,
    solve,
    violation,
)

BEST_KNOWN = json.loads(minima.STORED.read_text())


@cache
def runs(**fields):
    return np.array([minima.run(case, **fields) for case in minima.cases()])


def test_the_default_comes_close_to_the_best_known_merits():
    gaps = minima.gaps(BEST_KNOWN, runs())
    assert len(gaps) == len(BEST_KNOWN)
    assert np.mean(gaps <= 0.01) >= 0.75 and gaps.mean() <= 0.015


def test_the_price_of_a_non_zero_keeps_supports_narrow(monkeypatch):
    kernels = [kernel(sample("moons", 400, seed), sharpness=3) for seed in range(8)]

    def non_zeros():
        found = (components(*pca(K), 0.005 * pca_eigenvalue(K), 4) for K in kernels)
        return sum(np.count_nonzero(result.W) for result in found)

    priced = non_zeros()
    monkeypatch.setattr("hecgd._NONZERO_PRICE", 0.0)
    assert priced < 0.9 * non_zeros()


def test_more_effort_ends_lower_and_none_is_a_single_checked_descent():
    scales = [max(abs(BEST_KNOWN[case.name]), abs(case.eigenvalue)) for case in minima.cases()]
    none, usual, more = (np.mean(runs(effort=effort)[:, 0] / scales) for effort in (0, 1, 4))
    assert none > usual + 0.02 and usual > more + 0.002
    assert_minimum(solve(*small_pca(200), effort=0), *small_pca(200)[1:])


def test_more_effort_lowers_the_price_of_a_non_zero():
    """The cluster costs 0.5 less than the lone variable, and has 19 more non-zeros."""
    D = scipy.linalg.block_diag(-11, np.full((20, 20), -1.525))
    usual, more = (solve(np.ones(21), np.eye(21), D, 1, effort=effort) for effort in (1, 10))
    assert_allclose([usual.elg[-1], more.elg[-1]], [-10, -10.5])


def test_reduction_is_as_sparse_as_the_matlab_iteration_and_no_costlier():
    ours, classic = runs(reduction=True), runs(reduction=True, method="classic")
    lower, widths = ours[:, 0] <= classic[:, 0] + 1e-9, ours[:, 1] / classic[:, 1]
    assert lower.mean() >= 0.9 and np.mean(lower & (widths <= 1)) >= 0.75
    assert np.exp(np.log(widths).mean()) <= 0.9


@pytest.mark.parametrize("threshold", [1e-3, 0.03, 0.1])
@pytest.mark.parametrize("M", [0, 3])
def test_reduction_ends_stationary_on_weights_that_are_all_large(M, threshold):
    (w, C, D, be), W = small_pca(300), randn(1, 300, M)
    result = solve(w, C, D, be / 10, W, reduction=True, tol=[1e-4, 1e-4, threshold])
    kept = np.flatnonzero(result.w)
    assert result.converged and np.abs(result.w[kept]).min() >= threshold
    assert violation(result.plg, C, W) < 1e-10
    C_kept, D_kept = C[np.ix_(kept, kept)], D[np.ix_(kept, kept)]
    W_kept = np.linalg.solve(C_kept, (C @ W)[kept])
    assert yardstick.optimality(result.w[kept], C_kept, D_kept, be / 10, W_kept) <= 1e-5


def test_reduction_falls_back_on_a_minimum_whose_constraints_need_no_small_weight():
    K = kernel(problems.patches("china.jpg", 300))
    found = components(*pca(K), 0.01 * pca_eigenvalue(K), 10, reduction=True)
    assert found.converged and np.abs(found.W[found.W != 0]).min() >= 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_the_digits_in_any_order(seed):
    """Textbook conjugate gradients reach a cost of -630, with no zeros."""
    K = kernel(np.random.default_rng(seed).permutation(load_digits().data))
    result = solve(randn(0, 1797), K, -K @ K, 2)
    assert result.elg[-1] <= -635 and np.count_nonzero(result.w) <= 45


@pytest.mark.parametrize("seed", range(8))
def test_a_lone_variable_does_not_hide_a_factor_that_many_share(seed):
    X = randn(seed, 300, 100) + 0.5 * randn(seed + 10, 300, 6) @ randn(seed + 20, 6, 100)
    X[:, 7 * seed] = 4 * randn(seed + 30, 300)
    D = -np.cov(X.T)
    values, vectors = np.linalg.eigh(D)
    be = -0.005 * values[0]
    assert solve(np.ones(100), np.eye(100), D, be).elg[-1] < yardstick.cost(vectors[:, 0], D, be)


def test_weights_do_not_cancel_on_close_points_where_a_tame_minimum_is_nearly_as_low():
    """Without the charge for cancelling, most of these end with weights in the hundreds."""
    largest = []
    for seed in range(12):
        K = kernel(sample("moons", 300, seed)[:, : 1 + seed % 2])
        result = solve(randn(seed, 300), *pca(K), 0.003 * pca_eigenvalue(K), randn(seed, 300, 2))
        largest.append(np.abs(result.w).max())
    assert np.sum(np.array(largest) > 100) <= 1


@pytest.mark.parametrize("effort", [0, 1])
def test_a_sparse_start_is_descended_from(effort):
    """Only the start knows of the two points, which are cheap together and dear apart."""
    N = 3000
    D = problems.banded(N, np.linspace(1, 2, N)).tolil()
    D[1700, 1700] = D[2900, 2900] = 50
    D[1700, 2900] = D[2900, 1700] = 49.9
    start = np.zeros(N)
    start[[1700, 2900]] = 1, -0.2
    result = solve(start, problems.banded(N), D, 0.1, effort=effort)
    assert result.converged and result.elg[0] > 20
    assert_allclose(result.elg[-1], 0.3)


def test_a_path_over_be_stays_in_the_basin_of_its_start():
    w, C, D, be = small_pca(300)
    w = solve(w, C, D, be, effort=3).w
    for factor in (1.02, 1.04):
        result = solve(w, C, D, factor * be, effort=0)
        assert_minimum(result, C, D, factor * be)
        assert abs(result.w @ C @ w) > 0.999


@pytest.mark.parametrize("effort", [0, 1])
def test_a_dense_start_sets_only_the_sign(effort):
    _, C, D, be = small_pca(200)
    first, second = (solve(randn(seed, 200), C, D, be, effort=effort).w for seed in (1, 2))
    assert_array_equal(np.abs(first), np.abs(second))


@pytest.mark.parametrize("name", ["digits", "moons"])
def test_twenty_components_are_each_a_minimum(name):
    K = kernel(sample(name, 400))
    eigenvalue = pca_eigenvalue(K)
    found = components(*pca(K), 0.01 * eigenvalue, 20)
    assert found.converged
    for j, w in enumerate(found.W.T):
        assert yardstick.optimality(w, *pca(K), 0.01 * eigenvalue, found.W[:, :j]) <= 1e-5


def test_a_wide_dense_W():
    (w, C, D, be), W = small_pca(200), randn(1, 200, 80)
    result = solve(w, C, D, be, W)
    assert_minimum(result, C, D, be, W)
    assert np.count_nonzero(result.w) > 80
