"""A count of variables, beside other packages for sparse PCA and sparse CCA."""

from functools import partial

import numpy as np
import scipy.linalg
from abess.decomposition import SparsePCA

import yardstick
from measure import timed
from problems import components, patches, randn


def abess(R, size):
    definite = (R + R.T) / 2 + 1e-12 * R.max() * np.eye(len(R))  # It refuses rounding below zero.
    v = SparsePCA(support_size=size).fit(Sigma=definite).coef_.ravel()
    return v @ R @ v / (v @ v)


def ours(C, D, size):
    return -components(C, D, 0, 1, max_nonzero=size).costs[0]


def sparse_pca(report):
    X = patches({"first": "china.jpg", "second": "flower.jpg"}[report.data], 2000, side=16)
    for name, R in {"covariance": np.cov(X.T), "correlation": np.corrcoef(X.T)}.items():
        for size in (5, 20, 80, 160):
            report.heading(f"{size} of 256 variables, {name}")
            runs = {
                "hecgd_components": timed(partial(ours, np.eye(256), -R, size)),
                "abess": timed(partial(abess, R, size)),
                "truncated power": timed(partial(yardstick.truncated_power, R, size)),
            }
            for solver, (seconds, variance) in runs.items():
                print(f"  {solver:24} {seconds * 1e3:10.1f} ms  variance {variance:.6g}")


def wide_cca(report):
    """Five of each view's 500 variables share a factor, in 200 rows."""
    if report.data != "first":  # It has its own data.
        return
    report.heading("Planted variables in wide CCA, ten tries")
    planted, found = np.r_[40:45, 570:575], {"hecgd_components": []}
    for seed in range(10):
        X = randn(seed, 200, 1000)
        X[:, planted] += randn(seed + 10, 200, 1)
        S = np.corrcoef(X.T)
        C = scipy.linalg.block_diag(S[:500, :500], S[500:, 500:])
        seconds, correlation = timed(partial(ours, C, C - S, 10), 0.1)
        bar = -yardstick.refit(C, C - S, planted, 1) - 0.02
        found["hecgd_components"].append((seconds, correlation > bar))
    for solver, runs in found.items():
        seconds, share = np.mean(runs, axis=0)
        print(f"  {solver:24} {seconds * 1e3:10.1f} ms  found {share:.0%}")
