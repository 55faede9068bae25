# SPDX-License-Identifier: BSD-3-Clause
# Copyright (c) 2027, the hecgd developers
#
# Redistribution and use in source and binary forms, with or without modification, are permitted
# provided that the following conditions are met:
# 1. Redistributions of source code must retain the above copyright notice, this list of conditions
#    and the following disclaimer.
# 2. Redistributions in binary form must reproduce the above copyright notice, this list of
#    conditions and the following disclaimer in the documentation and/or other materials provided
#    with the distribution.
# 3. Neither the name of the copyright holder nor the names of its contributors may be used to
#    endorse or promote products derived from this software without specific prior written
#    permission.
# THIS SOFTWARE IS PROVIDED BY THE COPYRIGHT HOLDERS AND CONTRIBUTORS "AS IS" AND ANY EXPRESS OR
# IMPLIED WARRANTIES, INCLUDING, BUT NOT LIMITED TO, THE IMPLIED WARRANTIES OF MERCHANTABILITY AND
# FITNESS FOR A PARTICULAR PURPOSE ARE DISCLAIMED. IN NO EVENT SHALL THE COPYRIGHT HOLDER OR
# CONTRIBUTORS BE LIABLE FOR ANY DIRECT, INDIRECT, INCIDENTAL, SPECIAL, EXEMPLARY, OR CONSEQUENTIAL
# DAMAGES (INCLUDING, BUT NOT LIMITED TO, PROCUREMENT OF SUBSTITUTE GOODS OR SERVICES; LOSS OF USE,
# DATA, OR PROFITS; OR BUSINESS INTERRUPTION) HOWEVER CAUSED AND ON ANY THEORY OF LIABILITY, WHETHER
# IN CONTRACT, STRICT LIABILITY, OR TORT (INCLUDING NEGLIGENCE OR OTHERWISE) ARISING IN ANY WAY OUT
# OF THE USE OF THIS SOFTWARE, EVEN IF ADVISED OF THE POSSIBILITY OF SUCH DAMAGE.
"""scikit-learn estimators for sparse kernel PCA, SFA and CCA. Copy this file and adapt it.

A fit chooses points on a bounded, weighted sample that favours unusual rows, and for the RBF kernel
moves them down the method's cost. It then solves for their weights on sums over all the rows. So
time grows in proportion to the rows, and memory does not grow.

Only `fit` needs hecgd and numba. Pickled models open in every later version of this file.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass
from functools import partial
from importlib import import_module, util
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.preprocessing import normalize
from sklearn.utils import check_array, check_random_state, column_or_1d, gen_batches
from sklearn.utils.extmath import row_norms
from sklearn.utils.random import sample_without_replacement
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from threadpoolctl import threadpool_limits

__version__ = "0.3.0"
MODEL_FORMAT = 3  # Of a pickled model. `__setstate__` brings earlier ones up to it.

type Array = NDArray[Any]

SAMPLE_ROWS = 3000  # Points are judged on so many rows, and ten for each point if that is more.
UNUSUAL_ROWS = 400  # So many more, which are candidates too, are drawn by their
LANDMARKS = 32  # distance from the nearest of so many random rows.
ROW_POOL = 2000  # Candidates where points stay on rows. Up to this size, a fit is exact.
MOVING_POOL = 240  # Fewer serve where points move afterwards, or three for each if that is more.
DENSE_LIMIT = 8000  # Weights in a model with no budget and no penalty. Its fit takes about 4 GB.
LARGEST_BUDGET = 1000  # That of hecgd_components.
DEFAULT_BUDGET = 50  # Points in the default model,
POINTS_PER_COMPONENT = 4  # or this many for each component and view, if that is more.
OFFSET_ROWS = 50  # The median of so many rows is close enough to keep moments from cancelling.
LLOYD_STEPS = 6  # Centres are only candidates, so they need not converge.
SPARE_POINTS = 6  # So many centres of the unusual rows find an episode, and add little time.
SPARE_ALPHA = 1e-6  # Below this, SFA needs the digits that only whitening its final points keeps.
MOVES = 24  # Steps of L-BFGS. More gain little on held-out rows.
RIDGE = 1e-12  # Of each variance, for each point: clear of the rounding in a covariance.
SLOWNESS_RIDGE = 100  # Times that on D, or the slowest feature would be a null vector.
# While points move, this ridge keeps them from merging, where the steps would magnify rounding.
# It is absolute, so that a point that strays from all the data does no harm.
MOVING_RIDGE = 1e-8
NULL = 1e-13  # A share of a kernel matrix's largest eigenvalue that is rounding.
INDEPENDENT = 1e-10  # A share of a squared length that is clear of the rounding in long sums.
BLOCK_ENTRIES = 2**17  # Kernel values at a time: they stay in the cache.
ANCHORS = 200  # The most points that the map back to the input rests on,
BACK_RIDGE = 1e-6  # and the ridge of that regression.


# ---- Data and kernels ---------------------------------------------------------------------------


def is_dask(X: Any) -> bool:
    return type(X).__module__.startswith("dask.array")


def read(X: Any, rows: slice | Array) -> Any:
    """Return some rows in float64, in memory. Sparse rows stay sparse."""
    part = X[rows].compute() if is_dask(X) else X[rows]
    part = part.astype(np.float64, copy=False)
    if not np.isfinite(part.data if scipy.sparse.issparse(part) else part).all():
        raise ValueError("the input holds NaN or infinity")
    return part


def dense(X: Any) -> Array:
    return X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)


def column_moments(X: Any, shares: Array) -> tuple[Array, Array]:
    """Return each column's weighted mean and variance."""
    if scipy.sparse.issparse(X):
        return (mean := X.T @ shares), X.multiply(X).T @ shares - mean**2
    mean = X[0] + shares @ (X - X[0])  # A constant column has no variance, even by rounding.
    return mean, shares @ (X - mean) ** 2


def rbf(A: Array, B: Array) -> Array:
    """exp(-|a - b|^2), for rows that are near the origin."""
    K = A @ (2 * B.T)
    K -= row_norms(A, squared=True)[:, None]
    K -= row_norms(B, squared=True)
    return np.exp(K, out=K)


class Kernel(NamedTuple):
    """A kernel of ``(x - origin) / units``. Those are set only where they change no model."""

    metric: Any
    gamma: float
    degree: float
    coef0: float
    origin: Any = None
    units: Any = 1.0

    def place(self, X: Any) -> Any:
        if self.metric == "chi2":  # scikit-learn's wants dense rows that it could write to.
            return dense(X).copy()
        return X if self.origin is None else (dense(X) - self.origin) / self.units

    def __call__(self, X: Any, points: Any) -> Array:
        if not points.shape[0]:  # A large be can empty one view of CCA.
            return np.empty((X.shape[0], 0))
        X, points = self.place(X), self.place(points)
        if self.metric == "rbf" and self.origin is not None:
            return rbf(X, points)
        shape = {"gamma": self.gamma, "degree": self.degree, "coef0": self.coef0}
        shape = {} if callable(self.metric) else shape | {"filter_params": True}
        return pairwise_kernels(X, points, metric=self.metric, **shape)


class Expansion(NamedTuple):
    """A fitted view. It maps x to ``kernel(x, points) @ weights - offset``."""

    indices: NDArray[np.intp]  # The points' rows in the training data, or -1 where they are none.
    points: Any
    weights: Any  # None stands for the identity.
    offset: Any
    kernel: Kernel

    @property
    def gamma(self) -> float:
        return self.kernel.gamma

    def __call__(self, X: Any) -> Array:
        kernel = self.kernel
        if kernel.metric == "linear" and kernel.origin is not None and self.weights is not None:
            return kernel.place(X) @ self.directions() - self.offset  # Large values would cancel.
        values = kernel(X, self.points)
        values = values if self.weights is None else values @ self.weights
        values -= self.offset
        return values

    def directions(self) -> Array:
        return self.kernel.place(self.points).T @ self.weights

    def keep(self, which: Array) -> Expansion:
        return Expansion(self.indices[which], self.points[which], None, 0.0, self.kernel)

    def joined(self, points: Any, rows: Any = -1) -> Expansion:
        is_sparse = scipy.sparse.issparse(points)
        stack = partial(scipy.sparse.vstack, format="csr") if is_sparse else np.vstack
        indices = np.append(self.indices, np.broadcast_to(rows, points.shape[0]))
        return self._replace(indices=indices, points=stack([self.points, points]))

    def whitened(self) -> Expansion:
        """The same span, orthonormal in the kernel's space, so that covariances lose no digits."""
        if self.kernel.metric == "linear" and self.kernel.origin is not None:
            # The points' own singular values keep twice the digits, for columns in mixed units.
            vectors, roots, _ = np.linalg.svd(self.kernel.place(self.points), full_matrices=False)
            clear = roots > NULL * roots.max(initial=0)
            return self._replace(weights=vectors[:, clear] / roots[clear])
        values, vectors = np.linalg.eigh(self.gram())
        clear = values > NULL * values.max(initial=0)
        return self._replace(weights=vectors[:, clear] / np.sqrt(values[clear]))

    def gram(self) -> Array:
        if self.weights is None:
            return self.kernel(self.points, self.points)
        return np.eye(self.weights.shape[1])


def project(X: Any, view: Expansion) -> Any:
    if is_dask(X):
        shape = {"chunks": (X.chunks[0], len(view.offset)), "meta": np.empty((0, 0))}
        return X.rechunk({1: -1}).map_blocks(partial(project, view=view), **shape)
    features = np.empty((X.shape[0], len(view.offset)))
    for rows, (part,) in blocks([X], None, len(view.indices)):
        features[rows] = view(part)
    return features


# ---- Passes over all the rows -------------------------------------------------------------------
#
# For SFA, `steps` weighs the step from each row to the next, and is zero where a sequence ends.
# Each part of the data then comes with the row that follows it. Otherwise `steps` is None.


def blocks(data: Sequence[Any], steps: Any, width: int) -> Iterator[tuple[slice, list[Any]]]:
    """Yield the views a few rows at a time, if each row will give `width` values."""
    count = data[0].shape[0] if steps is None else len(steps)
    for rows in gen_batches(count, max(BLOCK_ENTRIES // max(width, 1), width)) if count else ():
        yield rows, [read(X, slice(rows.start, rows.stop + (steps is not None))) for X in data]


def over_chunks(task: Callable[..., Any], data: Sequence[Any], steps: Any) -> list[Any]:
    """Return ``task(data, steps, first_row)`` for each Dask chunk, or for all the rows at once."""
    if not any(map(is_dask, data)):
        return [task(data, steps, 0)]
    import dask.array

    sizes = tuple(size for size in next(filter(is_dask, data)).chunks[0] if size)
    views = [(X if is_dask(X) else dask.array.asarray(dense(X))).rechunk((sizes, -1)) for X in data]
    if steps is not None:
        views = [dask.array.overlap.overlap(views[0], {0: (0, 1), 1: 0}, "none")]
        views.append(dask.array.from_array(steps[:, None], (sizes, 1)))
    firsts, count = np.cumsum([0, *sizes]).tolist(), len(data)

    def boxed(*parts: Any, block_id: tuple[int, ...]) -> Array:
        box, own = np.empty((1, 1), object), parts[-1][:, 0] if len(parts) > count else None
        box[0, 0] = task(parts[:count], own, firsts[block_id[0]])
        return box

    # One blockwise layer. A task for each slice would go through the whole graph each time.
    boxes = dask.array.map_blocks(boxed, *views, chunks=(1, 1), meta=np.empty((0, 0), object))
    return list(boxes.compute()[:, 0])


class Moments(NamedTuple):
    """Means over the rows: of the views' features side by side, and of their outer products."""

    mean: Array
    covariance: Array
    change: Any  # Of the differences between consecutive rows, for SFA.


def moments(
    data: Sequence[Any], steps: Any, views: Sequence[Expansion], shares: Any = None, bar: Any = None
) -> Moments:
    """Take the moments of the views before their offsets, which must be near their means."""

    def sums(data: Sequence[Any], steps: Any, _: int) -> list[Any]:
        totals: list[Any] = [0.0, 0.0, 0.0]
        for rows, parts in blocks(data, steps, sum(len(view.indices) for view in views)):
            F = [view(X) for view, X in zip(views, parts, strict=True)]
            F, count = F[0] if len(F) == 1 else np.hstack(F), rows.stop - rows.start
            roots = np.ones(count) if shares is None else np.sqrt(shares[rows])
            own = F[:count] if shares is None else F[:count] * roots[:, None]
            totals[0] += roots @ own
            totals[1] += own.T @ own
            if steps is not None:
                changes = np.diff(F, axis=0) * np.sqrt(steps[rows][: len(F) - 1, None], dtype=float)
                totals[2] += changes.T @ changes
            if bar:
                bar.update(count)
        return totals

    first, second, change = map(sum, zip(*over_chunks(sums, data, steps), strict=True))
    count = data[0].shape[0] if shares is None else shares.sum()
    mean, offsets = first / count, np.concatenate([view.offset for view in views])
    change = 0.0 if steps is None else change / steps.sum()
    return Moments(mean + offsets, second / count - np.outer(mean, mean), change)


def roughly_centred(views: Sequence[Expansion], sample: Sample) -> list[Expansion]:
    """Give the views offsets from a few rows, so that their moments do not cancel."""
    few = slice(None, None, 1 + len(sample.rows) // OFFSET_ROWS)
    pairs = zip(views, sample.data, strict=True)
    return [view._replace(offset=np.median(view(X[few]), axis=0)) for view, X in pairs]


class Form(NamedTuple):
    """C or D, as a weighted sum of moments."""

    within: float = 0.0  # The covariance within each view,
    between: float = 0.0  # and that between them.
    change: float = 0.0
    length: float = 0.0  # The squared length in the kernel's space.
    ridge: float = 0.0

    def covariance_weights(self, sizes: Sequence[int]) -> Any:
        if len(sizes) == 1:
            return self.within
        view = np.repeat(np.arange(len(sizes)), sizes)
        return np.where(view[:, None] == view, self.within, self.between)

    def matrix(self, found: Moments, grams: Sequence[Array]) -> Array:
        A = self.covariance_weights([len(gram) for gram in grams]) * found.covariance
        if self.change:
            A += self.change * found.change
        if self.length:
            A += self.length * scipy.linalg.block_diag(*grams)
        A.flat[:: len(A) + 1] += self.ridge * len(A) * np.maximum(found.covariance.diagonal(), 0)
        return A


type Forms = tuple[Form, Form]  # C and D.


# ---- Sampling -----------------------------------------------------------------------------------


class Sample(NamedTuple):
    rows: NDArray[np.intp]
    data: list[Any]  # Those rows of each view.
    shares: Array  # Of all the rows, that each stands for.
    steps: Any  # For SFA, the same for the step to the next row.
    unusual: Array  # Which of them were drawn as such.


def remoteness(X: Any, steps: Any, landmarks: Any, by_angle: bool) -> Array:
    """Return the sixth power of each row's distance from the landmarks, or of each step's."""
    if by_angle:
        X, landmarks = normalize(X), normalize(landmarks)
    if not scipy.sparse.issparse(X):
        X, landmarks = X - landmarks[0], landmarks - landmarks[0]
    squares = row_norms(landmarks, squared=True)[:, None] - dense(2 * landmarks @ X.T)
    squares = squares.min(axis=0) + row_norms(X, squared=True)
    if steps is None:
        return squares * squares * squares
    # A jump counts too, at a rate at which white noise does not stand out.
    squares = np.max([squares[:-1], squares[1:], row_norms(X[1:] - X[:-1], squared=True) / 4], 0)
    return np.append(squares * squares * squares, 0)[: len(steps)] * steps


def priority_sample(X: Any, steps: Any, score: Any, size: int, seed: int) -> tuple[Array, Any]:
    """Return some rows, and a threshold. Each row's chance was its score over that, or 1."""

    def highest(found: Sequence[Array]) -> Array:
        pairs = np.hstack(found)
        return pairs[:, np.argsort(-pairs[0])[: size + 1]]

    def task(data: Sequence[Any], steps: Any, first: int) -> Array:
        # A row gets the same random number, however the rows are chunked.
        rng, kept = np.random.Generator(np.random.PCG64(seed).advance(first)), np.zeros((2, 1))
        for rows, (part,) in blocks(data, steps, LANDMARKS):
            scores = score(part, None if steps is None else steps[rows])
            priorities = scores / (1 - rng.random(len(scores)))
            new = np.flatnonzero(priorities > kept[0, -1])
            kept = highest([kept, np.array([priorities[new], first + rows.start + new])])
        return kept

    priorities, rows = highest(over_chunks(task, [X], steps))
    return rows[priorities > priorities[-1]].astype(np.intp), priorities[-1]


def draw_sample(data: Sequence[Any], steps: Any, size: int, kernel: Any, rng: Any) -> Sample:
    """Draw rows, or steps for SFA: some uniformly, and more by priority, weighted against bias."""
    count = data[0].shape[0]
    if count <= ROW_POOL:
        rows, shares = np.arange(count), np.full(count, 1 / count)
        return Sample(rows, [read(X, rows) for X in data], shares, steps, shares < 0)
    total = count if steps is None else steps.sum()
    size = min(size if steps is None else size // 2, total)
    uniform = sample_without_replacement(total, size, random_state=rng)
    uniform = uniform if steps is None else np.flatnonzero(steps)[uniform]
    landmarks = (read(X, np.sort(rng.permutation(uniform)[:LANDMARKS])) for X in data)
    scores = [partial(remoteness, landmarks=Z, by_angle=kernel == "cosine") for Z in landmarks]
    draw = partial(priority_sample, size=UNUSUAL_ROWS // len(data), seed=rng.randint(2**31 - 1))
    drawn = [draw(X, steps, score) for X, score in zip(data, scores, strict=True)]
    unusual = np.concatenate([rows for rows, _ in drawn])
    starts = np.union1d(uniform, unusual)
    rows = starts if steps is None else np.union1d(starts, starts + 1)
    data, is_start = [read(X, rows) for X in data], np.isin(rows, starts)
    chances = 0.0  # The views' draws share their random numbers, so the best chance counts.
    for X, score, (_, threshold) in zip(data, scores, drawn, strict=True):
        own = score(X, None if steps is None else is_start)
        chances = np.maximum(chances, own / np.maximum(own, threshold or np.finfo(float).tiny))
    shares = is_start / (1 - (1 - size / total) * (1 - chances))
    shares /= shares.sum()
    pair = (shares, None) if steps is None else ((shares + np.roll(shares, 1)) / 2, shares)
    return Sample(rows, data, *pair, np.isin(rows, unusual))


# ---- Choosing and moving points -----------------------------------------------------------------


def centres(X: Array, shares: Array, count: int, rng: np.random.RandomState) -> Array:
    """Rough k-means. scikit-learn's takes longer to start than these few steps do."""
    origin = shares @ X
    found, centred = X[rng.choice(len(X), min(count, len(X)), False, shares)], X - origin
    for _ in range(LLOYD_STEPS):
        found = found - origin
        nearest = (row_norms(found, squared=True) - centred @ (2 * found.T)).argmin(axis=1)
        members = (nearest == np.unique(nearest)[:, None]) * shares
        found = members @ X / members.sum(axis=1, keepdims=True)
    return found


def spanning_points(K: Array, most: int, floor: float) -> Array | None:
    """Return points that span all the others in the kernel's space, if so few can."""
    rest, columns, picks = K.diagonal().copy(), np.empty((0, len(K))), []
    while rest.max(initial=0) > floor:
        if len(picks) == most:
            return None
        picks.append(pick := rest.argmax())
        column = (K[pick] - columns[:, pick] @ columns) / np.sqrt(rest[pick])
        rest, columns = rest - column**2, np.vstack([columns, column])
    return np.sort(np.array(picks, np.intp))


def spanning_view(view: Expansion, X: Any, most: int) -> Expansion | None:
    """Keep so few points if they lose nothing: of the pool, or for a linear kernel of all X."""
    while True:
        kernel, is_linear = view.kernel, view.kernel.metric == "linear"
        if is_linear and kernel.origin is not None:  # Columns count alike, and a constant one most.
            kernel = kernel._replace(units=np.abs(view.points - kernel.origin).max(axis=0) + NULL)
        span = spanning_points(K := kernel(view.points, view.points), most, NULL * K.max())
        if span is None or not is_linear or len(span) == X.shape[1]:
            return None if span is None else view.keep(span)
        basis = view.keep(span)._replace(kernel=kernel).whitened()

        def rest(part: Any, _: Any, basis: Expansion = basis) -> Array:
            squares = row_norms(basis.kernel.place(part), squared=True)
            return squares - row_norms(basis(part), squared=True) - INDEPENDENT * (1 + squares)

        if not len(rows := np.setdiff1d(priority_sample(X, None, rest, most, 0)[0], view.indices)):
            return view.keep(span)
        view = view.joined(read(X, rows), rows)


def cost_and_slopes(
    points: list[Array], sample: Sample, forms: Forms, count: int
) -> tuple[float, list[Array]]:
    """Return the sum of the lowest eigenvalues on RBF points, and its gradient in them.

    The weights are optimal, so they add nothing to the gradient: it is that of w'(D - value C)w.
    """
    (C, D), sizes = forms, [len(Z) for Z in points]
    data, shares, steps = sample.data, sample.shares[:, None], sample.steps
    F = np.hstack([rbf(X, Z) for X, Z in zip(data, points, strict=True)])
    mean, grams = sample.shares @ F, [np.exp(-cdist(Z, Z, "sqeuclidean")) for Z in points]
    A, differences = F - mean, F[:0] if steps is None else np.diff(F, axis=0)
    weighted = A * shares
    changes = differences if steps is None else differences * (steps[:-1, None] / steps.sum())
    found = Moments(mean, A.T @ weighted, differences.T @ changes)
    ridge = MOVING_RIDGE * np.eye(len(mean))
    whiten = np.linalg.inv(np.linalg.cholesky(C.matrix(found, grams) + ridge))
    ridged_D = D.matrix(found, grams) + D.change * SLOWNESS_RIDGE * ridge
    values, vectors = np.linalg.eigh(whiten @ ridged_D @ whiten.T)
    values, W = values[:count], whiten.T @ vectors[:, :count]
    # Go back through the chain: the slopes in D and C, in their moments, and in the kernel values.
    in_D, in_C = W @ W.T, -W * values @ W.T
    by_covariance = D.covariance_weights(sizes) * in_D + C.covariance_weights(sizes) * in_C
    by_value, by_gram = weighted @ (2 * by_covariance), D.length * in_D + C.length * in_C
    if steps is not None:
        pulls = changes @ (2 * D.change * in_D)
        by_value[1:] += pulls
        by_value[:-1] -= pulls
    by_value *= F
    slopes, first = [], 0
    for X, Z, K in zip(data, points, grams, strict=True):
        own = slice(first, first := first + len(Z))
        G, H = by_value[:, own], 2 * by_gram[own, own] * K
        slopes.append(2 * (G.T @ X + H @ Z - (G.sum(axis=0) + H.sum(axis=1))[:, None] * Z))
    return values.sum(), slopes


def moved(views: list[Expansion], sample: Sample, forms: Forms, count: int) -> list[Expansion]:
    data = [view.kernel.place(X) for view, X in zip(views, sample.data, strict=True)]
    starts = [view.kernel.place(view.points) for view in views]

    def unpack(z: Array) -> list[Array]:
        parts = np.split(z, np.cumsum([Z.size for Z in starts[:-1]], dtype=int))
        return [part.reshape(Z.shape) for part, Z in zip(parts, starts, strict=True)]

    def cost(z: Array) -> tuple[float, Array]:
        value, slopes = cost_and_slopes(unpack(z), sample._replace(data=data), forms, count)
        return value, np.concatenate(slopes, axis=None)

    options = {"maxiter": MOVES, "maxfun": 2 * MOVES, "gtol": 0, "ftol": 0}
    z = np.concatenate(starts, axis=None)
    with threadpool_limits(1, "blas"):  # NumPy's and SciPy's pools would wait for each other.
        z = minimize(cost, z, jac=True, method="L-BFGS-B", options=options).x
    points = (Z * v.kernel.units + v.kernel.origin for v, Z in zip(views, unpack(z), strict=True))
    return [view.keep(slice(0)).joined(next(points)) for view in views]


# ---- The estimators -----------------------------------------------------------------------------

# No copy and no pass over the data: blocks are converted and checked as they are read.
CHECKS = {"dtype": "numeric", "accept_sparse": "csr", "ensure_all_finite": False}


@dataclass(repr=False, eq=False)
class SparseKernelModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What the three methods share. Each defines `_forms`, which returns its C and D.

    X may be an array, a memory map, a sparse matrix or a Dask array, which is never gathered.
    A fit sets `views_` (an `Expansion` for each view), `n_support_` and `costs_`.
    """

    n_components: int | None = None  #: None gives two, or one if a view of CCA has no more.
    _: KW_ONLY
    #: The most points to keep. None sets no limit. "auto" sets none if `be` or `max_loss` is
    #: given, and is otherwise 50, or four for each component and view if that is more.
    max_support: int | str | None = "auto"
    max_loss: float | None = None  #: Keep the fewest points within this share of the dense cost.
    be: float = 0.0  #: The weight of the sparsity penalty.
    kernel: Any = "rbf"  #: A semidefinite metric of `pairwise_kernels`, by name or as a callable.
    #: "variance" is 1 / X.var(axis=0).sum(). "scale" is scikit-learn's 1 / (n_features * X.var()).
    gamma: float | str = "variance"
    degree: float = 3  #: For the polynomial kernel, as is `coef0`.
    coef0: float = 1.0
    move_points: bool = True  #: Whether points may leave the rows, if be = 0 and X is dense.
    random_state: Any = 0  #: Draws the sample and the candidates.
    verbose: bool = False  #: Show the last pass with tqdm. Dask has its own progress bar.

    def transform(self, X: Any) -> Any:
        """Return the features, as a Dask array if X is one."""
        check_is_fitted(self)
        return project(self._validate(X, reset=False), self.views_[0])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format": MODEL_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Formats 1 and 2 carry no number. Parameters that they lack take the class's defaults."""
        if (found := state.pop("_format", 0)) > MODEL_FORMAT:
            raise ValueError(f"the model is in format {found}: use a later estimators.py")
        super().__setstate__(state)
        for place, view in enumerate(state.get("views_", [])):
            if not isinstance(view.kernel, Kernel):  # Format 1 has only gamma there.
                kernel = Kernel(self.kernel, view.kernel, self.degree, self.coef0)
                self.views_[place] = view._replace(kernel=kernel)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _validate(self, X: Any, reset: bool) -> Any:
        if not is_dask(X):
            return validate_data(self, X, reset=reset, ensure_min_samples=1 + reset, **CHECKS)
        if X.ndim != 2 or np.isnan(X.shape).any():
            raise ValueError("a Dask array needs two dimensions of known size: compute_chunk_sizes")
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _fit(self, data: list[Any], steps: Any = None) -> Sample:
        count, rng = data[0].shape[0], check_random_state(self.random_state)
        self._n_features_out = 2 if self.n_components is None else self.n_components
        forms, budget = self._forms(count), self._budget(count, len(data))
        is_dense = budget is None and not self.be and self.max_loss is None
        size = 2 * count if is_dense else max(SAMPLE_ROWS, 10 * (budget or 0))
        sample = draw_sample(data, steps, size, self.kernel, rng)
        views = [
            Expansion(sample.rows, X, None, 0.0, self._kernel(X, sample.shares, forms, name))
            for X, name in zip(sample.data, "Xy", strict=False)
        ]
        if not is_dense:
            views = self._few_points(views, data, sample, budget, rng)
        n_points = sum(len(view.indices) for view in views)
        limit = {"max_support": budget} if budget and n_points > budget else {}
        if not (self.be or limit) and n_points <= LARGEST_BUDGET:
            views = [view.whitened() for view in views]
        views = roughly_centred(views, sample)
        has_bar = self.verbose and not any(map(is_dask, data))
        progress = import_module("tqdm.auto").tqdm if has_bar else lambda **_: nullcontext()
        with progress(total=count, unit="row", unit_scale=True) as bar:
            found = moments(data, steps, views, bar=bar)
        self._keep(views, found, self._solve(views, found, forms, **limit))
        return sample

    def _few_points(
        self, views: list[Expansion], data: list[Any], sample: Sample, budget: Any, rng: Any
    ) -> list[Expansion]:
        """The views come with all the rows of the sample as their points."""
        on_rows = self.be or not self.move_points or any(map(scipy.sparse.issparse, sample.data))
        will_move, forms = not on_rows and self.kernel == "rbf", self._forms(data[0].shape[0])
        order = rng.permutation(len(sample.rows))

        def rows(size: int) -> Array:
            return np.union1d(order[: max(size, 3 * (budget or 0))], sample.unusual.nonzero()[0])

        is_thorough = on_rows or budget is None or len(order) <= ROW_POOL
        pool = [view.keep(rows(ROW_POOL if is_thorough else MOVING_POOL)) for view in views]
        if budget and not self.be:  # As with a linear kernel, a few points may lose nothing.
            spans = list(map(partial(spanning_view, most=budget), pool, data, strict=True))
            if all(spans) and sum(len(span.indices) for span in spans) <= budget:
                return spans
        choose = partial(self._choose, sample=sample, forms=forms, max_support=budget)
        choices = [choose(pool)] if is_thorough else []
        if budget and not on_rows:  # Points that will move need only a fair start.
            means = (centres(view.points, sample.shares, budget, rng) for view in views)
            pool = [view.keep(rows(MOVING_POOL)).joined(next(means)) for view in views]
            choices.append(choose(pool, effort=0 if will_move else 1))
        views = min(choices, key=lambda choice: choice[0])[1]
        if will_move and all(len(view.indices) for view in views):
            views = moved(views, sample, forms, self._n_features_out)
        takes_spares = will_move and budget and forms[1].change and forms[1].length >= SPARE_ALPHA
        if takes_spares and len(X := sample.data[0][sample.unusual]):
            # The sample's noise can pass for slowness, so let all the rows judge a few more points.
            return [views[0].joined(centres(X, np.full(len(X), 1 / len(X)), SPARE_POINTS, rng))]
        return views

    def _budget(self, count: int, n_views: int) -> int | None:
        """Return the most points to keep, or None if that is no restriction."""
        if self.kernel == "precomputed":
            raise ValueError("kernel='precomputed' keeps no points: call hecgd_components instead")
        budget, is_sparse = self.max_support, self.be or self.max_loss is not None
        if isinstance(budget, str) and budget == "auto":
            usual = max(DEFAULT_BUDGET, POINTS_PER_COMPONENT * n_views * self._n_features_out)
            fits = not is_sparse and self._n_features_out <= LARGEST_BUDGET
            budget = min(usual, LARGEST_BUDGET) if fits else None
        elif budget is not None and not (isinstance(budget, int | np.integer) and budget > 0):
            raise ValueError(f"max_support must be a positive int, 'auto' or None, not {budget!r}")
        if budget is not None and budget < count * n_views:
            return int(budget)
        if not is_sparse and count * n_views > DENSE_LIMIT:
            raise ValueError(
                f"the dense model can have {DENSE_LIMIT // n_views} samples at most, not {count}: "
                "set max_support, or be > 0"
            )
        return None

    def _kernel(self, X: Any, shares: Array, forms: Forms, name: str) -> Kernel:
        if not abs(X[1:] - X[:-1]).max():
            raise ValueError(f"{name} is constant, so no feature of it can vary")
        unused = not isinstance(self.gamma, str), self.degree != 3, self.coef0 != 1
        if callable(self.kernel) and any(unused):
            raise ValueError("a callable kernel gets no gamma, degree or coef0: bind them to it")
        mean, variances = column_moments(X, shares)
        rules = {"variance": variances.sum(), "scale": variances.sum() + len(mean) * mean.var()}
        gamma = 1 / rules[self.gamma] if self.gamma in rules else self.gamma
        if isinstance(gamma, str) or not (gamma is None or 0 < gamma < np.inf):
            raise ValueError(f"gamma must be positive, 'variance' or 'scale', not {gamma!r}")
        kernel = Kernel(self.kernel, gamma or 1 / X.shape[1], self.degree, self.coef0)
        if scipy.sparse.issparse(X) or self.kernel not in ("rbf", "linear"):
            return kernel
        # Far from the origin, kernel values cancel, and these two kernels' models do not depend on
        # it. A linear model that never measures a length does not depend on the units either.
        units = kernel.gamma**-0.5 if self.kernel == "rbf" else 1.0
        if self.kernel == "linear" and not any(form.length for form in forms):
            units = np.where(variances > 0, np.sqrt(variances), 1)
        return kernel._replace(origin=mean, units=units)

    def _choose(self, views: Any, sample: Sample, forms: Forms, **fields: Any) -> tuple[float, Any]:
        """Return the cost on the sample, and the points that it takes."""
        views = roughly_centred(views, sample)
        found = moments(sample.data, sample.steps, views, sample.shares)
        solution = self._solve(views, found, forms, max_loss=self.max_loss, **fields)
        kept = [view.keep(part.any(axis=1)) for view, part in by_view(views, solution.W)]
        return solution.costs.sum(), kept

    def _solve(self, views: list[Expansion], found: Moments, forms: Forms, **fields: Any) -> Any:
        # Imported here, so that a stored model can be applied without it. A sibling comes first.
        sibling = __package__ and util.find_spec(f"{__package__}.hecgd")
        solve = import_module(sibling.name if sibling else "hecgd").hecgd_components
        grams = [view.gram() for view in views]
        C, D = (form.matrix(found, grams) for form in forms)
        return solve(C, D, self.be, self._n_features_out, rng=0, verbose=False, **fields)

    def _keep(self, views: list[Expansion], found: Moments, solution: Any) -> None:
        # The views share one unit of variance, so give each about one.
        W, self.views_ = solution.W * np.sqrt(len(views)), []
        means = [mean for _, mean in by_view(views, found.mean)]
        for (view, part), mean in zip(by_view(views, W), means, strict=True):
            weights = part if view.weights is None else view.weights @ part
            used = weights.any(axis=1)
            self.views_.append(view.keep(used)._replace(weights=weights[used], offset=mean @ part))
        self.costs_, self.n_support_ = solution.costs, sum(len(v.indices) for v in self.views_)


def by_view(views: Sequence[Expansion], rows: Array) -> Iterator[tuple[Expansion, Array]]:
    """Split what has a row for each feature of the views."""
    edges = np.cumsum([len(view.offset) for view in views])[:-1]
    return zip(views, np.split(rows, edges), strict=True)


class SparseKernelPCA(SparseKernelModel):
    """Features of unit length in the kernel's space. `explained_variance_ratio_` is as PCA's."""

    def fit(self, X: Any, y: Any = None) -> SparseKernelPCA:
        sample = self._fit([X := self._validate(X, reset=True)])
        (rows,), shares, view = sample.data, sample.shares, self.views_[0]
        features, self._mean = project(rows, view), column_moments(rows, shares)[0]
        self.explained_variance_ratio_ = self._ratios(sample)
        if self.kernel == "linear":  # The map back is PCA's, about the mean of all the rows.
            self._mean = np.asarray(X.sum(axis=0, dtype=np.float64)).ravel() / X.shape[0]
            self._width, self._anchors, self._design_mean = 1.0, features[:0], 0.0
            self._back = view.directions().T
            return self
        # Otherwise it is a regression on the features, and on RBFs of them at some of the points.
        self._width = np.sqrt((shares @ features**2).sum()) or 1.0
        chosen = np.random.default_rng(0).permutation(len(view.indices))[:ANCHORS]
        self._anchors = view(view.points[chosen]) / self._width
        design = self._design(features)
        self._design_mean = shares @ design
        weighted = (design := design - self._design_mean).T * shares
        targets = rows if scipy.sparse.issparse(rows) else rows - self._mean
        gram = weighted @ design + BACK_RIDGE * np.eye(len(weighted))
        self._back = np.linalg.solve(gram, weighted @ targets)
        return self

    def inverse_transform(self, features: Any) -> Array:
        """Return the inputs that such features typically come from, as for denoising."""
        check_is_fitted(self)
        if not hasattr(self, "_back"):
            raise ValueError("this model is in format 1, which has no map back: fit it again")
        features = check_array(features, dtype=np.float64, input_name="features")
        if features.shape[1] != self._n_features_out:
            raise ValueError(f"features needs {self._n_features_out} columns: {features.shape}")
        return (self._design(features) - self._design_mean) @ self._back + self._mean

    def score(self, X: Any, y: Any = None) -> float:
        """Return the share of the variance in the kernel's space that the features hold.

        It is taken on a sample of the rows, as in `fit`. A smoother kernel tends to score higher.
        """
        check_is_fitted(self)
        X, rng = self._validate(X, reset=False), check_random_state(0)
        return float(self._ratios(draw_sample([X], None, SAMPLE_ROWS, self.kernel, rng)).sum())

    def _ratios(self, sample: Sample) -> Array:
        (X,), shares, view, total = sample.data, sample.shares, self.views_[0], 0.0
        for rows in gen_batches(len(shares), 1 + 4 * BLOCK_ENTRIES // len(shares)):
            K = view.kernel(X[rows], X)
            total += shares[rows] @ (K.diagonal(rows.start) - K @ shares)
        return column_moments(project(X, view), shares)[1] / (total or 1)

    def _design(self, features: Array) -> Array:
        return np.c_[features / self._width, rbf(features / self._width, self._anchors)]

    def _forms(self, n_samples: int) -> Forms:
        return Form(length=1), Form(within=-1)


@dataclass(repr=False, eq=False)
class RegularisedModel(SparseKernelModel):
    """Adds `alpha`, the weight of the features' squared length in the kernel's space."""

    _: KW_ONLY
    alpha: float = 1e-4

    def _alpha(self) -> float:
        if not 0 <= self.alpha <= 1:
            raise ValueError(f"alpha must be between 0 and 1, not {self.alpha}")
        return self.alpha


class SparseKernelSFA(RegularisedModel):
    """Uncorrelated features of unit variance that change least from each row of X to the next."""

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> SparseKernelSFA:
        """`groups` labels each row with its sequence. No difference spans two sequences."""
        X = self._validate(X, reset=True)
        self._fit([X], self._steps(X, groups))
        return self

    def score(self, X: Any, y: Any = None, groups: Any = None) -> float:
        """Return minus the features' mean squared change, each relative to its variance on X."""
        features = np.asarray(self.transform(X))
        changes = np.diff(features, axis=0)[self._steps(features, groups)[:-1]] ** 2
        variances = features.var(axis=0)
        ratios = np.full(len(variances), 2.0)  # A constant feature counts as white noise.
        np.divide(changes.mean(axis=0), variances, out=ratios, where=variances > 0)
        return -float(ratios.mean())

    def _steps(self, X: Any, groups: Any) -> Array:
        groups = np.zeros(X.shape[0], bool) if groups is None else column_or_1d(groups)
        check_consistent_length(X, groups)
        if not (steps := np.append(groups[1:] == groups[:-1], False)).any():
            raise ValueError("groups leaves no two consecutive rows in one sequence")
        return steps

    def _forms(self, n_samples: int) -> Forms:
        slowness = Form(change=1, length=self._alpha(), ridge=SLOWNESS_RIDGE * RIDGE)
        return Form(within=1, ridge=RIDGE), slowness


class SparseKernelCCA(RegularisedModel):
    """Pairs of features, of X and of y, that correlate most. `max_support` counts both views.

    With ``alpha=0`` even unrelated views correlate perfectly on the training data.
    """

    def fit(self, X: Any, y: Any) -> SparseKernelCCA:
        X, self._y_names = self._validate(X, reset=True), list(getattr(y, "columns", []))
        self._fit([X, self._second_view(X, y)])
        return self

    def transform(self, X: Any, y: Any = None) -> Any:
        """Return the features of X, or a pair with those of y."""
        first = super().transform(X)
        if y is None:
            return first
        names, fitted = list(getattr(y, "columns", [])), getattr(self, "_y_names", [])
        if names and fitted and names != fitted:
            raise ValueError(f"y has the columns {names}, but was fitted with {fitted}")
        y, width = self._second_view(first, y), self.views_[1].points.shape[1]
        if y.shape[1] != width:
            raise ValueError(f"y has {y.shape[1]} columns, but was fitted with {width}")
        return first, project(y, self.views_[1])

    def score(self, X: Any, y: Any) -> float:
        """Return the mean correlation of the pairs of features."""
        U, V = (F - F.mean(axis=0) for F in map(np.asarray, self.transform(X, y)))
        lengths = np.linalg.norm(U, axis=0) * np.linalg.norm(V, axis=0)
        return float(((U * V).sum(axis=0) / np.where(lengths > 0, lengths, 1)).mean())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _solve(self, views: list[Expansion], found: Moments, forms: Forms, **fields: Any) -> Any:
        """First see that each view has enough features that vary. A large be may empty one."""
        spreads = np.sqrt(np.abs(found.covariance.diagonal())) + MOVING_RIDGE * np.abs(found.mean)
        correlations = found.covariance / np.outer(*[np.where(spreads > 0, spreads, 1)] * 2)
        for name, (_, own) in zip("Xy", by_view(views, np.arange(len(spreads))), strict=True):
            span = spanning_points(correlations[own][:, own], self._n_features_out - 1, INDEPENDENT)
            if span is None or (self.be and not fields):
                continue
            if self.n_components is not None or not len(span):
                raise ValueError(
                    f"n_components is {self._n_features_out}, but the points of {name} give only "
                    f"{len(span)} features that vary: ask for fewer, or allow more points"
                )
            self._n_features_out = len(span)
        return super()._solve(views, found, forms, **fields)

    def _second_view(self, X: Any, y: Any) -> Any:
        if y is None:
            raise ValueError("SparseKernelCCA requires y to be passed, but the target y is None")
        y = y if is_dask(y) else check_array(y, ensure_2d=False, input_name="y", **CHECKS)
        check_consistent_length(X, y)
        return y if y.ndim == 2 else y[:, None]

    def _forms(self, n_samples: int) -> Forms:
        alpha, unbiased = self._alpha(), n_samples / (n_samples - 1)
        return Form((1 - alpha) * unbiased, length=alpha, ridge=RIDGE), Form(between=-unbiased)
