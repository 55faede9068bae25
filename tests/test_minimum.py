"""The default method ends at the right point."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_digits

import problems
import random_problems
import yardstick
from hecgd import ConvergenceWarning
from problems import assert_minimum, kernel, pca, pca_eigenvalue, randn, sample, solve, spd

KERNEL_PROBLEMS = list(
    itertools.product(
        ["digits", "wine", "breast_cancer", "moons"],
        ["rbf", "laplacian", "poly", "linear"],
        [0.003, 0.01, 0.03, 0.1],
    )
)


@pytest.mark.parametrize("seed", range(len(KERNEL_PROBLEMS)))
def test_kernel_pca_is_stationary_and_beats_the_textbook_at_any_scale(seed):
    name, metric, strength = KERNEL_PROBLEMS[seed]
    K, centred = kernel(sample(name, 250, seed), metric), seed % 3 > 0
    (C, D), eigenvalue, w = pca(K, centred), pca_eigenvalue(K, centred), randn(seed, len(K))
    be = strength * eigenvalue
    textbook = [yardstick.numpy_hecgd(w, C, D, be, reduction=flag) for flag in (False, True)]
    bar = min(yardstick.cost(v, D, be) for v in textbook) + 1e-3 * eigenvalue
    extreme = [(1e-10, 1e10), (1e10, 1e-10), (1e10, 1), (1, 1e-10), (1e-10, 1e-10)][seed % 5]
    for c, d in [(1, 1), extreme]:
        problem = c * C, d * D, be * d / c
        first = solve(w, *problem)
        assert_minimum(first, *problem)
        assert first.elg[-1] * c / d <= bar
        assert np.count_nonzero(first.w) < len(w)
        assert_minimum(solve(w, *problem, first.w), *problem, first.w[:, None])


def test_the_digits_problem_and_the_components_after_it():
    C, D = pca(kernel(load_digits().data), centred=False)
    W = np.empty((1797, 0))
    for seed in range(3):
        result = solve(randn(seed, 1797), C, D, 2, W)
        assert_minimum(result, C, D, 2, W)
        W = np.c_[W, result.w]
    assert yardstick.cost(W[:, 0], D, 2) <= -639


def lowest_three(C, D):
    W = np.empty((len(D), 0))
    for seed in range(3):
        result = solve(randn(seed, len(D)), C, D, 0, W)
        assert result.converged
        assert problems.violation(result.plg, C, W) <= 1e-9
        W = np.c_[W, result.w]
    return np.diag(W.T @ D @ W)


@pytest.mark.parametrize("N", [30, 150, 700])
@pytest.mark.parametrize(
    "kind", ["graded", "graded C", "graded D", "stiff", "singular C", "clustered"]
)
def test_lowest_eigenvalues_of_badly_scaled_pencils(kind, N):
    C, D = spd(0, N), spd(1, N, 1e7 if kind == "stiff" else 100)
    s = np.random.default_rng(2).permutation(np.geomspace(1e-6, 1e6, N))
    if kind == "graded C":
        C = C * np.outer(s, s)
    elif kind == "graded D":
        D = D * np.outer(s, s)
    elif kind == "singular C":
        C = np.diag(np.arange(N) % 2 * 100.0)
    elif kind == "clustered":
        D = D + 1e3 * C
    expected = 1 / scipy.linalg.eigvalsh(C, D)[::-1][:3]
    if kind == "graded":
        C, D = C * np.outer(s, s), D * np.outer(s, s)
    assert_allclose(lowest_three(C, D), expected, rtol=1e-7)


@pytest.mark.parametrize("C", [np.eye(200), 2 * np.eye(200) + 0.01])
def test_a_constant_eigenvector_just_above_the_lowest_is_passed_over(C):
    Q = np.linalg.qr(np.c_[np.ones(200), randn(0, 200, 199)])[0]
    D = C @ Q * np.r_[-0.99, np.linspace(-1, -0.1, 199)] @ Q.T
    assert_allclose(solve(randn(1, 200), C, D, 0).elg[-1], -1, rtol=1e-10)


def test_repeated_and_zero_eigenvalues_are_all_found():
    Q = np.linalg.qr(randn(0, 120, 120))[0]
    D = Q * np.r_[0, 0, 0.5, 1:118] @ Q.T
    assert_allclose(lowest_three(np.eye(120), D), [0, 0, 0.5], rtol=0, atol=1e-11)


@pytest.mark.parametrize("method", ["auto", "classic"])
@pytest.mark.parametrize("be", [0, 0.5])
class TestOnlyOneChoice:
    def test_one_weight(self, be, method):
        result = solve(-3, 4, 2, be, method=method)
        assert result.converged
        assert_allclose([result.w, result.elg[-1]], [-0.5, 0.5 + be])

    def test_all_but_one_direction_barred(self, be, method):
        C, W, w = spd(0, 7), randn(1, 7, 6), randn(2, 7)
        only = scipy.linalg.null_space(W.T @ C)[:, 0]
        only *= np.sign(only @ C @ w) / np.sqrt(only @ C @ only)
        result = solve(w, C, randn(3, 7, 7), be, W, method=method)
        assert result.converged
        assert_allclose(result.w, only, rtol=0, atol=1e-10)


@pytest.mark.parametrize("N", [8, 200])
def test_identities(N):
    w, identity = randn(0, N), np.eye(N)
    flat = solve(w, identity, identity, 0)
    assert flat.converged
    assert_allclose(flat.w, w / np.linalg.norm(w))
    W = np.empty((N, 0))
    for _ in range(3):
        result = solve(w, identity, identity, 0.5, W)
        assert_minimum(result, identity, identity, 0.5, W)
        assert np.count_nonzero(result.w) == 1
        W = np.c_[W, result.w]
    assert_allclose(solve(identity[3], identity, identity, 0.5).w, identity[3], rtol=1e-15)


@pytest.mark.parametrize("N", [40, 300])
@pytest.mark.parametrize("strength", [0, 1])
def test_restarting_at_the_answer_and_negating_the_start(strength, N):
    w, C, D, be = problems.small_pca(N)
    first = solve(w, C, D, strength * be)
    again = solve(first.w, C, D, strength * be)
    assert again.converged and len(again.elg) <= 2
    assert_allclose(again.w, first.w, rtol=0, atol=1e-7)
    assert_array_equal(solve(-w, C, D, strength * be).w, -first.w)


@pytest.mark.parametrize("N", [6, 150])
def test_a_start_on_a_saddle_is_left(N):
    C, D = np.eye(N), np.diag(np.arange(1.0, N + 1))

    def smooth(w, D, be):
        return w @ D @ w, 2 * D @ w

    for be, fields in [(0, {}), (0.1, {}), (0, {"errfun": smooth, "Nit": 1000})]:
        result = solve(C[2], C, D, be, **fields)
        assert result.converged
        assert_allclose(result.elg[-1], 1 + be)
        assert_allclose(solve(-C[2], C, D, be, **fields).w, -result.w, rtol=0, atol=1e-12)
    # Equal weights are stationary for the penalty, and its maximum.
    assert_allclose(solve(np.ones(N), C, C, 1).elg[[0, -1]], [1 + N, 2])


@pytest.mark.parametrize("strength", [0.01, 0.03, 0.1])
@pytest.mark.parametrize("copies", [30, 150])
def test_duplicated_samples(copies, strength):
    X = sample("digits", 150)
    K = kernel(np.r_[X, X[:copies]])
    problem = *pca(K, centred=False), strength * pca_eigenvalue(K, centred=False)
    result = solve(randn(0, len(K)), *problem)
    C, D, w = problems.distinct(*problem[:2], result.w[:, None])
    assert result.converged and yardstick.optimality(w, C, D, problem[2]) <= 1e-5
    assert not np.any(result.w[:copies] * result.w[150:])
    assert np.abs(result.w).max() < 1


@pytest.mark.parametrize("seed", range(30))
def test_close_points_do_not_draw_the_weights_into_cancelling(seed):
    rng = np.random.default_rng(seed)
    X = sample(["moons", "roll"][seed % 2], 800, seed)[:, : 1 + seed % 3]
    K = kernel(X, "rbf", rng.choice([0.5, 1, 4]))
    problem = *pca(K), pca_eigenvalue(K) * 10 ** rng.uniform(-2.5, -1)
    result = solve(randn(seed, 800), *problem)
    assert_minimum(result, *problem)
    assert np.abs(result.w).max() < 1000


@pytest.mark.parametrize("name", ["digits", "moons"])
@pytest.mark.parametrize("N", [50, 400])
@pytest.mark.parametrize("product_dtype", [np.float32, np.float64])
def test_a_kernel_rounded_to_float32(name, N, product_dtype):
    K = kernel(sample(name, N))
    C, w, eigenvalue = K.astype(np.float32), randn(0, N), pca_eigenvalue(K)
    D = pca(C.astype(product_dtype))[1]
    dense = solve(w, C, D, 0)
    assert dense.converged
    assert_allclose(dense.elg[-1], -eigenvalue, rtol=1e-5)
    assert_allclose(dense.w @ K @ dense.w, 1, rtol=1e-5)
    be = 0.03 * eigenvalue
    assert_minimum(solve(w, C, D, be), C.astype(float), D.astype(float), be)


@pytest.mark.parametrize("be", [0, 1e-5])
@pytest.mark.parametrize("metric", ["poly", "rbf"])
def test_singular_sfa_follows_the_signal_and_not_the_noise(metric, be):
    X, slow = problems.toy_signal(500)
    K = kernel(X, metric)
    result = solve(randn(0, 500), *problems.sfa(K, ridge=0), be)
    assert result.converged and result.elg[-1] > 0
    assert_allclose(np.std(K @ result.w), 1, rtol=1e-6)
    assert abs(np.corrcoef(K @ result.w, slow)[0, 1]) > 0.99


@pytest.mark.parametrize("be", [0, 0.1])
def test_an_unbounded_cost_is_not_called_converged_at_infinity(be):
    C, D = np.diag([1.0, 1, 0]), np.diag([1.0, 2, -1])
    with pytest.warns(ConvergenceWarning, match="without bound"):
        result = solve([1, 1, 1], C, D, be)
    assert problems.violation(result.plg, C) < 1e-9


def test_a_wide_support():
    K = kernel(sample("digits", 500))
    problem = *pca(K), 3e-5 * pca_eigenvalue(K)
    result = solve(randn(0, 500), *problem)
    assert_minimum(result, *problem)
    assert np.count_nonzero(result.w) > 250


@pytest.mark.parametrize("seed", range(8))
def test_a_graph_with_isolated_nodes(seed):
    A = np.triu(np.random.default_rng(seed).random((240, 240)) < 2 / 240, 1) * 1.0
    C, linked = np.diag((A := A + A.T).sum(axis=1)), np.ix_(A.any(axis=1), A.any(axis=1))
    found = problems.components(C, C - A, 0, 4)
    assert found.converged and not found.W[~A.any(axis=1)].any()
    assert_allclose(found.costs, scipy.linalg.eigvalsh((C - A)[linked], C[linked])[:4], atol=1e-12)


@pytest.mark.parametrize("be", [1e-4, 1e-7, 1e-10])
@pytest.mark.parametrize("M", [1, 2])
def test_a_small_be_with_excluded_variables(M, be):
    D = -np.corrcoef((randn(0, 100, 4) @ randn(1, 4, 20) + randn(2, 100, 20)).T)
    result = solve(np.ones(20), np.eye(20), D, be, np.eye(20)[:, :M])
    assert result.converged and not result.w[:M].any()
    assert_allclose(result.w @ D @ result.w, np.linalg.eigvalsh(D[M:, M:])[0], rtol=1e-6)


def test_the_only_admissible_point_is_a_minimum():
    for seed in range(230, 250):
        rng = np.random.default_rng(seed)
        B, W = rng.standard_normal((8, 8)), rng.standard_normal((8, 7))
        assert solve(np.ones(8), np.eye(8), B + B.T, 0.1, W).converged


def test_classic_on_symmetric_problems():
    assert sum(random_problems.symmetric(seed)[2] == "admissible" for seed in range(400)) > 300


@pytest.mark.parametrize("seed", range(90))
def test_slice_of_the_sweep(seed):
    family, method, ending = random_problems.check(seed)
    assert ending == "converged" or method == "classic" or family == "kernel_sfa"
