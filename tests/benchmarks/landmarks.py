"""The estimators against landmark models, in held-out quality and in time.

python tests/benchmarks/landmarks.py [--only quality small scale]
"""

import argparse
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "tests" / "helpers"), str(ROOT / "docs" / "examples")]

import numpy as np
from scipy.stats import gmean
from sklearn import datasets
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import scale as standardise

import cases
import estimators
import problems
from estimators import SparseKernelCCA, SparseKernelPCA, SparseKernelSFA
from measure import peak_megabytes, timed


def on_landmarks(kind, choose):
    """The same estimator, with its choice of points replaced."""

    def few_points(fit):
        views = zip(fit.all_points, fit.rows.data, strict=True)
        return [view.at(choose(X, fit.budget // len(fit.all_points))) for view, X in views]

    class Landmarks(kind):
        def fit(self, *views):
            with mock.patch.object(estimators.Fit, "few_points", few_points):
                return super().fit(*views)

    return Landmarks


def k_means(X, count):
    return KMeans(count, random_state=0).fit(X).cluster_centers_


def random_rows(X, count):
    return np.random.default_rng(0).permutation(X)[:count]


def sampled_k_means(X, count):
    return k_means(random_rows(X, 10 * count), count)


CHOICES = {"k-means": k_means, "k-means, subsample": sampled_k_means, "random": random_rows}


def tasks():
    """Yield a method, a name, the views, a number of components, and budgets."""
    shuffled = np.random.default_rng(0).permutation
    digits, patches = shuffled(datasets.load_digits().data), cases.patches("flower.jpg", 3000)
    for name, X in {
        "digits": digits,
        "breast cancer": shuffled(standardise(datasets.load_breast_cancer().data)),
        "diabetes": datasets.load_diabetes().data,
        "patches": patches,
        "classes": cases.DATA["first"]["large"](3000),
        "swiss roll": datasets.make_swiss_roll(2000, noise=0.5, random_state=0)[0],
    }.items():
        yield SparseKernelPCA, name, [X], 10, (15, 25, 40)
    walk = np.sin(np.cumsum(0.1 * problems.randn(0, 3000, 4), axis=0) @ problems.randn(1, 4, 8))
    noisy = problems.toy_signal(1000)[0][np.arange(3000) % 999] + 0.02 * problems.randn(2, 3000, 2)
    for name, X in {"driven map": cases.driven_map(3000), "walk": walk, "toy": noisy}.items():
        yield SparseKernelSFA, name, [X], 3, (10, 20)
    for name, views in {
        "digit halves": np.hsplit(digits, 2),
        "patch halves": np.hsplit(patches, 2),
        "wave and spiral": problems.two_views(3000),
    }.items():
        yield SparseKernelCCA, name, views, 5, (16, 30)


def held_out(model, views):
    """Fit on the first two thirds. Return the seconds, and the score on the rest."""
    split, started = 2 * len(views[0]) // 3, time.perf_counter()
    model.fit(*(X[:split] for X in views))
    return time.perf_counter() - started, model.score(*(X[split:] for X in views))


def quality():
    shortfalls = {}
    for kind, name, views, count, budgets in tasks():
        shape = {"gamma": "scale"} | ({"alpha": 1e-2} if kind is SparseKernelCCA else {})
        dense = held_out(kind(count, max_support=None, **shape), views)[1]
        print(f"{kind.__name__}, {name}: dense {dense:.4g}")
        for budget in budgets:
            seconds, score = held_out(kind(count, max_support=budget, **shape), views)
            row = f"  {budget:3} points, {seconds:.2f} s: ours {score:.4g}"
            for rival, choose in CHOICES.items():
                # At equal time, a rival gets the most points that it can fit as quickly.
                scores = []
                for points in budget * 2 ** np.arange(4):
                    model = on_landmarks(kind, choose)(count, max_support=points, **shape)
                    if 2 * points > len(views[0]) and scores:
                        break
                    took, theirs = held_out(model, views)
                    if took > seconds and scores:
                        break
                    scores.append(theirs)
                row += f" | {rival} {scores[0]:.4g}, in our time {scores[-1]:.4g}"
                floor = 1e-4 * abs(dense)  # A model can beat the dense one on held-out rows.
                for key, theirs in (("equal points", scores[0]), ("equal time", scores[-1])):
                    ratio = max(dense - score, floor) / max(dense - theirs, floor)
                    shortfalls.setdefault((kind.__name__, rival, key), []).append(ratio)
            print(row, flush=True)
    for key, ratios in shortfalls.items():
        print(
            *key, f"our shortfall / theirs {gmean(ratios):.2f}, worst {max(ratios):.2f}", sep=": "
        )


def scale():
    for N, d in [(100_000, 64), (1_000_000, 16)]:
        X = datasets.make_classification(N, d, n_informative=10, n_classes=4, random_state=0)[0]
        gamma = 1 / (d * X.var())
        for name, fit in {
            "SparseKernelPCA": lambda X=X: SparseKernelPCA(10, max_support=40).fit(X),
            "KMeans alone": lambda X=X: k_means(X, 40),
            "Nystroem with PCA": lambda X=X, gamma=gamma: make_pipeline(
                Nystroem(gamma=gamma, n_components=40), PCA(10)
            ).fit(X),
        }.items():
            print(f"{N:,} x {d}, {name}: {timed(fit)[0]:.2f} s, {peak_megabytes(fit):.0f} MB")
    for N in (100_000, 1_000_000):
        for name, fit in {
            "SFA": lambda N=N: SparseKernelSFA(3, max_support=40).fit(X[:N]),
            "CCA": lambda N=N: SparseKernelCCA(3, max_support=40).fit(X[:N, :8], X[:N, 8:]),
        }.items():
            print(f"{N:,} x 16, {name}: {timed(fit)[0]:.2f} s, {peak_megabytes(fit):.0f} MB")


def small():
    X = cases.patches("flower.jpg", 2000)
    for N in (500, 2000):
        for kind in (SparseKernelPCA, SparseKernelSFA, SparseKernelCCA):
            views = np.hsplit(X[:N], 2) if kind is SparseKernelCCA else [X[:N]]
            seconds, _ = timed(partial(kind().fit, *views))
            print(f"{N:,} x 64, default {kind.__name__}: {seconds:.2f} s")


if __name__ == "__main__":
    groups = {group.__name__: group for group in (quality, small, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=groups, default=groups)
    for name in parser.parse_args().only:
        groups[name]()
