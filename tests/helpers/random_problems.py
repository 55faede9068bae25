"""Random problems, many of them nasty, with checks of what must always hold."""

import warnings

import numpy as np
import scipy.linalg

import problems
import yardstick
from errsokm import errsokm
from hecgd import ConvergenceWarning


def dense(rng, N):
    return problems.spd(rng, N), rng.standard_normal((N, N))


def ill_conditioned(rng, N):
    C, D = (problems.spd(rng, N, 10 ** rng.uniform(2, 9)) for _ in "CD")
    return C, rng.choice([-1, 1]) * D


def graded(rng, N):
    s = 10 ** rng.uniform(-4, 4, N)
    return [A * np.outer(s, s) for A in dense(rng, N)]


def singular(rng, N):
    X = rng.standard_normal((N, rng.integers(4, max(N, 5))))
    return X @ X.T, -X @ problems.spd(rng, X.shape[1]) @ X.T


def identity(rng, N):
    A = rng.standard_normal((N, N)) * (rng.random((N, N)) < 3 / N)
    return np.eye(N), np.diag(rng.random(N)) - A @ A.T


def kernel_pca(rng, N):
    X = problems.sample(rng.choice(["digits", "iris", "moons", "wine", "roll"]), N, rng)
    X = X[rng.integers(len(X), size=N)] if rng.random() < 0.2 or len(X) < N else X
    K = problems.kernel(X, rng.choice(["rbf", "laplacian"]), 10 ** rng.uniform(-1, 1.5))
    return problems.pca(K.astype(np.float32).astype(float) if rng.random() < 0.2 else K)


def kernel_sfa(rng, N):
    X = problems.toy_signal(N)[0] + 0.01 * rng.standard_normal((N, 2))
    return problems.sfa(problems.kernel(X), rng.choice([0, 1e-12, 1e-8]))


def kernel_cca(rng, N):
    return problems.cca(*map(problems.kernel, problems.two_views(N // 2 + 2, rng)))


def banded(rng, N):
    return [A.toarray() for A in problems.tridiagonal(N, rng.choice([0, 0.01, 1]), rng)]


WELL_CONDITIONED = [dense, graded, identity, banded]
FAMILIES = [*WELL_CONDITIONED, ill_conditioned, singular, kernel_pca, kernel_sfa, kernel_cca]


def lowest_eigenvalue(C, D, W):
    """By a dense solver, on the directions where C is clear of rounding. So it may be too high."""
    s = np.diag(C) ** -0.5
    C, D = C * np.outer(s, s), D * np.outer(s, s)
    Z = scipy.linalg.null_space((C @ (W / s[:, None])).T) if W.size else np.eye(len(C))
    values, vectors = np.linalg.eigh(Z.T @ C @ Z)
    clear = values > max(1e-9 * values[-1], -1e3 * values[0])
    Z = Z @ vectors[:, clear] / np.sqrt(values[clear])
    return np.linalg.eigvalsh(Z.T @ D @ Z)[0]


def check(seed):
    """Solve one problem, assert what must always hold, and return how the run ended."""
    rng = np.random.default_rng(seed)
    family = FAMILIES[seed % len(FAMILIES)]
    C, D = family(rng, int(rng.choice([5, 12, 40, 90, 200])))
    C, D = (A * 10 ** (rng.uniform(-10, 10) * (rng.random() < 0.5)) for A in (C, D))
    N, symmetric = len(C), (D + D.T) / 2
    W = rng.standard_normal((N, rng.choice([0, 0, 1, 2]))) / np.sqrt(np.diag(C))[:, None]
    if rng.random() < 0.3:
        W *= np.abs(W) >= np.sort(np.abs(W), axis=0)[-2]
    lowest = lowest_eigenvalue(C, symmetric, W)
    be = rng.choice([0, 1, 1]) * abs(lowest) * 10 ** rng.uniform(-3, 0)
    method = "classic" if rng.random() < 0.1 else "auto"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        result = problems.solve(rng.standard_normal(N), C, D, be, W, method=method)
    assert np.isfinite(result.plg).all() and np.isfinite(result.optimality)
    problems.assert_descends(result, D, be)
    # Where weights cancel, rounding in w'Cw grows with the sum of its terms.
    terms = (np.abs(result.plg) * (np.abs(C) @ np.abs(result.plg))).sum(axis=0).max()
    allowed = 1e-9 if family in WELL_CONDITIONED else min(1e-9 + 1e-14 * terms, 1e-3)
    assert problems.violation(result.plg, C, W) <= allowed
    if method == "auto" and result.converged and be:
        C, symmetric, weights = problems.distinct(C, symmetric, np.c_[result.w, W])
        assert yardstick.optimality(weights[:, 0], C, symmetric, be, weights[:, 1:]) <= 1e-5
    elif method == "auto" and result.converged:
        slack = 1e-7 if family in WELL_CONDITIONED else 1e-4
        assert result.w @ D @ result.w <= lowest + slack * abs(lowest)
    return family.__name__, method, "converged" if result.converged else result.message[:50]


def symmetric(seed):
    """Run "classic" where the projected gradient is often nothing but rounding."""
    rng, seen = np.random.default_rng(seed), []
    N = rng.integers(2, 9)
    C = np.diag(rng.choice([1.0, 1 + seed % 2], N))
    D = np.diag(rng.choice([seed % 3 // 2, seed % 3 > 0], N)) + float(seed % 5 == 0)
    w = np.ones(N) if seed % 4 else rng.choice([1.0, 0, -1], N)
    W = rng.choice([0.0, 0, 1, -1], (N, rng.integers(min(3, N))))
    if np.linalg.matrix_rank(np.c_[W, w]) == (np.linalg.matrix_rank(W) if W.size else 0):
        return "symmetric", "classic", "no start"

    def errfun(w, D, be):
        seen.append(w)
        return errsokm(w, D, be)

    fields = {"method": "classic", "reduction": seed % 7 < 4, "symmetry": seed % 11 < 6}
    be, cost = rng.choice([0, 0.01, 1]), errfun if seed % 13 < 6 else None
    points = problems.solve(w, C, D, be, W, errfun=cost, **fields).plg
    assert problems.violation(np.column_stack([points, *seen]), C, W[:, W.any(axis=0)]) < 1e-9
    return "symmetric", "classic", "admissible"
