"""The benchmark's problems, on two sets of data. The solver is tuned on the first alone."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import scipy.sparse
from sklearn import datasets

import problems
from problems import patches


class Problem(NamedTuple):
    w: np.ndarray
    C: object
    D: object
    be: float
    W: object = None


def driven_map(N):
    x = np.full(N + 4, 0.6)
    for t in range(1, N + 4):
        x[t] = (3.7 + 0.1 * np.sin(t / 110)) * x[t - 1] * (1 - x[t - 1])
    return np.lib.stride_tricks.sliding_window_view(x, 5)


DATA = {
    "first": {
        "images": lambda N: datasets.load_digits().data[:N],
        "manifold": lambda N: datasets.make_moons(N, noise=0.1, random_state=0)[0],
        "large": lambda N: datasets.make_classification(
            N, 20, n_informative=10, n_classes=4, random_state=0
        )[0],
        "series": lambda N: problems.toy_signal(N)[0],
        "views": problems.two_views,
    },
    "second": {
        "images": lambda N: patches("china.jpg", N),
        "manifold": lambda N: datasets.make_s_curve(N, noise=0.1, random_state=0)[0],
        "large": lambda N: patches("flower.jpg", N),
        "series": driven_map,
        "views": lambda N: np.hsplit(patches("china.jpg", N), 2),
    },
}


@lru_cache(maxsize=1)
def pencil(data, name, N, centred=True):
    """Return C, D and the magnitude of the dense eigenvalue."""
    source = DATA[data][name]
    if name not in ("series", "views"):
        K = problems.kernel(source(N))
        return *problems.pca(K, centred), problems.pca_eigenvalue(K, centred)
    if name == "series":
        C, D = problems.sfa(problems.kernel(source(N)), 1e-10)
    else:
        C, D = problems.cca(*map(problems.kernel, source(N // 2)))
    return C, D, abs(problems.solve(np.ones(N), C, D, 0).elg[-1])


def problem(data, name, N, strength, centred=True):
    C, D, eigenvalue = pencil(data, name, N, centred)
    return Problem(problems.randn(0, N), C, D, strength * eigenvalue)


def laplacian(side):
    line = problems.banded(side, 2.0, -1.0)
    C, D = problems.banded(side**2), scipy.sparse.kronsum(line, line, "csr")
    return Problem(problems.randn(0, side**2), C, D, 0)
