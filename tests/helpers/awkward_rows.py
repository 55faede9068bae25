"""Data whose rows a uniform sample represents badly, for the estimators.

The reference is a plain NumPy model on as many landmarks: k-means centres, and the centres of the
rare rows, which only the reference is told about.
"""

import numpy as np
import scipy.linalg
from sklearn.cluster import KMeans
from sklearn.metrics.pairwise import pairwise_kernels

from estimators import SparseKernelCCA, SparseKernelPCA, SparseKernelSFA

POINTS = 24


def landmarks(X, rare, count=POINTS):
    some = np.random.default_rng(0).permutation(X)[:3000]
    return np.vstack([*rare, KMeans(count - len(rare), random_state=0).fit(some).cluster_centers_])


def features(X, points, metric, gamma):
    """Centred, in a basis that is orthonormal in the kernel's space."""
    shape = {"metric": metric, "gamma": gamma, "filter_params": True}
    values, vectors = np.linalg.eigh(pairwise_kernels(points, points, **shape))
    clear = values > 1e-10 * values[-1]
    F = pairwise_kernels(X, points, **shape) @ (vectors[:, clear] / np.sqrt(values[clear]))
    return F - F.mean(axis=0)


def pca_share(X, rare, metric="rbf"):
    model = SparseKernelPCA(3, max_support=POINTS, kernel=metric).fit(X)
    F = features(X, landmarks(X, rare), metric, model.views_[0].gamma)
    return model.transform(X).var(axis=0).sum() / np.linalg.eigvalsh(F.T @ F / len(F))[-3:].sum()


def heavy_tails(rng, n):
    X = rng.standard_t(rng.choice([2.5, 3, 5]), (n, rng.choice([4, 12, 40])))
    return pca_share(X, X[np.argsort(-np.linalg.norm(X, axis=1))[: POINTS // 2]], "poly")


def sorted_or_periodic(rng, n):
    period = rng.choice([2, 3, 12, 24])
    group = np.arange(n) % period if rng.random() < 0.5 else np.arange(n) * period // n
    X = 2 * rng.standard_normal((period, 4))[group] + 0.5 * rng.standard_normal((n, 4))
    return pca_share(X + rng.choice([0, 1e3]) * rng.standard_normal(4), [])


def mixed_units(rng, n):
    rare = (rng.random((n, 4)) < rng.uniform(3, 30) / n) * rng.exponential(100, (n, 4))
    X = np.c_[rng.standard_normal((n, 5)), rare] * 10 ** rng.uniform(-2, 3, 9) + 1e4 * rng.random(9)
    found = SparseKernelPCA(9, kernel="linear").fit_transform(X).var(axis=0)
    exact = scipy.linalg.svdvals(X - X.mean(axis=0)) ** 2 / n
    return (found / exact)[exact > 1e-12 * exact[0]].min()


def with_rare_rows(rng, n, rows):
    X, shift = rng.standard_normal((n, rng.choice([3, 5, 8]))), rng.uniform(7, 12)
    X[rows, 0] += shift
    return X, [X[rows].mean(axis=0)], 1 / X.shape[1]


def rare_class(rng, n):
    y = rng.permutation(n) < rng.integers(5, 60)
    X, rare, gamma = with_rare_rows(rng, n, y)
    model = SparseKernelCCA(max_support=POINTS, gamma=gamma, alpha=0).fit(X, y * 1.0)
    F = features(X, landmarks(X, rare, POINTS - 2), "rbf", gamma)
    fitted = F @ np.linalg.lstsq(F, y - y.mean(), rcond=None)[0]
    return model.score(X, y * 1.0) / np.corrcoef(fitted, y)[0, 1]


def rare_episode(rng, n):
    X, rare, gamma = with_rare_rows(
        rng, n, rng.integers(n - 200) + np.arange(rng.integers(30, 200))
    )
    F = features(X, landmarks(X, rare), "rbf", gamma)
    changes = np.diff(F, axis=0)
    slowness = changes.T @ changes / len(changes) + 1e-4 * np.eye(F.shape[1])
    model = SparseKernelSFA(1, max_support=POINTS, gamma=gamma).fit(X)
    return scipy.linalg.eigvalsh(slowness, F.T @ F / n)[0] / model.costs_[0]


FAMILIES = [heavy_tails, sorted_or_periodic, mixed_units, rare_class, rare_episode]


def check(seed, sizes=(1000, 2500, 20_000, 200_000)):
    """Fit one model, and assert that it is within 5% of the reference."""
    rng, family = np.random.default_rng([seed, 18]), FAMILIES[seed % len(FAMILIES)]
    share = family(rng, rng.choice(sizes))
    assert share >= 0.95, (seed, share)
    return family.__name__, "", "within 5%"
