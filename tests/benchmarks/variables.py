"""Choosing points: the odds on each kind of matrix, the peers, and large problems."""

import time
from collections import defaultdict
from functools import partial

import numpy as np
from abess.decomposition import SparsePCA

import supports
import yardstick
from measure import peak_megabytes, timed
from problems import banded, components, patches


def abess(R, size):
    lowest = np.linalg.eigvalsh(R)[0]
    definite = (R + R.T) / 2 + (1e-12 * R.max() - min(lowest, 0)) * np.eye(len(R))
    return np.flatnonzero(SparsePCA(support_size=size).fit(Sigma=definite).coef_)


def power_method(R, size):
    return yardstick.truncated_power_support(
        R - min(np.linalg.eigvalsh(R)[0], 0) * np.eye(len(R)), size
    )


def by_peer(peer, case):
    """The peers do ordinary sparse PCA. So they get the diagonal of C, and D deflated by W."""
    scale = case.C.diagonal() ** -0.5
    Q = np.linalg.qr(case.C @ case.W * scale[:, None]).Q
    deflation = np.eye(len(Q)) - Q @ Q.T
    return peer(-deflation @ (case.D * np.outer(scale, scale)) @ deflation, case.size)


def odds(report):
    """The peers find one component, so they get only those problems."""
    if report.data != "first":  # It has its own data.
        return
    report.heading("Share of problems within 1% of the best known support, mean gap, and time")
    solvers = {
        "default": supports.chosen,
        "effort=10": partial(supports.chosen, effort=10),
        "abess": partial(by_peer, abess),
        "truncated power": partial(by_peer, power_method),
    }
    rows = defaultdict(lambda: defaultdict(list))
    for case in (case for seed in supports.SEEDS for case in supports.cases(seed)):
        for name, solver in solvers.items():
            if case.count == 1 or name in ("default", "effort=10"):
                started = time.perf_counter()
                points = solver(case)
                seconds = time.perf_counter() - started
                for kind in (case.kind, "all"):
                    rows[kind][name].append((supports.gap(case, points), seconds))
    for kind, row in rows.items():
        print(f"  {kind:18}", end="")
        for name, runs in row.items():
            gaps, seconds = np.array(runs).T
            print(f" | {name} {np.mean(gaps <= 0.01):4.0%} {gaps.mean():6.1%}", end="")
            print(f" {np.median(seconds) * 1e3:4.0f} ms", end="")
        print()


def sparse_pca(report):
    X = patches({"first": "china.jpg", "second": "flower.jpg"}[report.data], 2000, side=16)
    R = np.cov(X.T) + 1e-9 * np.eye(256)
    for size in (5, 20, 80, 160):
        report.heading(f"{size} of 256 variables")
        solvers = {
            "hecgd_components": lambda k=size: (
                components(np.eye(256), -R, 0, 1, max_nonzero=k).support
            ),
            "abess": lambda k=size: np.flatnonzero(SparsePCA(support_size=k).fit(Sigma=R).coef_),
            "truncated power": partial(yardstick.truncated_power_support, R, size),
        }
        for name, solver in solvers.items():
            seconds, points = timed(solver)
            variance = np.linalg.eigvalsh(R[np.ix_(points, points)])[-1]
            print(f"  {name:24} {seconds * 1e3:10.1f} ms  variance {variance:.6g}")


def wide_data(report):
    """Twenty of 20,000 variables share a factor, in 200 rows."""
    if report.data != "first":
        return
    report.heading("One component with 20 non-zeros, of 200 x 20,000")
    support = np.sort(np.random.default_rng(0).permutation(20_000)[:20])
    X = supports.wide(200, 20_000, support, 0) / 200**0.5

    def with_diagonal():
        D = supports.minus_gram(X)
        D.diagonal = -np.ones(20_000)
        return D

    def solve(make):
        return components(banded(20_000), make(), 0, 1, max_nonzero=20)

    makers = {
        "operator": partial(supports.minus_gram, X),
        "with a diagonal": with_diagonal,
        "forming the matrix": lambda: -X.T @ X,
    }
    times = {}
    for name, make in makers.items():
        times[name], found = timed(partial(solve, make), 0)
        megabytes = peak_megabytes(partial(solve, make))
        hits = np.isin(found.support, support).sum()
        print(f"  {name:24} {times[name]:10.2f} s  peak {megabytes:6.0f} MB  found {hits} of 20")
    report.ratio("Wide data: operator / forming", times["operator"] / times["forming the matrix"])


def sparse_matrix(report):
    if report.data != "first":
        return
    report.heading("One cluster of ten in a sparse matrix")
    for N in (10_000, 100_000, 1_000_000):
        solve = partial(components, *supports.planted(N, 0), 0, 1, max_nonzero=10)
        seconds, found = timed(solve)
        print(f"  N = {N:<20,} {seconds:10.2f} s  cost {found.costs[0]:.3f}")
