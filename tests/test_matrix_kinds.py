"""Dense, sparse and matrix-free input, in any mix and at sizes that must stay that way."""

import itertools
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.sparse.linalg import LinearOperator, aslinearoperator, eigsh

import problems
import yardstick
from hecgd import ConvergenceWarning, hecgd_components
from problems import assert_minimum, matvec_only, randn, small_pca, solve, tridiagonal

KINDS = [np.asarray, scipy.sparse.csr_array, aslinearoperator, matvec_only]


@pytest.mark.parametrize(("as_C", "as_D"), list(itertools.product(KINDS, KINDS))[1:])
def test_any_mix_gives_the_dense_result(as_C, as_D):
    (w, C, D, be), W = small_pca(130), randn(1, 130, 2)
    if as_D is not matvec_only:
        skew = randn(2, 130, 130)
        D = D + skew - skew.T
    for run in (
        lambda C, D: solve(w, C, D, be, W).w,
        lambda C, D: solve(w, C, D, 0, W).w,
        lambda C, D: solve(w, C, D, be, W, method="classic", Nit=5, reduction=True).w,
        lambda C, D: hecgd_components(C, D, 0, 2, max_support=6, rng=0, verbose=False).W,
    ):
        assert_allclose(run(as_C(C), as_D(D)), run(C, D), rtol=0, atol=1e-6)


class Counted(LinearOperator):
    """It also spoils its input, as an operator is allowed to."""

    def __init__(self, A):
        super().__init__(float, A.shape)
        self.A, self.calls, self.vectors = A, 0, 0

    def _matmat(self, X):
        self.calls, self.vectors = self.calls + 1, self.vectors + X.shape[1]
        product, X[:] = self.A @ X, np.nan
        return product


def test_large_operators_are_asked_for_few_blocks_and_never_for_all_columns():
    C, D = problems.pca(problems.kernel(problems.sample("digits", 1500)), centred=False)
    W = np.empty((1500, 0))
    for _ in range(3):
        operator = Counted(D)
        result = solve(randn(0, 1500), matvec_only(C), operator, 2, W)
        assert_minimum(result, C, D, 2, W)
        assert operator.calls < 50 and operator.vectors < 750
        W = np.c_[W, result.w]


def test_a_budget_on_large_operators_without_diagonals():
    F = randn(0, 5000, 30) * 0.9 ** np.arange(30)
    C, D = (aslinearoperator(A) @ aslinearoperator(F.T) for A in (F, -F @ (F.T @ F)))
    result = hecgd_components(C, D, 0, 2, max_support=10, verbose=False)
    assert result.converged and len(result.support) == 10
    assert result.costs.sum() <= -0.97 * np.linalg.eigvalsh(F.T @ F)[-2:].sum()
    third = hecgd_components(C, D, 0, 1, W=result.W, max_support=10, verbose=False)
    assert problems.violation(third.W, C, result.W) < 1e-9
    assert third.costs[0] <= -0.9 * np.linalg.eigvalsh(F.T @ F)[-3]


def peak_bytes(run):
    tracemalloc.start()
    try:
        return run(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, matvec_only])
@pytest.mark.parametrize(("disorder", "be"), [(0.1, 1e-3), (0, 1e-3), (0, 1e-6)])
def test_a_long_tridiagonal_problem(disorder, be, kind):
    N = 20_000
    C, D = tridiagonal(N, disorder)
    solve(*small_pca(100))  # Compile outside the measurement.
    result, peak = peak_bytes(lambda: solve(randn(0, N), kind(C), kind(D), be))
    assert result.converged and peak < N * N
    assert problems.violation(result.plg, C) < 1e-9
    support = np.flatnonzero(result.w)
    near = np.unique(np.clip(support + np.array([[-1], [0], [1]]), 0, N - 1))
    C, D = (A[near][:, near].toarray() for A in (C, D))
    assert yardstick.optimality(result.w[near], C, D, be) <= 1e-5


@pytest.mark.parametrize("disorder", [0, 0.1])
def test_lowest_modes_of_a_long_tridiagonal_pencil(disorder):
    C, D = tridiagonal(20_000, disorder)
    result = hecgd_components(C, D, 0, 3, verbose=False)
    assert result.converged
    assert_allclose(result.costs, np.sort(eigsh(D, 3, C, sigma=0)[0]), rtol=1e-7)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("fields", [{}, {"method": "classic", "Nit": 5}])
def test_dense_input_is_not_copied(fields, order):
    w, C, D, be = small_pca(1500)
    C, D = np.asarray(C, order=order), np.asarray(D, order=order)
    solve(w, C, D, be, **fields)
    assert peak_bytes(lambda: solve(w, C, D, be, **fields))[1] < C.nbytes / 4


def test_a_sparse_pencil_with_a_wide_band():
    line = problems.banded(150, 2.0, -1.0)
    result = solve(
        randn(0, 22_500), problems.banded(22_500), scipy.sparse.kronsum(line, line), 0, Nit=1
    )
    assert result.converged
    assert_allclose(result.elg[-1], 8 * np.sin(np.pi / 302) ** 2, rtol=1e-9)


def test_kernel_pca_needs_few_products_and_no_factor():
    """Without the misfit as a preconditioner, it takes several times as many."""
    C, D = problems.pca(problems.kernel(problems.sample("digits", 1000)))
    operator = Counted(D)
    assert solve(randn(0, 1000), matvec_only(C), operator, 0).converged
    assert operator.calls < 20 and operator.vectors < 50


def test_reduction_of_a_long_dense_solution():
    v = np.linspace(0, 1, 3000)
    column = aslinearoperator(v[:, None])
    C, tol = problems.banded(3000), [1e-4, 1e-4, 0.2 / np.linalg.norm(v)]
    result = solve(v + 1, C, -column @ column.T, 0, reduction=True, tol=tol)
    v[v < 0.2] = 0
    assert result.converged
    assert_allclose(result.w, v / np.linalg.norm(v), rtol=1e-8)


def test_a_support_past_the_limit_is_reported(monkeypatch):
    monkeypatch.setattr("hecgd._MAX_SUPPORT", 400)
    ones = aslinearoperator(np.ones((7000, 1)))
    with pytest.warns(ConvergenceWarning, match="weights are not zero. Raise be"):
        result = solve(randn(0, 7000), problems.banded(7000), -ones @ ones.T, 1e-3)
    assert_allclose(result.elg[-1], -7000 + 7, rtol=1e-3)
