"""Kernel PCA of data as people have them, judged in the kernel's feature space.

Each family returns the kernel as a user would compute it, and exact features F with K = FF'. The
judge works on F alone, in float64 and clear of the cancellation that the solver has to live with.
"""

import warnings
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.spatial.distance import cdist

import problems
import yardstick
from hecgd import ConvergenceWarning


class Data(NamedTuple):
    K: np.ndarray
    F: np.ndarray
    accuracy: float = 1e-6  # What the digits of K and D allow, as a share of the first eigenvalue.
    smallest: float = 1e-4  # Components are asked for down to this share of it.


def rbf(X, gamma):
    K = np.exp(-gamma * cdist(X, X, "sqeuclidean"))
    values, vectors = np.linalg.eigh(K)
    return Data(K, vectors * np.sqrt(np.maximum(values, 0)))


def whole_numbers(rng, N):
    lows = rng.choice([0, 18, 1000, 1990], rng.integers(3, 8))
    X = (lows + rng.integers(0, rng.choice([5, 30, 80], len(lows)), (N, len(lows)))).astype(float)
    return Data(X @ X.T, X)


def float32(rng, N):
    X = rng.standard_normal((N, rng.integers(2, 9))) + rng.choice([0, 3, 10])
    single, gamma = X.astype(np.float32), 10 ** rng.uniform(-0.5, 0.5) / X.shape[1]
    if rng.random() < 0.3:
        return Data(single @ single.T, single.astype(float), 1e-3, 0.05)
    squares, exact = (single * single).sum(axis=1), rbf(single.astype(float), gamma)
    computed = np.exp(np.float32(-gamma) * (squares[:, None] - 2 * single @ single.T + squares))
    K = [exact.K.astype(np.float32), computed][rng.integers(2)]
    return Data(K.astype([np.float32, float][rng.integers(2)]), exact.F, 1e-3, 0.05)


def offset(rng, N):
    spreads = np.geomspace(1, 0.1, rng.integers(3, 8))
    X = rng.standard_normal((N, len(spreads))) * spreads + 10 ** rng.uniform(1, 5)
    X *= 10 ** rng.uniform(-2, 2)
    return Data(X @ X.T, X, 1e-3, 0.05)


def discrete(rng, N):
    X = rng.integers(0, rng.choice([2, 3, 5]), (N, rng.integers(3, 7))).astype(float)
    return rbf(X, 10 ** rng.uniform(-0.3, 0.5) / (X.shape[1] * X.var()))


def one_dimension(rng, N):
    x = [rng.standard_normal(N), rng.random(N) * 3, np.linspace(0, 3, N)][rng.integers(3)]
    return rbf(x[:, None], 10 ** rng.uniform(-1, 1))


def tied(rng, N):
    angles = np.arange(N) * 2 * np.pi / N
    circle = np.c_[np.cos(angles), np.sin(angles)]
    corners = np.arange(2 ** int(np.log2(N)))[:, None] >> np.arange(int(np.log2(N))) & 1
    if (kind := rng.integers(3)) == 2:
        return Data(np.eye(N), np.eye(N))
    return rbf([circle, corners * 1.0][kind], 10 ** rng.uniform(-0.5, 0.5))


FAMILIES = [whole_numbers, float32, offset, discrete, one_dimension, tied]


def variances(F, directions):
    """The eigenvalues of the covariance within the span of some directions, highest first."""
    return scipy.linalg.svdvals((F - F.mean(axis=0)) @ directions) ** 2 / len(F)


def check(seed):
    """Solve one problem, assert that it is right, and return its family, kind and ending."""
    rng = np.random.default_rng([seed, 9])
    family = FAMILIES[seed % len(FAMILIES)]
    K, F, accuracy, smallest = family(rng, int(rng.choice([12, 40, 90, 200])))
    A, dense = K - K.mean(axis=0), variances(F, np.eye(F.shape[1]))
    C, D, slack = K, -A.T @ A / len(K), accuracy * dense[0]
    count = rng.integers(1, min(np.sum(dense > smallest * dense[0]), 4) + 1)
    be = rng.choice([0, 1]) * dense[0] * 10 ** rng.uniform(-2.5, -1)
    budget = rng.choice([None, count + rng.integers(1, 10)])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        found = problems.components(C, D, be, count, max_support=budget)
    directions = (F.T.astype(np.longdouble) @ found.W).astype(float)
    penalties = np.array([be * yardstick.penalty(w) for w in found.W.T])
    costs = penalties - (F @ directions).var(axis=0)
    assert np.abs(directions.T @ directions - np.eye(count)).max() <= 10 * accuracy
    assert np.abs(found.costs - costs).max() <= 10 * slack
    assert len(found.support) <= (budget or len(K))
    if not be and found.converged:
        best = variances(F, scipy.linalg.orth(F[found.support].T, 1e-9)) if budget else dense
        assert np.abs(costs + best[:count]).max() <= slack
    if be:
        judge_sparse(found, C, D, be, F, budget, accuracy)
    # Where points are dependent, weights on them can cancel and lower the penalty for ever.
    distinct = len(np.unique(K, axis=0))
    has_minimum = not be or np.linalg.matrix_rank(F, 1e-3) == distinct
    kind = "has a minimum" if has_minimum else "may have none"
    return family.__name__, kind, "converged" if found.converged else "warns"


def judge_sparse(found, C, D, be, F, budget, accuracy):
    labels = np.unique(C, axis=0, return_inverse=True)[1].ravel()
    for w in found.W.T:
        assert not set(labels[w > 0]) & set(labels[w < 0]), "opposite on twins"
    if budget:
        return
    singles = (F @ F.T).var(axis=0) / np.maximum((F * F).sum(axis=1), 1e-300)
    assert found.costs[0] <= be - singles.max() * (1 - 10 * accuracy)
    C, D, W = problems.distinct(*((A + A.T.astype(float)) / 2 for A in (C, D)), found.W)
    for j, w in enumerate(W.T * found.converged):
        if w.any():  # The yardstick's own products round by this much.
            rounding = 1e-14 * (np.abs(D).max() + abs(w @ D @ w) * C.max()) * (w @ w) / be
            assert yardstick.optimality(w, C, D, be, W[:, :j]) <= max(1e-5, rounding, accuracy / 10)


def linear_pca(X):
    """C and D for the variance of a linear kernel, and the eigenvalues that they should give."""
    K = X @ X.T
    return K, problems.pca(K)[1] / len(K), -np.linalg.eigvalsh(np.cov(X.T, bias=True))[::-1]


def raw_units(seed):
    """Ask for ever more components of columns in very different units. None may be noise."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((200, 5)) * 10 ** rng.uniform(-2, 5, 5)
    C, D, expected = linear_pca(X - X.mean(axis=0))
    for count in range(1, 6):
        try:
            found = problems.components(C, D, 0, count)
        except ValueError:
            assert expected[count - 1] > 1e-5 * expected[0], "refused, though it is clear of noise"
            return "raw_units", "", "refused"
        np.testing.assert_allclose(found.costs, expected[:count], rtol=0.1)
    return "raw_units", "", "converged"
