"""Whole numbers, float32, offsets, duplicates, ties, and costs that have no minimum."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import LinearOperator, aslinearoperator
from sklearn.datasets import load_wine

import ordinary
import problems
import yardstick
from errsokm import errsokm
from hecgd import ConvergenceWarning
from ordinary import linear_pca
from problems import components, kernel, pca, randn, sample, small_pca, solve


@pytest.mark.parametrize("seed", range(96))
def test_slice_of_the_sweep(seed):
    _, kind, ending = ordinary.check(seed)
    assert ending == "converged" or kind == "may have none"


def test_rounding_gives_no_sign_to_a_basic_weight_that_is_zero():
    assert ordinary.check(1745) == ("tied", "has a minimum", "converged")  # A cube's corners.


# ---- Precision


@pytest.mark.parametrize("dtype", [float, np.int64])
def test_whole_numbers_that_fill_a_float32_keep_their_digits(dtype):
    rng = np.random.default_rng(0)
    X = np.c_[rng.integers(2000, 2100, 250), rng.integers(0, 9, (250, 4))].astype(dtype)
    C, D, expected = linear_pca(X)
    assert_allclose(components(C, D, 0, 4).costs, expected[:4], rtol=1e-6)
    assert components(C, D, 0.02, 3).converged


@pytest.mark.parametrize("mean", [1e3, 1e4, 1e5])
@pytest.mark.parametrize("N", [30, 300])
def test_data_far_from_the_origin(N, mean):
    C, D, expected = linear_pca(randn(N, N, 5) * [3, 2, 1, 0.5, 0.3] + mean)
    assert_allclose(components(C, D, 0, 3).costs, expected[:3], rtol=1e-4)
    assert_allclose(components(C, D, 0, 2, max_support=8).costs, expected[:2], rtol=1e-4)
    sparse = solve(randn(1, N), C, D, 0.01)
    assert sparse.converged and sparse.elg[-1] < expected[0] + 0.1


@pytest.mark.parametrize("effort", [0.01, 1], ids=["no restarts", "default"])
@pytest.mark.parametrize("mean", [1e3, 1e5])
def test_a_budget_as_large_as_the_rank_loses_nothing_far_from_the_origin(mean, effort):
    """Any five independent points would do, so rounding must not make nearly dependent ones win."""
    for seed in range(10):
        C, D, expected = linear_pca(randn(seed, 300, 5) * [3, 2, 1, 0.5, 0.3] + mean)
        found = components(C, D, 0, 3, max_support=5, effort=effort)
        assert_allclose(found.costs, expected[:3], rtol=1e-3)


def test_a_component_that_is_noise_is_refused():
    assert {ordinary.raw_units(seed)[2] for seed in range(30)} == {"refused", "converged"}


@pytest.mark.parametrize("seed", [413, 1007])
def test_a_component_that_the_ridge_would_hide_is_refused(seed):
    assert ordinary.raw_units(seed)[2] == "refused"


@pytest.mark.parametrize("dtype", [float, np.float32])
def test_a_true_zero_eigenvalue_is_returned(dtype):
    A = kernel(sample("moons", 300)).astype(dtype)
    found = components(np.eye(300), np.diag(A.sum(axis=1)) - A, 0, 2)
    assert found.converged and abs(found.costs[0]) < 1e-6 * found.costs[1]


@pytest.mark.parametrize("gamma", [1, 3, 10])
@pytest.mark.parametrize("seed", range(6))
def test_a_weakly_linked_node_does_not_set_the_scale_of_a_laplacian(seed, gamma):
    L = laplacian(ordinary.rbf(randn(seed, 200, 2), gamma).K)
    found = components(np.eye(200), L, 0, 3)
    assert found.converged
    assert_allclose(found.costs, np.linalg.eigvalsh(L)[:3], rtol=0, atol=1e-10)


@pytest.mark.parametrize("budget", [None, 25])
def test_float32_gives_what_it_holds_and_names_the_remedy_for_the_rest(budget):
    X = load_wine().data.astype(np.float32)
    K, exact = X @ X.T, scipy.linalg.svdvals(X.astype(float)) ** 2
    found = components(K, -K @ K.T, 0, 2, max_support=budget)
    assert_allclose(-found.costs, exact[:2], rtol=0.02)
    with pytest.raises(ValueError, match="float32: compute them in float64"):
        components(K, -K @ K.T, 0, 4, max_support=budget)


@pytest.mark.parametrize("dtype", [np.float32, float])
@pytest.mark.parametrize("fields", [{"be": 0}, {"be": 0.2}, {"be": 0, "max_support": 20}])
def test_a_kernel_that_its_own_computation_made_indefinite(fields, dtype):
    X = (randn(1, 250, 3) + 25).astype(np.float32)
    squares = (X * X).sum(axis=1)
    K = np.exp((2 * X @ X.T - squares[:, None] - squares) / 4).astype(dtype)
    exact = ordinary.rbf(X.astype(float), 1 / 4).K
    assert np.linalg.eigvalsh(K.astype(float))[0] < -1e-4
    ours, theirs = (components(A, -A @ A.T, n_components=1, **fields) for A in (K, exact))
    assert ours.converged
    assert_allclose(ours.costs, theirs.costs, rtol=0.01)


@pytest.mark.parametrize("offset", [10, 25])
@pytest.mark.parametrize("seed", [18, 21, 24, 26])
def test_weights_do_not_run_away_into_the_noise_of_float32(seed, offset):
    X = (randn(seed, 250, 3) + offset).astype(np.float32)
    squares = (X * X).sum(axis=1)
    K = np.exp((2 * X @ X.T - squares[:, None] - squares) / 4)
    exact = ordinary.rbf(X.astype(float), 1 / 4).K
    ours, theirs = (components(A, -A @ A.T, 0.05, 1) for A in (K, exact))
    assert ours.converged and problems.violation(ours.W, (K + K.T.astype(float)) / 2) < 1e-9
    assert_allclose(ours.costs, theirs.costs, rtol=0.01)


@pytest.mark.parametrize("fields", [{"be": 0}, {"be": 0.1}, {"be": 0, "max_support": 30}])
def test_a_clearly_indefinite_kernel_is_refused_with_advice(fields):
    K = kernel(sample("wine", 150))
    K = np.maximum(K, 0.3) * (K > 0.1)
    with pytest.raises(ValueError, match="negative eigenvalues to zero"):
        components(K, -K @ K, n_components=5, **fields)


@pytest.mark.parametrize("declared", [np.float32, float])
@pytest.mark.parametrize("be", [0, 1.0])
def test_an_operator_that_computes_in_float32(be, declared):
    K, calls = kernel(sample("roll", 700)), []

    def single(A):
        A = A.astype(np.float32)

        def product(X):
            calls.append(1)
            return (A @ X.astype(np.float32)).astype(declared)

        return LinearOperator(A.shape, product, matmat=product, dtype=declared)

    found = solve(randn(0, 700), single(K), single(-K @ K), be)
    assert found.converged and len(calls) < 100
    assert_allclose(found.elg[-1], solve(randn(0, 700), K, -K @ K, be).elg[-1], rtol=be / 50 + 1e-5)


def test_several_eigenvectors_with_weights_that_cancel_count_as_converged():
    """Rounding in y'Cy mixes them a little, which no iteration can undo."""
    for seed in range(20):
        rng = np.random.default_rng(seed)
        axes = np.linalg.qr(rng.standard_normal((10, 10)))[0] * np.geomspace(1, 1e-5, 10)
        rotation, values = np.linalg.qr(rng.standard_normal((10, 10)))[0], np.linspace(-1, 1, 10)
        F = axes @ rotation
        found = components(axes @ axes.T, F * values @ F.T, 0, 3)
        assert found.converged
        assert_allclose(found.costs, values[:3], rtol=1e-4)


@pytest.mark.parametrize("fields", [{"be": 0}, {"be": 0.01}, {"be": 0, "max_support": 4}])
def test_a_point_whose_diagonal_underflows_counts_as_null(fields):
    """As for a landmark far from all the data, in a covariance."""
    F = randn(0, 200, 8) * np.r_[np.ones(7), 1e-158]
    C, D = F.T @ F, np.diff(F, axis=0).T @ np.diff(F, axis=0)
    ours, theirs = (components(C[:n, :n], D[:n, :n], n_components=2, **fields) for n in (8, 7))
    assert_allclose(ours.costs, theirs.costs, rtol=1e-6)


# ---- Duplicates


@pytest.mark.parametrize("form", [np.asarray, aslinearoperator])
@pytest.mark.parametrize("levels", [2, 3])
def test_duplicates_count_as_one(levels, form):
    K = kernel(np.random.default_rng(levels).integers(0, levels, (300, 4)) * 1.0)
    found = components(form(K), form(-K @ K), 0.01, 6)
    C, D, W = problems.distinct(K, -K @ K, found.W)
    assert found.converged
    assert_array_equal(np.count_nonzero(W, axis=0), np.count_nonzero(found.W, axis=0))
    for j, w in enumerate(W.T):
        assert yardstick.optimality(w, C, D, 0.01, W[:, :j]) <= 1e-5


def test_duplicates_give_the_minimum_over_distinct_points_whatever_the_start():
    K = kernel(np.tile(sample("digits", 150), (2, 1)))
    (C, D), be = pca(K), 1e-4 * problems.pca_eigenvalue(K)
    expected = solve(randn(0, 150), C[:150, :150], D[:150, :150], be).elg[-1]
    opposed = np.zeros(300)
    opposed[[3, 153]] = 1, -0.5
    cheating = solve(randn(0, 300), C, D, be).w + 1e3 * (np.eye(300)[3] - np.eye(300)[153])
    for start in (randn(0, 300), opposed, cheating):
        result = solve(start, C, D, be)
        assert result.converged and not np.any(result.w[:150] * result.w[150:])
        assert_allclose(result.elg[-1], expected, rtol=1e-3)


def test_duplicates_under_the_ridges_of_sfa():
    steps = np.random.default_rng(0).choice([-1, 0, 1], (300, 2))
    C, D = problems.sfa(kernel(np.cumsum(steps, axis=0) % 5 * 1.0))
    result = solve(randn(0, 300), C, D, 1e-5)
    assert result.converged and np.count_nonzero(result.w) <= 25


@pytest.mark.parametrize(
    ("form", "size"),
    [(np.asarray, 0), (np.asarray, 1e-16), (scipy.sparse.csr_array, 0), (aslinearoperator, 0)],
)
@pytest.mark.parametrize("method", ["pca", "sfa", "cca"])
def test_variables_that_do_not_vary_take_no_weight(method, form, size):
    """A huge weight on one would bring the penalty down to be, and change nothing else."""
    X = np.cumsum(randn(0, 200, 12), axis=0) + 5 * randn(1, 200, 12)
    X, dead = X - X.mean(axis=0), [0, 5, 6]
    X[:, dead] = size * randn(2, 200, 3)
    R, changes = X.T @ X / 200, np.diff(X, axis=0)
    within = scipy.linalg.block_diag(R[:6, :6], R[6:, 6:])
    C, D, be = {
        "pca": (R, -R @ R, 3.0),
        "sfa": (R, changes.T @ changes / 200, 0.01),
        "cca": (within, within - R, 0.03),
    }[method]
    live = np.ix_(*[np.delete(np.arange(12), dead)] * 2)
    found = components(form(C), form(D), be, 2)
    assert found.converged and not found.W[dead].any()
    assert_allclose(found.costs, components(C[live], D[live], be, 2).costs, rtol=1e-6)
    start = found.W[:, 0] + 1e6 * np.eye(12)[5]
    assert_allclose(solve(start, form(C), form(D), be).w, found.W[:, 0], atol=1e-6)


def test_points_that_only_c_cannot_tell_apart_are_not_duplicates():
    C, D = np.array([[1.0, 1, 0], [1, 1, 0], [0, 0, 1]]), np.diag([3.0, 1, 5])
    assert_allclose(solve([1, 1, 1], C, D, 10).w, [0, 1, 0])


# ---- No minimum


def test_late_components_of_a_smooth_kernel_are_sparse_and_admissible_until_the_rank_is_used_up():
    K, W = ordinary.rbf(randn(3, 150, 1), 0.1).K, np.empty((150, 0))
    with pytest.raises(ValueError, match=r"too few digits|no admissible point"):
        for seed in range(20):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                result = solve(randn(seed, 150), K, -K @ K, 12, W)
            W = np.c_[W, result.w]
            assert result.converged or "cancel" in str(caught[0].message)
            assert np.count_nonzero(result.w) < 30
            assert np.abs(W.T @ K @ W - np.eye(seed + 1)).max() < 1e-6
    assert W.shape[1] >= 6


def test_sfa_with_a_ridge_on_c_alone_gives_a_real_feature_and_a_remedy():
    """The cost falls all the way to the null space of the covariance, where features are noise."""
    K = kernel(np.sin(np.cumsum(0.8 * randn(0, 200, 3), axis=0)))
    C, D = problems.sfa(K, ridge=0)
    C = C + 1e-9 * np.eye(200)
    with pytest.warns(ConvergenceWarning, match="cancel.*Add a ridge to D"):
        result = solve(randn(0, 200), C, D, 1e-5)
    assert np.count_nonzero(result.w) < 100 and problems.violation(result.plg, C) < 1e-9
    assert np.var(K @ result.w) > 0.9


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("effort", [0, 1])
def test_no_result_loses_to_a_single_variable(effort, seed):
    within, gap = randn(seed, 30, 200), randn(seed + 9, 200)
    C, D = within.T @ within / 30, -np.outer(gap, gap)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = solve(np.ones(200), C, D, 5.0, effort=effort)
    assert [w.category for w in caught] == [ConvergenceWarning] * (not result.converged)
    assert result.elg[-1] <= (D.diagonal() / C.diagonal()).min() + 5 + 1e-9
    assert np.count_nonzero(result.w) < 100 and problems.violation(result.plg, C) < 1e-8


# ---- No crashes


def test_tied_eigenvalues_at_every_small_size():
    for N in range(3, 70):
        found = components(np.eye(N), 1 / N - np.eye(N), 0, 2)
        assert_allclose(found.costs, -1, rtol=1e-10)


@pytest.mark.parametrize("wrap", [lambda A: A, lambda A: 0.5 * (A + A)])
def test_an_operator_that_reuses_its_output(wrap):
    A, out = problems.spd(0, 120), np.empty(120)
    D = wrap(LinearOperator(A.shape, lambda x: np.dot(A, x.ravel(), out=out), dtype=float))
    assert_allclose(components(np.eye(120), D, 0, 3).costs, np.linalg.eigvalsh(A)[:3])


@pytest.mark.parametrize("diagonal", [np.arange(1.0, 601), lambda self: np.arange(1.0, 601)])
def test_an_operator_by_duck_typing(diagonal):
    members = {"shape": (600, 600), "dtype": np.dtype(float), "diagonal": diagonal}
    D = type("Duck", (), members | {"matvec": lambda _, x: np.arange(1, 601) * x.ravel()})()
    assert_allclose(components(np.eye(600), D, 0, 2, max_support=4).costs, [1, 2])
    assert errsokm(np.ones(600), D, 0)[0] == 600 * 601 / 2


def test_a_ducks_matmat_takes_the_blocks():
    A, blocks = problems.spd(0, 300), []
    members = {"shape": A.shape, "matvec": lambda _, x: A @ x}
    D = type("Duck", (), members | {"matmat": lambda _, X: blocks.append(X.shape) or A @ X})()
    assert_allclose(components(np.eye(300), D, 0, 3).costs, np.linalg.eigvalsh(A)[:3])
    assert len(blocks) > 3


@pytest.mark.parametrize("N", [3, 40])
def test_a_matvec_that_takes_only_flat_vectors(N):
    D = LinearOperator((N, N), lambda x: np.arange(1.0, N + 1) * x, dtype=float)
    assert_allclose(components(np.eye(N), D, 0, 2).costs, [1, 2])


@pytest.mark.parametrize("kind", ["coo", "gcxs", "dok"])
@pytest.mark.parametrize("fill_value", [0.0, 1.0])
def test_an_array_of_the_package_sparse(kind, fill_value):
    (w, C, D, be), W = small_pca(20), randn(1, 20, 2)
    *given, given_W = (sparse.COO.from_numpy(A, fill_value).asformat(kind) for A in (w, C, D, W))
    assert_allclose(solve(*given, be, given_W).w, solve(w, C, D, be, W).w, atol=1e-9)


def test_an_operator_that_is_not_linear_is_refused():
    with pytest.raises(ValueError, match="D is an operator that is not linear"):
        solve(np.ones(5), np.eye(5), LinearOperator((5, 5), np.abs, dtype=float), 0)


def test_a_frame_of_nullable_floats():
    w, C, D, be = small_pca(20)
    frames = [pd.DataFrame(A).astype("Float64") for A in (w, C, D)]
    assert_array_equal(solve(*frames, be).w.ravel(), solve(w, C, D, be).w)
    frames[1].iloc[2, 3] = pd.NA
    with pytest.raises(TypeError, match=r"C must hold real numbers.*missing"):
        solve(*frames, be)


@pytest.mark.parametrize("fields", [{}, {"be": 0}, {"method": "classic"}, {"max_support": 9}])
def test_the_callers_floating_point_traps_change_nothing(fields):
    with np.errstate(under="ignore"):
        K = kernel(sample("digits", 100), sharpness=300)
        D, fields = -K @ K, {"be": 0.01} | fields
    expected = components(K, D, n_components=2, **fields)
    with np.errstate(all="raise"):
        assert_array_equal(components(K, D, n_components=2, **fields).W, expected.W)
        assert np.geterr()["under"] == "raise"


@pytest.mark.parametrize("method", ["auto", "classic"])
@pytest.mark.parametrize("huge", [1e30, 10**400])
def test_absurd_limits_mean_no_limit(huge, method):
    limits = {"Nit": huge, "Nit_inner": huge, "Nit_restart": huge}
    assert solve(*small_pca(20), method=method, **limits).converged
    with pytest.raises(ValueError, match="n_components is"):
        components(np.eye(3), np.eye(3), 0, huge)
