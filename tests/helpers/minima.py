"""Problems with many local minima. scripts/best_known.py renews their best known merits.

A merit is the cost, plus a tenth of be for each non-zero. Each one in data/best_known.json is the
lowest of long searches in several orderings of the points, and of what the file held before. It is
an upper bound, so a gap can be negative.
"""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import scipy.linalg

from problems import cca, kernel, pca, randn, sample, sfa, solve

STORED = Path(__file__).parents[1] / "data" / "best_known.json"


class Case(NamedTuple):
    name: str
    C: np.ndarray
    D: np.ndarray
    be: float
    W: np.ndarray  # The lowest dense eigenvectors.
    eigenvalue: float  # The next one's.


def pencils():
    digits = sample("digits", 300, seed=11)
    yield "page", *pca(kernel(digits), centred=False)
    yield "centred", *pca(kernel(sample("breast_cancer", 300, seed=12)))
    yield "narrow", *pca(kernel(randn(13, 250, 20) * 0.9 ** np.arange(20), sharpness=3))
    yield "cca", *cca(*map(kernel, np.hsplit(digits[:120], 2)), c=0.01)
    walk = np.sin(np.cumsum(0.3 * randn(14, 150, 3), axis=0))
    C, D = sfa(K := kernel(walk))
    yield "sfa", C, D + 1e-4 * K
    X = randn(15, 200, 80) + 0.5 * randn(16, 200, 6) @ randn(17, 6, 80)
    X[:, 7] = 4 * randn(18, 200)
    yield "lone variable", np.eye(80), -np.cov(X.T)


@cache
def cases():
    found = []
    for family, C, D in pencils():
        ridge = 1e-12 * np.trace(C) * np.eye(len(C))
        values, vectors = scipy.linalg.eigh(D, C + ridge, subset_by_index=[0, 8])
        for M in (0, 3, 8):
            for share in (0.01, 0.03, 0.1):
                name = f"{family}, {M} columns, share {share}"
                found.append(Case(name, C, D, share * abs(values[0]), vectors[:, :M], values[M]))
    return found


def run(case, ordering=None, **fields):
    """Return the cost and the number of non-zeros."""
    order = np.arange(len(case.C)) if ordering is None else ordering
    C, D = (A[np.ix_(order, order)] for A in (case.C, case.D))
    result = solve(randn(1, len(C)), C, D, case.be, case.W[order], **fields)
    return result.elg[-1], np.count_nonzero(result.w)


def merit(case, cost, count):
    return cost + 0.1 * case.be * count


def gaps(known, runs):
    """As shares of the best known merit or of the dense eigenvalue, whichever is larger."""
    best = np.array([known[case.name] for case in cases()])
    merits = [merit(case, *result) for case, result in zip(cases(), runs, strict=True)]
    return (merits - best) / np.maximum(np.abs(best), [abs(case.eigenvalue) for case in cases()])
