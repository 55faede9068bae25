"""A user's own cost."""

from contextlib import nullcontext

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import minima
import problems
import yardstick
from errsokm import errsokm
from problems import assert_descends, kernel, matvec_only, randn, small_pca, solve, spd, violation

methods = pytest.mark.parametrize("method", ["auto", "classic"])
CASES = [case for case in minima.cases() if case.name.endswith("share 0.03")]
cases = pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)


class Counted:
    def __init__(self, cost):
        self.cost, self.calls = cost, 0

    def __call__(self, *arguments):
        self.calls += 1
        return self.cost(*arguments)


def quadratic(w, D, be):
    return w @ (D @ w), 2 * (D @ w)


def linear(w, b, be):
    return b @ w, b


def wrapped(w, D, be):
    return errsokm(w, D, be)


def barrier(w, p, be):
    return -p @ np.log(w), -p / w


# ---- Smooth costs


@cases
def test_a_quadratic_ends_at_the_eigenvalue_in_few_calls(case):
    cost, start = Counted(quadratic), randn(0, len(case.C))
    result = solve(start, case.C, case.D, 0, case.W, errfun=cost)
    assert result.converged and violation(result.plg, case.C, case.W) < 1e-8
    assert_allclose(result.elg[-1], solve(start, case.C, case.D, 0, case.W).elg[-1], rtol=1e-7)
    assert_descends(result, case.D, 0)
    assert cost.calls <= (500 if "sfa" in case.name else 100)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array, matvec_only])
def test_a_singular_c_of_any_kind(form):
    X = randn(0, 150, 6) * 0.5 ** np.arange(6)
    cost = Counted(quadratic)
    result = solve(randn(1, 150), form(X @ X.T), -X @ X.T @ X @ X.T, 0, errfun=cost)
    assert result.converged and cost.calls < 30
    assert_allclose(result.elg[-1], -(scipy.linalg.svdvals(X)[0] ** 2), rtol=1e-9)


def test_a_cost_whose_curvature_is_not_that_of_c():
    """The ridge of the metric has to be fitted, or C's condition number slows it down."""
    C, target = spd(0, 80, 1e8), randn(1, 80)
    target /= np.sqrt(target @ C @ target)
    cost = Counted(lambda w, D, be: ((w - D) @ (w - D), 2 * (w - D)))
    result = solve(target + 0.1 * randn(2, 80), C, target, 0, errfun=cost, symmetry=False)
    assert result.converged and cost.calls < 100
    assert_allclose(result.w, target, rtol=0, atol=1e-6)


@methods
@pytest.mark.parametrize("errfun", [linear, numba.njit(linear)])
def test_a_cost_that_is_not_even(errfun, method):
    C, b = spd(0, 12), randn(1, 12)
    answer = -np.linalg.solve(C, b) / np.sqrt(b @ np.linalg.solve(C, b))
    for start in (randn(2, 12), -answer + 1e-3 * randn(3, 12)):
        result = solve(start, C, b, 0, errfun=errfun, symmetry=False, method=method)
        assert result.converged
        assert_allclose(result.w, answer, rtol=0, atol=1e-5 if method == "auto" else 1e-3)


def test_a_cost_whose_whole_gradient_vanishes_converges():
    """Near the end the gradient is rounding, and its direction says nothing."""
    target, weights = randn(1, 30) / np.linalg.norm(randn(1, 30)), np.geomspace(1, 30, 30)
    A = np.linalg.qr(randn(2, 30, 30))[0] * weights

    def distance(w, D, be):
        return (A @ w - D) @ (A @ w - D), 2 * (A @ w - D) @ A

    result = solve(target + 0.1 * randn(0, 30), np.eye(30), A @ target, 0, errfun=distance)
    assert result.converged
    assert_allclose(result.w, target, rtol=0, atol=1e-7)


@methods
@pytest.mark.parametrize("outside", [np.nan, np.inf, -np.inf])
def test_leaving_the_domain_only_shortens_the_step(outside, method):
    p = np.geomspace(1, 0.01, 12) / np.geomspace(1, 0.01, 12).sum()

    def cost(w, p, be):
        return barrier(w, p, be) if w.min() > 0 else (outside, w)

    result = solve(np.ones(12), np.eye(12), p, 0, errfun=cost, symmetry=False, method=method)
    assert result.converged and np.isfinite(result.elg).all()
    assert_allclose(result.w, np.sqrt(p), rtol=1e-5 if method == "auto" else 1e-2)


@methods
def test_reduction_does_not_drop_a_weight_out_of_the_domain(method):
    p = np.array([1, 1e-8])
    with pytest.warns(RuntimeWarning, match="below tol") if method == "auto" else nullcontext():
        result = solve([1, 1], np.eye(2), p, 0, errfun=barrier, reduction=True, method=method)
    assert result.w.min() > 0 and np.isfinite(result.elg).all()


def test_effort_adds_starts_for_a_smooth_cost_with_many_minima():
    def quartic(w, D, be):
        return -D @ w**4, -4 * D * w**3

    start, heights = np.eye(6)[0] + 0.01, np.arange(1.0, 7)
    for effort, lowest in [(1, -1), (12, -6)]:
        assert_allclose(
            solve(start, np.eye(6), heights, 0, errfun=quartic, effort=effort).elg[-1], lowest
        )


def test_a_wrong_gradient_is_not_called_converged():
    w, C, D, _ = small_pca()
    with pytest.warns(RuntimeWarning, match="stalled"):
        solve(w, C, D, 0, errfun=lambda w, D, be: (w @ D @ w, 1 - 2 * D @ w))


# ---- Kinks


def test_a_copy_of_errsokm_ends_stationary_and_near_the_built_in_solver():
    gaps = []
    for case in CASES:
        problem = case.C, case.D, case.be, case.W
        ours, built_in = (solve(randn(0, len(case.C)), *problem, errfun=f) for f in (wrapped, None))
        assert ours.converged and yardstick.optimality(ours.w, *problem) <= 1e-3, case.name
        assert violation(ours.plg, case.C, case.W) < 1e-8
        assert_descends(ours, case.D, case.be)
        scale = max(abs(built_in.elg[-1]), abs(case.eigenvalue))
        gaps.append((ours.elg[-1] - built_in.elg[-1]) / scale)
    assert np.median(gaps) <= 0.05


@pytest.mark.parametrize("M", [3, 8])
def test_a_copy_of_errsokm_converges_where_c_is_a_poor_guess_at_the_curvature(M):
    """With C's block as the only metric, these crawl for thousands of steps."""
    K = kernel(np.lib.stride_tricks.sliding_window_view(np.sin(0.7 * np.arange(209) ** 1.2), 10))
    C, D = problems.sfa(K)
    D = D + 1e-4 * K
    values, W = scipy.linalg.eigh(D, C, subset_by_index=[0, M - 1])
    cost, be = Counted(wrapped), 0.01 * values[0]
    result = solve(randn(0, 200), C, D, be, W, errfun=cost, effort=0)
    assert result.converged and cost.calls < 4000
    assert yardstick.optimality(result.w, C, D, be, W) <= 1e-3


@pytest.mark.parametrize("start", [np.ones(40), np.eye(40)[7]])
def test_a_weighted_l1_term_soft_thresholds(start):
    b, weights = randn(0, 40), np.abs(randn(1, 40)) * (np.arange(40) % 5 > 0)

    def lasso(w, b, weights):
        return weights @ np.abs(w) - b @ w, weights * np.sign(w) - b

    answer = np.sign(b) * np.maximum(np.abs(b) - weights, 0)
    result = solve(start, np.eye(40), b, weights, errfun=lasso, symmetry=False)
    assert result.converged
    assert_array_equal(result.w == 0, answer == 0)
    assert_allclose(result.w, answer / np.linalg.norm(answer), rtol=0, atol=1e-5)


def test_errsokm_plus_a_term_on_an_operator():
    (w, C, D, be), ridge = small_pca(100), 0.5

    def cost(w, D, be):
        E, G = errsokm(w, D, be)
        return E + ridge * w @ w, G + 2 * ridge * w

    result = solve(w, matvec_only(C), D, be, errfun=cost, effort=0)
    assert result.converged
    assert yardstick.optimality(result.w, C, D + ridge * np.eye(100), be) <= 1e-3


@pytest.mark.parametrize("M", [0, 3])
def test_an_l1_cost_with_a_wide_support_takes_few_calls(M):
    D = -np.corrcoef((randn(0, 200, 5) @ randn(1, 5, 600) + 3 * randn(2, 200, 600)).T)
    cost = Counted(lambda w, D, be: (w @ D @ w + be * np.abs(w).sum(), 2 * D @ w + be * np.sign(w)))
    W = np.linalg.eigh(D)[1][:, :M]
    result = solve(np.ones(600), np.eye(600), D, 0.4, W, errfun=cost)
    assert result.converged and cost.calls < 500 and 400 < np.count_nonzero(result.w) < 600
    on, normals = result.w != 0, np.c_[W, result.w]
    slopes = cost(result.w, D, 0.4)[1]
    slopes -= normals @ np.linalg.lstsq(normals[on], slopes[on], rcond=None)[0]
    assert np.abs(slopes[on]).max() < 1e-4 and np.abs(slopes).max() <= 0.4 + 1e-4
    assert violation(result.plg, np.eye(600), W) < 1e-10


@pytest.mark.parametrize("seed", range(3))
def test_a_group_lasso_ends_promptly_and_says_why(seed):
    def group(w, D, be):
        lengths = np.linalg.norm(w.reshape(-1, 4), axis=1)
        return w @ D @ w + be * lengths.sum(), 2 * D @ w + be * w / (lengths.repeat(4) + 1e-300)

    (w, C, D, _), cost = small_pca(40, seed), Counted(group)
    with pytest.warns(RuntimeWarning, match="kinks.*group lasso"):
        solve(w, C, D, 1.0, errfun=cost)
    assert cost.calls < 20_000


@pytest.mark.parametrize("Nit", [1, 2, 3])
def test_nit_bounds_the_log(Nit):
    with pytest.warns(RuntimeWarning, match="Nit"):
        result = solve(*small_pca(), Nit=Nit, Nit_inner=1, errfun=wrapped)
    assert len(result.elg) <= Nit + 1


def test_a_smooth_cost_is_never_probed_for_kinks():
    smallest = []

    def cost(w, D, be):
        smallest.append(np.abs(w).min())
        return quadratic(w, D, be)

    assert solve(*small_pca(200), errfun=cost).converged and min(smallest) > 1e-50


# ---- What errfun is handed


def test_errfun_gets_D_and_be_as_given_and_its_own_w_in_the_shape_of_the_start():
    w, C, D, be = small_pca()
    tokens = object(), object()

    def errfun(w, *given):
        assert given == tokens and w.shape == (60, 1)
        pair = errsokm(w, D, be)
        w[:] = np.nan
        return np.array([[pair[0]]]), pair[1]

    ours = solve(w, C, D, be, method="classic", Nit=3)
    theirs = solve(w[:, None], C, *tokens, method="classic", Nit=3, errfun=errfun)
    assert_allclose(theirs.plg, ours.plg, rtol=0, atol=1e-9)
    assert solve(w[:, None], C, *tokens, errfun=errfun, effort=0).converged
    assert_array_equal(solve(w, C, D, be, errfun=errsokm).w, solve(w, C, D, be).w)


def test_reduction():
    (w, C, D, _), W = small_pca(), randn(1, 60, 2)
    result = solve(w, C, D, 0, W, errfun=quadratic, reduction=True, tol=[1e-4, 1e-4, 0.02])
    kept = np.flatnonzero(result.w)
    assert result.converged and len(kept) < 60 and np.abs(result.w[kept]).min() >= 0.02
    assert problems.violation(result.plg, C, W) < 1e-10
    Z = scipy.linalg.null_space((C @ W)[kept].T)
    lowest = scipy.linalg.eigvalsh(*(Z.T @ A[np.ix_(kept, kept)] @ Z for A in (D, C)))[0]
    assert_allclose(result.elg[-1], lowest, rtol=1e-7)
