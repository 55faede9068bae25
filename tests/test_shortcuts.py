"""Shortcuts that save time. Each test counts work, and fails if its shortcut is taken out."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import hecgd
import problems
from problems import kernel, pca, pca_eigenvalue, randn, sample, solve


@pytest.fixture
def calls(monkeypatch):
    """Record what a method returns, and its first argument, from now on."""

    def watch(owner, name):
        method, seen = getattr(owner, name), []

        def watched(self, first, *arguments, **keywords):
            result = method(self, first, *arguments, **keywords)
            seen.append((first, result))
            return result

        monkeypatch.setattr(owner, name, watched)
        return seen

    return watch


def small_be(strength):
    K = kernel(sample("digits", 1000))
    return randn(0, 1000), *pca(K), strength * pca_eigenvalue(K)


def test_a_growing_support_is_solved_roughly(calls, monkeypatch):
    descents, work = calls(hecgd._WorkingSet, "descend"), []
    for aim in (hecgd._GROWING, 1e-8):
        monkeypatch.setattr(hecgd, "_GROWING", aim)
        assert solve(*small_be(2e-4)).converged
        work.append(sum(end.work for _, end in descents))
        descents.clear()
    assert work[0] < 0.85 * work[1]


def test_reduction_never_solves_for_the_whole_tail(calls):
    problem = small_be(2e-4)
    whole = np.count_nonzero(solve(*problem).w)
    descents = calls(hecgd._WorkingSet, "descend")
    assert solve(*problem, reduction=True).converged
    assert max(np.count_nonzero(iterate.y) for iterate, _ in descents) < 0.7 * whole


def test_a_large_laplacian_is_factorised_once(calls):
    line, factors = problems.banded(330, 2.0, -1.0), calls(hecgd._Factoriser, "solver")
    result = solve(randn(0, 330**2), problems.banded(330**2), scipy.sparse.kronsum(line, line), 0)
    assert result.converged and len(factors) == 1


def test_a_small_eigenproblem_takes_few_steps(calls):
    steps = calls(hecgd._Subspace, "_extend")
    assert solve(*problems.small_pca(200)[:3], 0).converged and len(steps) <= 8


@pytest.mark.parametrize("size", [1, 5, 32, 67])
def test_the_kernels_cholesky_factor(size):
    H, concavity, L = problems.spd(0, size) - 0.5 * np.eye(size), np.ones(size), np.eye(size)
    assert hecgd._factorise(np.tril(H), 0.0, concavity, L) == (size == 1)
    expected = np.linalg.cholesky(H + 0.45 * np.eye(size))
    for factor in (L, H):  # The second is in place.
        assert hecgd._factorise(H, 0.45, concavity, factor)
        assert_allclose(np.tril(factor), expected, atol=1e-12)
