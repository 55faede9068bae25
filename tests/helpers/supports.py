"""Problems of choosing points, on each kind of matrix. None is small enough to be enumerated.

data/best_supports.json holds the lowest summed cost that long searches found for each, in several
orderings of the points. It is an upper bound, so a gap can be negative.
"""

import json
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import LinearOperator
from sklearn import datasets
from sklearn.preprocessing import scale

import problems
from problems import kernel

STORED = Path(__file__).parents[1] / "data" / "best_supports.json"
SEEDS = range(5)


class Case(NamedTuple):
    kind: str
    name: str
    C: np.ndarray
    D: np.ndarray
    W: np.ndarray
    count: int
    size: int


def windows(signal, width):
    return np.lib.stride_tricks.sliding_window_view(signal, width).copy()


def pulses(rng, length):
    phase = np.cumsum(0.7 + 0.08 * rng.standard_normal(length))
    swell = 1 + 0.6 * np.sin(np.arange(length) / rng.uniform(10, 40))
    return np.exp(1.5 * np.sin(phase)) * swell + 0.1 * rng.standard_normal(length)


def lagged(signal, lag):
    """Covariances of some delays and their products, at no lag and at one."""
    delays = windows(scale(signal), 8)
    i, j = np.triu_indices(8)
    X = scale(np.c_[delays, delays[:, i] * delays[:, j]])
    across = X[:-lag].T @ X[lag:] / len(X)
    return X.T @ X / len(X) + 1e-3 * np.eye(len(across)), -(across + across.T) / 2


def linear_cca(X, Y):
    R, p = np.corrcoef(X.T, Y.T), X.shape[1]
    within = scipy.linalg.block_diag(R[:p, :p], R[p:, p:])
    return within + 0.1 * np.eye(len(R)), within - R


def covariance(S):
    return np.eye(len(S)), -S


def wide(rows, columns, support, seed):
    """Standardised noise, in which the variables of the support share a factor."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((rows, columns))
    X[:, support] += 1.2 * rng.standard_normal((rows, 1))
    return scale(X)


def minus_gram(X):
    """-X'X as an operator with no diagonal."""

    def product(V):
        return X.T @ -(X @ V)

    return LinearOperator((X.shape[1],) * 2, product, matmat=product, dtype=float)


def planted(N, seed, size=10, correlation=0.8):
    """C and D for one strong cluster among weak ones of three variables, in any order."""
    rng = np.random.default_rng(seed)
    weak = rng.uniform(0.1, 0.5, (N - size) // 3)
    links = scipy.sparse.kron(scipy.sparse.diags_array(weak), 1 - np.eye(3), "csr")
    strong = scipy.sparse.csr_array(correlation * (1 - np.eye(size)))
    links = scipy.sparse.block_diag([strong, links], "csr")
    order = rng.permutation(links.shape[0])
    identity = scipy.sparse.eye_array(len(order), format="csr")
    return identity, -identity - links[order][:, order]


def kinds(rng):
    """Yield a kind, C, D, and jobs. A job is the components, the points, and the columns of W."""

    def some(X, count):
        return rng.permutation(X)[:count]

    yield "lagged features", lagged(pulses(rng, 3000), rng.integers(8, 25)), [(1, 3, 0), (2, 8, 0)]
    raw = np.cov(some(datasets.load_breast_cancer().data, 300).T)
    yield "raw covariance", covariance(raw), [(1, 5, 1), (1, 6, 2)]
    topics = rng.dirichlet(np.full(5, 0.3), 300) @ rng.dirichlet(np.full(90, 0.3), 5)
    yield "counts", covariance(np.cov(rng.poisson(50 * topics).T)), [(1, 8, 1), (3, 12, 0)]
    group = rng.integers(10, size=80)
    share = rng.uniform(0.2, 0.9, 10)[group]
    X = rng.normal(size=(300, 10))[:, group] * share**0.5
    X += rng.normal(size=X.shape) * (1 - share) ** 0.5
    yield "clusters", covariance(np.corrcoef(X.T)), [(1, 6, 2), (4, 24, 0)]
    X = rng.normal(size=(400, 15)) @ (rng.normal(size=(15, 250)) * (rng.random((15, 250)) < 0.15))
    X += 1.5 * rng.normal(size=X.shape)
    yield "factors", covariance(np.corrcoef(X.T)), [(1, 10, 0), (1, 10, 2), (4, 30, 0)]
    pixels = some(problems.patches("flower.jpg", 1500, 11), 600)
    yield "image patches", covariance(np.corrcoef(pixels.T)), [(1, 8, 0), (1, 20, 1)]
    X = wide(120, 700, np.r_[some(350, 10), 350 + some(350, 10)], rng)
    yield "wide CCA", linear_cca(*np.hsplit(X, 2)), [(1, 8, 0), (1, 20, 0)]
    digits = some(datasets.load_digits().data, 300)
    halves = np.hsplit(digits + 0.5 * rng.normal(size=digits.shape), 2)
    yield "linear CCA", linear_cca(*halves), [(1, 6, 0), (1, 10, 1), (3, 18, 0)]
    within = rng.normal(size=(70, 250)) + rng.normal(size=(70, 3)) @ rng.normal(size=(3, 250))
    gap = 0.2 * rng.normal(size=250) + 0.7 * (rng.permutation(250) < 8)
    fisher = np.cov(within.T) + 0.5 * np.eye(250), -np.outer(gap, gap)
    yield "Fisher", fisher, [(1, 4, 0), (1, 10, 0)]
    mixing = np.exp(-(np.subtract.outer(np.arange(32), rng.uniform(0, 32, 18)) ** 2) / 9)
    A, B = (mixing * rng.lognormal(0, 0.5, 18) @ mixing.T + 0.01 * np.eye(32) for _ in range(2))
    yield "spatial patterns", (A + B, -A), [(1, 4, 0), (2, 8, 0)]
    yield "kernel PCA", problems.pca(kernel(digits)), [(1, 6, 0), (1, 12, 3), (5, 20, 0)]
    views = (kernel(half[:150]) for half in halves)
    yield "kernel CCA", problems.cca(*views, c=0.01), [(1, 8, 0), (3, 24, 0)]
    K = kernel(windows(pulses(rng, 257), 8))
    C, D = problems.sfa(K)
    yield "kernel SFA", (C, D + 1e-4 * K), [(1, 10, 0), (3, 20, 0)]


def earlier(C, D, count, size):
    """Stand-ins for earlier components: the lowest eigenvectors, cut to their largest weights."""
    ridge = 1e-10 * np.trace(C) * np.eye(len(C))
    W = scipy.linalg.eigh(D, C + ridge)[1][:, :count]
    return W * (np.abs(W) >= np.sort(np.abs(W), axis=0)[-size])


@cache
def cases(seed):
    return [
        Case(kind, f"{kind}, seed {seed}, {count} on {size} after {M}", C, D, W, count, size)
        for kind, (C, D), jobs in kinds(np.random.default_rng([seed, 4]))
        for count, size, M in jobs
        for W in [earlier(C, D, M, size)]
    ]


def total(case, points):
    """The lowest summed cost on those points, by a dense solver."""
    normals = (case.C @ case.W)[points]
    Z = scipy.linalg.null_space(normals.T, 1e-10) if normals.any() else np.eye(len(points))
    if Z.shape[1] < case.count:
        return np.inf
    D, C = (Z.T @ A[np.ix_(points, points)] @ Z for A in (case.D, case.C))
    return scipy.linalg.eigvalsh(D, C)[: case.count].sum()


def chosen(case, ordering=None, **fields):
    order = np.arange(len(case.C)) if ordering is None else ordering
    C, D = (A[np.ix_(order, order)] for A in (case.C, case.D))
    limits = {"W": case.W[order], "max_support": case.size}
    return order[problems.components(C, D, 0, case.count, **limits, **fields).support]


@cache
def _best_known():
    return json.loads(STORED.read_text())


def gap(case, points):
    """How far the points' cost is above the best known, as a share of that."""
    best = _best_known()[case.name]
    return (total(case, points) - best) / abs(best)
