"""The search among supports, on problems that are too large to enumerate."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator

import hecgd
import problems
import supports
import yardstick
from problems import checked_components as components
from problems import matvec_only, randn

CASES = [case for seed in range(3) for case in supports.cases(seed)]
KINDS = list(dict.fromkeys(case.kind for case in CASES))


def mean_gap(kinds, **fields):
    own = [case for case in CASES if case.kind in kinds]
    return np.mean([supports.gap(case, supports.chosen(case, **fields)) for case in own])


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_comes_close_to_the_best_known_support(kind):
    assert mean_gap([kind]) <= (0.06 if kind == "kernel SFA" else 0.01)


def test_effort_widens_the_search():
    none, usual, more = (mean_gap(["kernel SFA"], effort=effort) for effort in (0, 1, 10))
    assert none > 2 * usual > 3 * more


@pytest.mark.parametrize(
    ("constant", "value", "kinds"),
    [
        ("_MOST_STARTS", 3, ["lagged features", "spatial patterns"]),
        ("_SWAPS", 0, ["kernel SFA"]),
        ("_MOST_TURNS", 0, ["clusters", "factors"]),
    ],
)
def test_each_part_of_the_search_earns_its_place(constant, value, kinds, monkeypatch):
    usual = mean_gap(kinds)
    monkeypatch.setattr(hecgd, constant, value)
    assert mean_gap(kinds) > 1.5 * usual + 0.001


def test_effort_enumerates_larger_problems(monkeypatch):
    case = CASES[0]
    triples = np.array(list(itertools.combinations(range(len(case.C)), 3)))
    C, D = (A[triples[:, :, None], triples[:, None]] for A in (case.C, case.D))
    best = np.linalg.eigvals(np.linalg.solve(C, D)).real.min()
    monkeypatch.delattr(hecgd._Selection, "_search")
    assert_allclose(supports.total(case, supports.chosen(case, effort=10)), best)


def test_several_clusters_are_each_found_whole():
    clusters = [share + (1 - share) * np.eye(5) for share in np.linspace(0.8, 0.3, 12)]
    D = -scipy.linalg.block_diag(*clusters)
    assert_array_equal(components(np.eye(60), D, 0, 3, max_support=15).support, np.arange(15))


def test_an_interval_of_a_chain():
    C, D = problems.banded(3000), problems.banded(3000, 2.0, -1.0)
    found = components(C, D, 0, 1, max_nonzero=25)
    assert_allclose(found.costs, 4 * np.sin(np.pi / 52) ** 2)


# ---- However the matrix is stored


@pytest.mark.parametrize("form", ["dense", "operator", "operator with a diagonal"])
@pytest.mark.parametrize("size", [4, 20])
def test_a_cluster_that_the_eigenvectors_do_not_show(size, form):
    support = np.sort(np.random.default_rng(size).permutation(5000)[:size])
    X = supports.wide(100, 5000, support, size) / 10
    D = -X.T @ X if form == "dense" else supports.minus_gram(X)
    if form == "operator with a diagonal":
        D.diagonal = -np.ones(5000)
    found = components(problems.banded(5000), D, 0, 1, max_nonzero=size)
    assert found.costs[0] <= -(np.linalg.norm(X[:, support], 2) ** 2) * (1 - 1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_wide_cca_with_a_ridge(seed):
    support = np.r_[250:265, 750:765]
    C, D = supports.linear_cca(*np.hsplit(supports.wide(150, 1000, support, seed), 2))
    found = components(C, D, 0, 1, max_nonzero=30)
    assert found.costs[0] <= 0.99 * yardstick.refit(C, D, support, 1)


def test_later_components_of_an_operator():
    X = 0.1 * randn(0, 60, 3000) / 60**0.5
    clusters = np.random.default_rng(1).permutation(3000)[:30].reshape(3, 10)
    for row, (cluster, strength) in enumerate(zip(clusters, [1, 0.3, 0.15], strict=True)):
        X[row, cluster] += strength
    found = components(problems.banded(3000), supports.minus_gram(X), 0, 3, max_support=30)
    assert_array_equal(found.support, np.sort(clusters.ravel()))


@pytest.mark.parametrize("limit", [{"max_nonzero": 10}, {"max_loss": 0.05}])
def test_one_cluster_in_a_large_sparse_matrix(limit):
    found = components(*supports.planted(100_000, 0), 0, 1, **limit)
    assert len(found.support) == 10
    assert_allclose(found.costs, -8.2)


@pytest.mark.parametrize("form", [scipy.sparse.csr_array, matvec_only])
@pytest.mark.parametrize("seed", range(6))
def test_a_penalty_finds_that_cluster_too(seed, form):
    C, D = supports.planted(5000, seed)
    assert_allclose(components(C, form(D), 0.05, 1).costs, -8.2 + 10 * 0.05)


def test_points_beyond_the_first_candidates_are_recruited(monkeypatch):
    C, D = problems.pca(problems.kernel(problems.sample("digits", 900)))
    whole = components(C, D, 0, 3, max_support=12).costs.sum()
    monkeypatch.setattr(hecgd, "_CANDIDATES", 60)
    monkeypatch.setattr(hecgd, "_PEAK_CANDIDATES", 20)
    assert components(C, D, 0, 3, max_support=12).costs.sum() <= 0.99 * whole


@pytest.mark.parametrize("name", ["C", "D"])
def test_an_operator_that_is_too_large_to_scan_needs_a_diagonal(name):
    identity = problems.banded(100_001)
    matrices = {"C": identity, "D": identity} | {name: aslinearoperator(identity)}
    with pytest.raises(ValueError, match=f"{name} is an operator.*100,000.*give it a `diagonal`"):
        problems.components(be=0, n_components=1, max_nonzero=5, **matrices)
