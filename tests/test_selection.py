"""Asking for sparsity directly: max_nonzero, max_support and max_loss."""

import itertools

import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose
from sklearn.datasets import load_digits

import problems
import yardstick
from hecgd import ConvergenceWarning
from problems import checked_components as components
from problems import kernel, matvec_only, pca, randn, sample, small_pca

# ---- max_support


@pytest.mark.parametrize(
    ("count", "budget", "share"), [(1, 10, 0.945), (5, 20, 0.92), (10, 40, 0.945)]
)
def test_share_of_the_digits_variance(count, budget, share):
    C, D = pca(kernel(load_digits().data))
    result = components(C, D, 0, count, max_support=budget)
    assert len(result.support) <= budget
    assert result.costs.sum() / components(C, D, 0, count).costs.sum() >= share


@pytest.mark.parametrize("seed", range(24))
def test_a_budget_is_solved_exactly_and_is_no_worse_than_greedy(seed):
    count, budget = [(1, 1), (1, 6), (3, 3), (4, 12)][seed % 4]
    C, D = pca(kernel(sample(["wine", "moons", "diabetes"][seed % 3], 150, seed)))
    if seed >= 12:
        C, D = problems.spd(seed, 80), problems.spd(seed + 1, 80) - seed % 3 / 3 * np.eye(80)
    result = components(C, D, 0, count, max_support=budget)
    assert len(result.support) <= budget
    assert_allclose(result.costs.sum(), yardstick.refit(C, D, result.support, count), rtol=1e-9)
    greedy = yardstick.refit(C, D, yardstick.greedy_support(C, D, budget, count), count)
    assert result.costs.sum() <= greedy + 1e-9 * abs(greedy)


@pytest.fixture(params=["enumerated", "searched"])
def either_route(request, monkeypatch):
    if request.param == "searched":
        monkeypatch.setattr("hecgd._ENUMERATED", 0)


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("budget", range(1, 14))
def test_sparse_pca_of_wine_is_the_best_of_all_supports(budget):
    C, D = np.eye(13), -np.corrcoef(sample("wine", 178).T)
    supports = itertools.combinations(range(13), budget)
    best = min(np.linalg.eigvalsh(D[np.ix_(s, s)])[0] for s in supports)
    assert_allclose(components(C, D, 0, 1, max_support=budget).costs, best, rtol=1e-9)


@pytest.mark.usefixtures("either_route")
def test_small_budgets_for_sfa_are_near_the_best_of_all_supports():
    misses = 0
    for seed in range(20):
        C, D = problems.sfa(kernel(np.cumsum(randn(seed, 14, 2), axis=0)), 1e-8)
        budget, count = 3 + seed % 2, 1 + seed % 3 // 2
        best = min(
            yardstick.refit(C, D, s, count) for s in itertools.combinations(range(14), budget)
        )
        misses += problems.components(C, D, 0, count, max_support=budget).costs.sum() > 1.1 * best
    assert misses <= 1


@pytest.mark.parametrize("count", [5, 60])
def test_a_budget_that_moves_in_batches_is_as_good_as_greedy(count):
    C, D = pca(kernel(sample("digits", 130)))
    result, dense = components(C, D, 0, count, max_support=75), components(C, D, 0, count)
    greedy = yardstick.refit(C, D, yardstick.greedy_support(C, D, 75, count), count)
    assert len(result.support) == 75
    assert result.costs.sum() - dense.costs.sum() <= 1.05 * (greedy - dense.costs.sum())


def test_a_budget_with_a_penalty():
    _, C, D, be = small_pca(200)
    tight = components(C, D, be, 3, max_support=9)
    assert len(tight.support) <= 9
    assert_allclose(tight.costs, [yardstick.cost(w, D, be) for w in tight.W.T])


# ---- Against enumeration, and on problems that mislead a greedy choice


def best_of_all(C, D, size, count, W):
    def total(points):
        normals = (C @ W)[points]
        Z = scipy.linalg.null_space(normals.T, 1e-10) if normals.any() else np.eye(size)
        values = scipy.linalg.eigvalsh(*(Z.T @ A[np.ix_(points, points)] @ Z for A in (D, C)))
        return values[:count].sum() if len(values) >= count else np.inf

    return min(map(total, map(list, itertools.combinations(range(len(C)), size))))


@pytest.mark.usefixtures("either_route")
@pytest.mark.parametrize("size", [4, 5])
def test_counts_on_a_small_problem_are_the_best_of_all_supports(size):
    C, D = np.eye(13), -np.corrcoef(sample("wine", 178).T)
    found = components(C, D, 0, size, max_nonzero=size)
    best = [best_of_all(C, D, size, 1, found.W[:, :j]) for j in range(size)]
    assert_allclose(found.costs, best, rtol=1e-6)


@pytest.mark.parametrize("M", [0, 2])
def test_the_local_search_comes_close_to_the_best_of_all_supports(M, monkeypatch):
    monkeypatch.setattr("hecgd._ENUMERATED", 0)
    shares = []
    for seed in range(10):
        (_, C, D, _), count = small_pca(13, seed), 1 + seed % 2
        W = scipy.linalg.eigh(D, C)[1][:, :M]
        found = components(C, D, 0, count, W=W, max_support=5)
        shares.append(found.costs.sum() / best_of_all(C, D, 5, count, W))
    assert max(shares) <= 1 + 1e-9 and np.mean(shares) >= 0.995


@pytest.mark.parametrize("mixing", [0, 1e3])
def test_a_slow_feature_under_constraints(mixing):
    """W is held as well where its columns are close to each other."""
    K = kernel(np.sin(np.cumsum(0.3 * randn(3, 400, 3), axis=0)))
    C, D = problems.sfa(K)
    dense = components(C, D := D + 1e-4 * K, 0, 4)
    W = dense.W[:, :3] @ (np.eye(3) + mixing)
    assert components(C, D, 0, 1, W=W, max_support=30).costs[0] < 1.05 * dense.costs[3]


@pytest.mark.parametrize("seed", range(4))
def test_planted_variables_in_wide_cca(seed):
    X = randn(seed, 200, 800)
    planted = np.r_[40:44, 470:474]
    X[:, planted] += randn(seed + 9, 200, 1)
    S = np.corrcoef(X.T)
    C = scipy.linalg.block_diag(S[:400, :400], S[400:, 400:])
    found = components(C, C - S, 0, 1, max_support=8)
    assert found.costs[0] <= yardstick.refit(C, C - S, planted, 1) + 0.01
    assert_allclose(components(C, C - S, 0, 1, max_support=2).costs, -np.abs(C - S).max())


@pytest.mark.parametrize("size", [3, 6, 12, 24])
@pytest.mark.parametrize("moments", [np.cov, np.corrcoef])
def test_one_component_matches_the_truncated_power_method_from_every_column(moments, size):
    R = moments(problems.patches("china.jpg", 500, 12).T)
    found = components(np.eye(len(R)), -R, 0, 1, max_support=size)
    assert -found.costs[0] >= 0.995 * yardstick.truncated_power(R, size)


# ---- max_nonzero and max_loss

FORMS = pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, matvec_only])


@FORMS
@pytest.mark.parametrize("be", [0, 0.01])
def test_a_count_for_each_component(be, form):
    (_, C, D, _), W, counts = small_pca(150), randn(1, 150, 2), [6, 20, 9, 150]
    found = components(form(C), form(D), be, 4, W=W, max_nonzero=counts)
    sizes = np.count_nonzero(found.W, axis=0)
    assert np.all(sizes <= counts) and (be or sizes.tolist() == counts)
    assert problems.violation(found.W, C, W) < 1e-10
    assert_allclose(found.costs, [yardstick.cost(w, D, be) for w in found.W.T])
    alone = components(C, D, be, 1, W=np.c_[W, found.W[:, 0]], max_support=20)
    assert_allclose(found.costs[1], alone.costs[0], rtol=0.01)


def test_counts_within_shared_points():
    found = components(*small_pca(150)[1:3], 0, 4, max_nonzero=8, max_support=12)
    assert len(found.support) <= 12 and np.count_nonzero(found.W, axis=0).tolist() == [8] * 4


def test_a_count_that_the_constraints_do_not_allow():
    with pytest.raises(ValueError, match=r"max_nonzero of component 4 is 3.*C-orthog.*at least 4"):
        components(*small_pca(150)[1:3], 0, 5, max_nonzero=3)
    # Components on separate variables need no room for each other.
    found = components(np.eye(400), -np.cov(randn(0, 400, 50)), 0, 5, max_nonzero=1)
    assert_allclose(found.costs, np.sort(-np.cov(randn(0, 400, 50)).diagonal())[:5])


@FORMS
@pytest.mark.parametrize(("method", "loss"), [("pca", 0.05), ("pca", 0.3), ("sfa", 0.05)])
def test_the_fewest_points_within_a_loss(method, loss, form):
    K = kernel(np.sin(np.cumsum(0.3 * randn(0, 200, 4), axis=0)))
    C, D = pca(K) if method == "pca" else np.add(problems.sfa(K), [0 * K, 1e-4 * K])
    dense, found = (components(form(C), form(D), 0, 3, max_loss=share) for share in (None, loss))
    target = dense.costs.sum() + loss * abs(dense.costs.sum())
    assert found.costs.sum() <= target
    fewer = int(len(found.support) / 1.1 - 1e-9)
    assert fewer < 3 or components(C, D, 0, 3, max_support=fewer).costs.sum() > target


def test_no_loss_needs_no_more_points_than_the_rank():
    X = randn(0, 300, 6)
    found = components(*pca(X @ X.T), 0, 2, max_loss=0)
    assert len(found.support) <= 6
    assert_allclose(found.costs, components(*pca(X @ X.T), 0, 2).costs, rtol=1e-8)


def test_a_dense_solve_that_stops_short_is_returned_with_its_warning():
    _, C, D, _ = small_pca(400)
    with pytest.warns(ConvergenceWarning, match="Nit"):
        found = problems.components(C, D, 0, 2, max_loss=0.2, Nit=1, Nit_inner=1)
    assert not found.converged and len(found.support) == 400


def test_a_loss_that_needs_too_many_points(monkeypatch):
    monkeypatch.setattr("hecgd._MAX_BUDGET", 20)
    with pytest.raises(ValueError, match=r"max_loss \(0.001\) needs over 20 points"):
        components(*small_pca(150)[1:3], 0, 3, max_loss=0.001)


@pytest.mark.parametrize("limit", [{"max_nonzero": 5}, {"max_support": 5}, {"max_loss": 0.1}])
def test_a_users_cost_is_refused_by_name(limit):
    with pytest.raises(ValueError, match=f"{next(iter(limit))} chooses .* leave out errfun"):
        components(np.eye(9), np.eye(9), 0, 2, errfun=print, **limit)


@pytest.mark.parametrize(
    "other",
    [{"max_nonzero": 5}, {"max_support": 5}, {"be": 1}, {"reduction": True}, {"method": "classic"}],
)
def test_what_would_spoil_a_loss_is_refused_by_name(other):
    with pytest.raises(ValueError, match=f"max_loss could not .* with {next(iter(other))}"):
        components(np.eye(9), np.eye(9), n_components=2, max_loss=0.1, **{"be": 0} | other)
