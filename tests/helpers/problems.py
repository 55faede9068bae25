"""Seeded problems for the tests and benchmarks, and checks that know nothing of the solver."""

from functools import cache

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, eigsh
from sklearn import datasets
from sklearn.feature_extraction.image import extract_patches_2d
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.preprocessing import scale

import yardstick
from hecgd import hecgd, hecgd_components


def solve(*args, **fields):
    return hecgd(*args, verbose=False, **fields)


def components(*args, **fields):
    return hecgd_components(*args, **{"rng": 0, "verbose": False} | fields)


def checked_components(C, *args, **fields):
    result = components(C, *args, **fields)
    assert result.converged or fields.get("method") == "classic"
    np.testing.assert_allclose(
        result.W.T @ (C @ result.W), np.eye(len(result.costs)), rtol=0, atol=1e-9
    )
    np.testing.assert_array_equal(result.support, np.flatnonzero(result.W.any(axis=1)))
    return result


def randn(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape)


@cache
def _dataset(name):
    if name == "digits":
        return datasets.load_digits().data / 16
    if name == "moons":
        return datasets.make_moons(2000, noise=0.1, random_state=0)[0]
    if name == "roll":
        return scale(datasets.make_swiss_roll(2000, random_state=0)[0])
    return scale(getattr(datasets, f"load_{name}")().data)


def sample(name, N, seed=0):
    return np.random.default_rng(seed).permutation(_dataset(name))[:N]


def patches(image, N, side=8):
    grey = datasets.load_sample_image(image).mean(axis=2) / 255
    X = extract_patches_2d(grey, (side, side), max_patches=N, random_state=0).reshape(N, -1)
    X = X - X.mean(axis=1, keepdims=True)
    return X / np.sqrt(X.var(axis=1, keepdims=True) + 1e-3)


def kernel(X, metric="rbf", sharpness=1.0):
    gamma = sharpness / (X.shape[1] * X.var())
    return pairwise_kernels(X, metric=metric, filter_params=True, gamma=gamma, degree=2)


def pca(K, centred=True):
    A = K - K.mean(axis=0) * centred
    return K, -A.T @ A


def pca_eigenvalue(K, centred=True):
    """The magnitude of the lowest eigenvalue of `pca(K, centred)`."""
    A = K - K.mean(axis=0) * centred
    return eigsh(A - A.mean(axis=1)[:, None] * centred, 1, v0=randn(0, len(K)))[0][0]


def sfa(K, ridge=1e-12):
    A, dK = K - K.mean(axis=0), np.diff(K, axis=0)
    C = A.T @ A / len(K)
    eps = ridge * np.trace(C) * np.eye(len(K))
    return C + eps, dK.T @ dK / len(dK) + 100 * eps


def cca(Kx, Ky, c=0.1):
    N = len(Kx)
    Ax, Ay = Kx - Kx.mean(axis=0), Ky - Ky.mean(axis=0)
    views = [(1 - c) * A.T @ A / (N - 1) + c * K for A, K in ((Ax, Kx), (Ay, Ky))]
    M, zero = Ax.T @ Ay / (N - 1), np.zeros((N, N))
    C = scipy.linalg.block_diag(*views)
    return C + 1e-10 * np.eye(2 * N), -np.block([[zero, M], [M.T, zero]])


def toy_signal(N):
    """Wiskott and Sejnowski's example, and the sine that is hidden in it."""
    t = np.linspace(0, 2 * np.pi, N)
    return np.c_[np.sin(t) + np.cos(11 * t) ** 2, np.cos(11 * t)], np.sin(t)


def two_views(N, seed=0):
    rng = np.random.default_rng(seed)
    t = rng.uniform(-np.pi, np.pi, N)
    X, Y = np.c_[t, np.sin(3 * t)], np.exp(t / 4)[:, None] * np.c_[np.cos(2 * t), np.sin(2 * t)]
    return X + 0.1 * rng.standard_normal((N, 2)), Y + 0.1 * rng.standard_normal((N, 2))


def spd(seed, N, condition=10.0):
    Q = np.linalg.qr(randn(seed, N, N))[0]
    A = Q * np.geomspace(1, 1 / condition, N) @ Q.T
    return (A + A.T) / 2


def small_pca(N=60, seed=0):
    """A start, C, D and a useful be."""
    K = kernel(sample("digits", N, seed))
    return randn(seed, N), *pca(K), 0.02 * pca_eigenvalue(K)


def banded(N, diagonal=1.0, beside=0.0):
    rows = np.ones((3, N)) * beside
    rows[1] = diagonal
    return scipy.sparse.dia_array((rows, [-1, 0, 1]), (N, N)).tocsr()


def tridiagonal(N, disorder=0.1, seed=0):
    """A finite-element mass matrix, and a stiffness matrix with a random potential."""
    diagonal = 2 + disorder * np.random.default_rng(seed).random(N)
    return banded(N, 4 / 6, 1 / 6), banded(N, diagonal, -1.0)


def matvec_only(A):
    return LinearOperator(A.shape, matvec=lambda x: A @ x, dtype=float)


def violation(points, C, W=None):
    """The worst error in either constraint, over the columns of `points`."""
    points = points.reshape(C.shape[0], -1)
    if isinstance(C, np.ndarray):  # Where weights cancel, float64 would add as much error again.
        points = points.astype(np.longdouble)
    products = C @ points
    worst = np.abs((points * products).sum(axis=0) - 1).max()
    if W is None or not np.size(W):
        return worst
    W = W.reshape(C.shape[0], -1)
    return max(worst, np.abs(W.T @ products / np.sqrt((W * (C @ W)).sum(axis=0))[:, None]).max())


def distinct(C, D, W):
    """Return C and D on one point of each set of duplicates, and W with their weights added."""
    _, firsts, labels = np.unique(C, axis=0, return_index=True, return_inverse=True)
    merged = np.zeros((len(firsts), W.shape[1]))
    np.add.at(merged, labels.ravel(), W)
    return C[np.ix_(firsts, firsts)], D[np.ix_(firsts, firsts)], merged


def assert_descends(result, D, be):
    """Recompute the cost of each logged point. `elg` is that cost, which rises only by rounding."""
    points = result.plg.T
    costs = np.array([yardstick.cost(w, D, be) for w in points])
    terms = np.array([yardstick.cost(np.abs(w), abs(D), be) for w in points])
    rounding = 1e-12 * np.maximum(terms, np.r_[0, terms[:-1]])
    assert np.all(np.abs(result.elg - costs) <= rounding), "elg is not the cost of plg"
    assert np.all(np.diff(costs) <= rounding[1:]), "the cost rose"
    assert np.all(np.diff(result.elg) <= 0)


def assert_minimum(result, C, D, be, W=None):
    assert result.converged, result.message
    assert yardstick.optimality(result.w, C, (D + D.T) / 2, be, W) <= 1e-5
    assert violation(result.plg, C, W) <= 1e-9
    assert_descends(result, D, be)
    np.testing.assert_allclose(result.elg[-1], yardstick.cost(result.w.ravel(), D, be), rtol=1e-9)
