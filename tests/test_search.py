"""The search among local minima: how low it ends, and what steers it."""

import itertools
import json

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import minima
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
)

BEST_KNOWN = json.loads(minima.STORED.read_text())


def test_the_default_comes_close_to_the_best_known_costs():
    gaps = minima.gaps(BEST_KNOWN)
    assert len(gaps) == len(BEST_KNOWN)
    assert np.mean(gaps <= 0.01) >= 0.75 and gaps.mean() <= 0.015


def test_more_effort_ends_lower_and_none_is_a_single_checked_descent():
    cases = [case for case in minima.cases() if case.W.shape[1] == 8][::3]
    totals = []
    for effort in (0, 1, 4):
        totals.append(sum(minima.gap(c, BEST_KNOWN[c.name], effort=effort) for c in cases))
    assert totals[0] > totals[1] + 0.1 and totals[1] >= totals[2] - 0.01
    assert_minimum(solve(*small_pca(200), effort=0), *small_pca(200)[1:])


def test_a_close_pair_as_ballast_is_found():
    K = kernel(np.r_[(X := randn(0, 200, 30)), X[:1] + 0.25 * randn(1, 1, 30)], sharpness=1.5)
    result = solve(randn(0, 201), *pca(K, centred=False), 0.01 * pca_eigenvalue(K, centred=False))
    assert set(np.argsort(-np.abs(result.w))[:2]) == {0, 200} and result.w[0] * result.w[200] < 0


@pytest.mark.parametrize("seed", range(3))
def test_the_digits_in_any_order(seed):
    K = kernel(np.random.default_rng(seed).permutation(load_digits().data))
    assert solve(randn(0, 1797), K, -K @ K, 2).elg[-1] <= -639


def test_weights_do_not_cancel_on_close_points_where_a_tame_minimum_is_nearly_as_low():
    """Without the charge for cancelling, most of these end with weights in the hundreds."""
    largest = []
    for seed in range(12):
        K = kernel(sample("moons", 300, seed)[:, : 1 + seed % 2])
        result = solve(randn(seed, 300), *pca(K), 0.003 * pca_eigenvalue(K), randn(seed, 300, 2))
        largest.append(np.abs(result.w).max())
    assert np.sum(np.array(largest) > 100) <= 1


def test_a_slight_gain_does_not_triple_the_support():
    """Without the charge for width, these three use 130 to 210 points, for 0.5% of the cost."""
    K = kernel(load_digits().data)
    be = 0.01 * pca_eigenvalue(K)
    sizes = [len(components(*pca(K), be * (1 + 1e-9 * k), 3).support) for k in range(5)]
    assert np.median(sizes) < 100 and max(sizes) < 200


@pytest.mark.parametrize("effort", [0, 1])
def test_a_sparse_start_is_descended_from(effort):
    """Only the start knows of the two points, which are cheap together and dear apart."""
    N = 3000
    D = scipy.sparse.diags(np.linspace(1, 2, N)).tolil()
    D[1700, 1700] = D[2900, 2900] = 50
    D[1700, 2900] = D[2900, 1700] = 49.9
    start = np.zeros(N)
    start[[1700, 2900]] = 1, -0.2
    result = solve(start, scipy.sparse.identity(N), D, 0.1, effort=effort)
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
def test_no_component_is_clearly_beaten_by_a_later_one(name):
    K = kernel(sample(name, 400))
    eigenvalue = pca_eigenvalue(K)
    found = components(*pca(K), 0.01 * eigenvalue, 20)
    excess = max(a - b for a, b in itertools.combinations(found.costs, 2))
    assert found.converged and excess <= 0.01 * eigenvalue
    for j, w in enumerate(found.W.T):
        assert yardstick.optimality(w, *pca(K), 0.01 * eigenvalue, found.W[:, :j]) <= 1e-5


def test_a_wide_dense_W():
    (w, C, D, be), W = small_pca(200), randn(1, 200, 80)
    result = solve(w, C, D, be, W)
    assert_minimum(result, C, D, be, W)
    assert np.count_nonzero(result.w) > 80
