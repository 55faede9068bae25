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
"""scikit-learn estimators for sparse kernel PCA, SFA, CCA and LDA. Copy this file and adapt it.

A fit chooses points on a bounded, weighted sample that favours unusual rows, and for the RBF kernel
moves them down the method's cost. It then solves for their weights on sums over all the rows. So
time grows in proportion to the rows, and memory does not grow.

Only `fit` needs hecgd and numba. Pickled models open in every later version of this file.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cache, partial
from importlib import import_module, util
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from scipy.optimize import OptimizeResult, minimize
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics.pairwise import kernel_metrics, pairwise_kernels
from sklearn.preprocessing import normalize
from sklearn.utils import Tags, check_array, check_random_state, column_or_1d, gen_batches
from sklearn.utils.extmath import row_norms
from sklearn.utils.random import sample_without_replacement
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data
from threadpoolctl import ThreadpoolController
lazy import dask.array
lazy from tqdm.auto import tqdm

if TYPE_CHECKING:
    from hecgd import Components

__version__ = "0.4.0"
MODEL_FORMAT = 4  # Of a pickled model. `__setstate__` brings earlier ones up to it.

type Array = NDArray[Any]
type Stored = Array | scipy.sparse.csr_array  # Rows that are in memory.
type Table = Stored | dask.array.Array  # Rows that may not be.

SAMPLE_ROWS = 3000  # Points are judged on so many rows,
ROWS_PER_POINT = 10  # or on so many for each point if that is more, or they would fit the noise.
UNUSUAL_ROWS = 400  # So many more rows, which are candidates too, are drawn by their
LANDMARKS = 32  # distance from the nearest of so many random rows.
SMALL_DATA = 2000  # Up to this many rows, the sample is all of them.
ROW_POOL = 2000  # Candidates where points stay on rows. Their moments take about 0.2 s.
MOVING_POOL = 240  # Fewer serve where points move afterwards,
POOL_PER_POINT = 3  # but at least so many for each point, to leave a choice.
FEW_POINTS = 32  # Up to this budget, a full search halves the shortfall of CCA and SFA.
DENSE_LIMIT = 8000  # Weights in a model with no budget and no penalty. Its fit takes about 4 GB.
LARGEST_BUDGET = 1000  # That of hecgd_components.
DEFAULT_BUDGET = 50  # Points in the default model,
POINTS_PER_COMPONENT = 4  # or this many for each component and view, if that is more.
OFFSET_ROWS = 50  # The median of so many rows is close enough to keep moments from cancelling.
LLOYD_STEPS = 6  # Centres are only candidates, so they need not converge.
SPARE_POINTS = 6  # So many centres of the unusual rows find an episode, and add little time.
SPARE_ALPHA = 1e-6  # Below this, SFA needs the digits that only whitening its final points keeps.
MOVES = 24  # The most steps of L-BFGS. More gain little on held-out rows,
SETTLED = 1e-4  # and so do those after a step that gains this share of the cost.
RIDGE = 1e-12  # Of each variance, for each point: clear of the rounding in a covariance.
SLOWNESS_RIDGE = 100  # Times that on D, or the slowest feature would be a null vector.
# While points move, this ridge keeps them from merging, where the steps would magnify rounding.
# It is absolute, so that a point that strays from all the data does no harm.
MOVING_RIDGE = 1e-8
CONSTANT = 1e-8  # A feature whose spread is this share of its mean varies only by rounding.
NULL = 1e-13  # A share of a kernel matrix's largest eigenvalue that is rounding.
INDEPENDENT = 1e-10  # A share of a squared length that is clear of the rounding in long sums.
BLOCK_ENTRIES = 2**17  # Kernel values at a time: they stay in the cache.
DIAGONAL_ROWS = 64  # A kernel's diagonal is read from blocks of this size, to save calls.
ANCHORS = 200  # The most points that the map back to the input rests on,
BACK_RIDGE = 1e-6  # and the ridge of that regression.
FLOOR_QUANTILES = 1, 0.5, 0.1  # The lengths that the map back may stretch features to.


# ---- Data and kernels ---------------------------------------------------------------------------


def is_dask(X: Any) -> bool:
    return type(X).__module__.startswith("dask.array")


def refuse_masked(X: Any, name: str) -> None:
    if np.ma.is_masked(X):
        raise ValueError(f"{name} has masked values: fill or remove them")


def read(X: Table, rows: slice | Array) -> Stored:
    """Return some rows in float64, in memory. Sparse rows stay sparse."""
    part = X[rows].compute() if is_dask(X) else X[rows]
    refuse_masked(part, "the input")
    if scipy.sparse.issparse(part):
        part = part.astype(np.float64, copy=False)
        values = part.data
    else:
        part = values = np.asarray(part, np.float64)
    if not np.isfinite(values).all():
        raise ValueError("the input holds NaN or infinity")
    return part


def dense(X: Stored) -> Array:
    return X.toarray() if scipy.sparse.issparse(X) else np.asarray(X)


def column_moments(X: Stored, shares: Array) -> tuple[Array, Array]:
    """Return each column's weighted mean and variance."""
    if scipy.sparse.issparse(X):
        mean = X.T @ shares
        return mean, X.multiply(X).T @ shares - mean**2
    mean = X[0] + shares @ (X - X[0])  # A constant column has no variance, even by rounding.
    return mean, shares @ (X - mean) ** 2


def squared_lengths(X: Stored) -> Array:
    return row_norms(X, squared=True)


def rbf(A: Array, B: Array) -> Array:
    """Return exp(-|a - b|^2), for rows that are near the origin."""
    K = A @ (2 * B.T)
    K -= squared_lengths(A)[:, None]
    K -= squared_lengths(B)
    return np.exp(K, out=K)


class Kernel(NamedTuple):
    """A kernel of ``(x - origin) / units``. Those are set only where they change no model."""

    metric: str | Callable[..., float]
    gamma: float
    degree: float
    coef0: float
    origin: Array | None = None
    units: Array | float = 1.0

    @property
    def is_centred_linear(self) -> bool:
        return self.metric == "linear" and self.origin is not None

    def place(self, X: Stored) -> Stored:
        if self.metric == "chi2":  # scikit-learn's wants dense rows that it could write to.
            return dense(X).copy()
        if self.origin is None:
            return X
        return (dense(X) - self.origin) / self.units

    def __call__(self, X: Stored, points: Stored) -> Array:
        if not points.shape[0]:  # A large be can empty one view of CCA.
            return np.empty((X.shape[0], 0))
        X = self.place(X)
        points = self.place(points)
        if self.metric == "rbf" and self.origin is not None:
            return rbf(X, points)
        if callable(self.metric):
            return pairwise_kernels(X, points, metric=self.metric)
        shape = {"gamma": self.gamma, "degree": self.degree, "coef0": self.coef0}
        return pairwise_kernels(X, points, metric=self.metric, filter_params=True, **shape)

    def diagonal(self, X: Stored) -> Array:
        """Return each row's kernel value with itself."""
        if self.metric in ("rbf", "laplacian", "chi2"):
            return np.ones(X.shape[0])
        batches = gen_batches(X.shape[0], DIAGONAL_ROWS)
        return np.concatenate([self(X[rows], X[rows]).diagonal() for rows in batches])


class Expansion(NamedTuple):
    """A fitted view. It maps x to ``kernel(x, points) @ weights - offset``."""

    indices: NDArray[np.intp]  # The points' rows in the training data, or -1 where they are none.
    points: Stored
    weights: Array | None  # None stands for the identity.
    offset: Array | float
    kernel: Kernel

    @property
    def gamma(self) -> float:
        return self.kernel.gamma

    @property
    def n_points(self) -> int:
        return len(self.indices)

    @property
    def n_features(self) -> int:
        return self.n_points if self.weights is None else self.weights.shape[1]

    def __call__(self, X: Stored) -> Array:
        if self.kernel.is_centred_linear and self.weights is not None:
            # Large kernel values would cancel.
            return self.kernel.place(X) @ self.directions() - self.offset
        values = self.kernel(X, self.points)
        if self.weights is not None:
            values = values @ self.weights
        values -= self.offset
        return values

    def directions(self) -> Array:
        """Return a linear kernel's features as vectors, one in each column."""
        return self.kernel.place(self.points).T @ self.weights

    def keep(self, which: Array) -> Expansion:
        return Expansion(self.indices[which], self.points[which], None, 0.0, self.kernel)

    def at(self, points: Array) -> Expansion:
        """Return the view on other points, which are not rows."""
        return Expansion(np.full(len(points), -1), points, None, 0.0, self.kernel)

    def joined(self, points: Stored, rows: Array | int = -1) -> Expansion:
        indices = np.append(self.indices, np.broadcast_to(rows, points.shape[0]))
        if scipy.sparse.issparse(points):
            points = scipy.sparse.vstack([self.points, points], format="csr")
        else:
            points = np.vstack([self.points, points])
        return self._replace(indices=indices, points=points)

    def whitened(self) -> Expansion:
        """The same span, orthonormal in the kernel's space, so that covariances lose no digits."""
        if self.kernel.is_centred_linear:
            # The points' own singular values keep twice the digits, for columns in mixed units.
            vectors, roots, _ = np.linalg.svd(self.kernel.place(self.points), full_matrices=False)
            clear = roots > NULL * roots.max(initial=0)
            return self._replace(weights=vectors[:, clear] / roots[clear])
        values, vectors = np.linalg.eigh(self.gram())
        clear = values > NULL * values.max(initial=0)
        return self._replace(weights=vectors[:, clear] / np.sqrt(values[clear]))

    def gram(self) -> Array:
        """Return the features' products in the kernel's space. With weights, it is whitened."""
        if self.weights is None:
            return self.kernel(self.points, self.points)
        return np.eye(self.n_features)

    def combined(self, W: Array) -> Array:
        """Return the points' weights for the combinations W of the features."""
        return W if self.weights is None else self.weights @ W


def by_view(views: Sequence[Expansion], rows: Array) -> list[Array]:
    """Split what has a row for each feature of the views."""
    return np.split(rows, np.cumsum([view.n_features for view in views])[:-1])


def count_points(views: Sequence[Expansion]) -> int:
    return sum(view.n_points for view in views)


# ---- Passes over all the rows -------------------------------------------------------------------


class Rows(NamedTuple):
    """What a method is fitted on, or a part of it."""

    data: list[Table]  # Each view. A part comes with the `lag` rows that follow it.
    shares: Array | None = None  # Of all the rows, that each stands for. None means alike.
    steps: Array | None = None  # For SFA: the weight of the step that starts at each row,
    lag: int = 0  # and how many rows that step spans.
    labels: Array | None = None  # For LDA: each row's class, counted from 0,
    n_classes: int = 0  # and how many there are.

    @property
    def count(self) -> int:
        return self.data[0].shape[0] if self.steps is None else len(self.steps)

    def part(self, which: slice | Array, data: list[Table]) -> Rows:
        """Return some rows, whose data have been read already."""
        shares, steps, labels = (
            None if column is None else column[which]
            for column in (self.shares, self.steps, self.labels)
        )
        return self._replace(data=data, shares=shares, steps=steps, labels=labels)

    def differences(self, values: Stored) -> Stored:
        """Return the change over each step that ends within the values."""
        return values[self.lag :] - values[: -self.lag]

    def memberships(self) -> scipy.sparse.csc_array:
        """Return a row for each class, with the shares of its members."""
        shares = np.ones(self.count) if self.shares is None else self.shares
        columns = shares, self.labels, np.arange(self.count + 1)
        return scipy.sparse.csc_array(columns, shape=(self.n_classes, self.count))


def blocks(rows: Rows, width: int) -> Iterator[tuple[slice, Rows]]:
    """Yield a few rows at a time, in memory, if each row will give `width` values."""
    size = max(BLOCK_ENTRIES // max(width, 1), width, rows.lag)
    for start in range(0, rows.count, size):
        which = slice(start, min(start + size, rows.count))
        data = [read(X, slice(start, which.stop + rows.lag)) for X in rows.data]
        yield which, rows.part(which, data)


def over_chunks[T](task: Callable[[Rows, int], T], rows: Rows) -> list[T]:
    """Return ``task(part, first_row)`` for each Dask chunk, or for all the rows at once."""
    lazy_views = list(filter(is_dask, rows.data))
    if not lazy_views:
        return [task(rows, 0)]
    sizes = tuple(size for size in lazy_views[0].chunks[0] if size)
    sizes = dask.array.overlap.ensure_minimum_chunksize(rows.lag, sizes)
    firsts = np.cumsum([0, *sizes]).tolist()
    views = [X if is_dask(X) else dask.array.asarray(dense(X)) for X in rows.data]
    views = [X.rechunk((sizes, -1)) for X in views]
    if rows.lag:
        views = [dask.array.overlap.overlap(X, {0: (0, rows.lag), 1: 0}, "none") for X in views]
    # These go chunk by chunk too, or each task would carry all of them.
    names = [name for name in ("steps", "labels") if getattr(rows, name) is not None]
    columns = [dask.array.from_array(getattr(rows, name)[:, None], (sizes, 1)) for name in names]
    empty = Rows([], lag=rows.lag, n_classes=rows.n_classes)

    def boxed(*parts: Array, block_id: tuple[int, int]) -> Array:
        own = {name: part.ravel() for name, part in zip(names, parts, strict=False)}
        chunk, _ = block_id
        box = np.empty((1, 1), object)
        box[0, 0] = task(empty._replace(data=list(parts[len(names) :]), **own), firsts[chunk])
        return box

    # One blockwise layer. A task for each slice would go through the whole graph each time.
    meta = np.empty((0, 0), object)
    boxes = dask.array.map_blocks(boxed, *columns, *views, chunks=(1, 1), meta=meta)
    return list(boxes.compute().ravel())


def map_rows(X: Table, function: Callable[[Stored], Array], view: Expansion, width: int) -> Table:
    """Apply a function of the view, with `width` outputs, to a few rows at a time."""
    if is_dask(X):
        each = partial(map_rows, function=function, view=view, width=width)
        heights, _ = X.chunks
        return X.rechunk({1: -1}).map_blocks(each, chunks=(heights, width), meta=np.empty((0, 0)))
    outputs = np.empty((X.shape[0], width))
    for which, part in blocks(Rows([X]), view.n_points):
        outputs[which] = function(*part.data)
    return outputs


def project(X: Table, view: Expansion) -> Table:
    return map_rows(X, view, view, view.n_features)


class Moments(NamedTuple):
    """Means over the rows: of the views' features side by side, and of their outer products."""

    mean: Array
    covariance: Array
    change: Array | float = 0.0  # Of the differences over the steps, for SFA.
    separation: Array | float = 0.0  # The covariance of the class means, for LDA.


class Sums(NamedTuple):
    """Sums over some rows, from which the moments follow."""

    weight: float = 0.0
    features: Array | float = 0.0
    products: Array | float = 0.0
    changes: Array | float = 0.0
    class_weights: Array | float = 0.0
    class_features: Array | float = 0.0

    def plus(self, other: Sums) -> Sums:
        return Sums(*(own + more for own, more in zip(self, other, strict=True)))


def sums_of(rows: Rows, views: Sequence[Expansion]) -> Sums:
    features = [view(X) for view, X in zip(views, rows.data, strict=True)]
    F = np.hstack(features) if len(features) > 1 else features.pop()
    own = F[: rows.count]
    if rows.shares is None:
        sums = Sums(rows.count, np.ones(rows.count) @ own, own.T @ own)
    else:
        scaled = own * np.sqrt(rows.shares)[:, None]
        sums = Sums(rows.shares.sum(), rows.shares @ own, scaled.T @ scaled)
    if rows.steps is not None:
        changes = rows.differences(F)
        changes *= np.sqrt(rows.steps[: len(changes), None], dtype=float)
        sums = sums._replace(changes=changes.T @ changes)
    if rows.labels is not None:
        members = rows.memberships()
        sums = sums._replace(class_weights=members.sum(axis=1), class_features=members @ own)
    return sums


def moments(
    rows: Rows, views: Sequence[Expansion], progress: Callable[[int], object] | None = None
) -> Moments:
    """Take the moments of the views before their offsets, which must be near their means."""

    def task(chunk: Rows, _: int) -> Sums:
        sums = Sums()
        for _, part in blocks(chunk, count_points(views)):
            sums = sums.plus(sums_of(part, views))
            if progress:
                progress(part.count)
        return sums

    sums = Sums()
    for more in over_chunks(task, rows):
        sums = sums.plus(more)
    mean = sums.features / sums.weight
    offsets = np.concatenate([view.offset for view in views])
    found = Moments(mean + offsets, sums.products / sums.weight - np.outer(mean, mean))
    if rows.steps is not None:
        found = found._replace(change=sums.changes / rows.steps.sum())
    if rows.labels is not None:
        is_seen = sums.class_weights > 0
        weights = sums.class_weights[is_seen, None]
        deviations = sums.class_features[is_seen] / weights - mean
        found = found._replace(separation=deviations.T @ (deviations * weights / sums.weight))
    return found


class Form(NamedTuple):
    """C or D, as a weighted sum of moments."""

    within: float = 0.0  # The covariance within each view,
    between: float = 0.0  # and that between them.
    change: float = 0.0
    separation: float = 0.0
    length: float = 0.0  # The squared length in the kernel's space.
    ridge: float = 0.0

    def covariance_weights(self, sizes: Sequence[int]) -> Array | float:
        if len(sizes) == 1:
            return self.within
        view = np.repeat(np.arange(len(sizes)), sizes)
        return np.where(view[:, None] == view, self.within, self.between)

    def matrix(self, found: Moments, grams: Sequence[Array]) -> Array:
        sizes = [len(gram) for gram in grams]
        A = self.covariance_weights(sizes) * found.covariance
        if self.change:
            A += self.change * found.change
        if self.separation:
            A += self.separation * found.separation
        if self.length:
            for gram, stop in zip(grams, np.cumsum(sizes), strict=True):
                own = slice(stop - len(gram), stop)
                A[own, own] += self.length * gram
        variances = np.maximum(found.covariance.diagonal(), 0)
        A.flat[:: len(A) + 1] += self.ridge * len(A) * variances
        return A


class Forms(NamedTuple):
    C: Form
    D: Form


# ---- Sampling -----------------------------------------------------------------------------------

type Scorer = Callable[[Rows], Array]  # It says how unusual each row is.


class Sample(NamedTuple):
    rows: Rows  # In memory, with shares. Each step of SFA leads to the next of these rows.
    indices: NDArray[np.intp]  # Where they are among all the rows.
    is_unusual: Array  # Which of them were drawn as such.


def remoteness(rows: Rows, view: int, landmarks: Stored, by_angle: bool) -> Array:
    """Return the sixth power of each row's distance from the landmarks, or of each step's."""
    X = rows.data[view]
    if by_angle:
        X = normalize(X)
        landmarks = normalize(landmarks)
    if not scipy.sparse.issparse(X):
        X = X - landmarks[0]
        landmarks = landmarks - landmarks[0]
    squares = squared_lengths(landmarks)[:, None] - dense(2 * landmarks @ X.T)
    squares = squares.min(axis=0) + squared_lengths(X)
    if rows.steps is None:
        return squares * squares * squares
    # A jump counts too, at a rate at which white noise does not stand out.
    jumps = squared_lengths(rows.differences(X)) / 4
    squares = np.max([squares[: -rows.lag], squares[rows.lag :], jumps], axis=0)
    return np.pad(squares * squares * squares, (0, rows.count - len(squares))) * rows.steps


def rarity(rows: Rows, class_sizes: Array) -> Array:
    return 1 / class_sizes[rows.labels]


class Draw(NamedTuple):
    """Rows and their priorities, the highest first."""

    indices: NDArray[np.intp]
    priorities: Array

    @classmethod
    def highest(cls, draws: Sequence[Draw], size: int) -> Draw:
        indices, priorities = map(np.concatenate, zip(*draws, strict=True))
        order = np.argsort(-priorities)[:size]
        return cls(indices[order], priorities[order])


def priority_sample(rows: Rows, score: Scorer, size: int, seed: int) -> tuple[Array, float]:
    """Return some rows, and a threshold. Each row's chance was its score over that, or 1."""

    def task(chunk: Rows, first: int) -> Draw:
        # A row gets the same random number, however the rows are chunked.
        rng = np.random.Generator(np.random.PCG64(seed).advance(first))
        kept = Draw(np.zeros(1, np.intp), np.zeros(1))
        for which, part in blocks(chunk, LANDMARKS):
            priorities = score(part) / (1 - rng.random(part.count))
            new = np.flatnonzero(priorities > kept.priorities[-1])
            kept = Draw.highest([kept, Draw(first + which.start + new, priorities[new])], size + 1)
        return kept

    indices, priorities = Draw.highest(over_chunks(task, rows), size + 1)
    threshold = priorities[-1]
    return indices[priorities > threshold], threshold


def scorers(rows: Rows, landmarks: Callable[[], Array], by_angle: bool) -> list[Scorer]:
    """Return a measure of the unusual for each view, and for the classes if there are any."""
    found: list[Scorer] = [
        partial(remoteness, view=view, landmarks=read(X, landmarks()), by_angle=by_angle)
        for view, X in enumerate(rows.data)
    ]
    if rows.labels is not None:
        found.append(partial(rarity, class_sizes=np.bincount(rows.labels)))
    return found


def draw_sample(rows: Rows, size: int, by_angle: bool, rng: np.random.RandomState) -> Sample:
    """Draw rows, or steps for SFA: some uniformly, and more by priority, weighted against bias."""
    if rows.steps is None:
        total = rows.count
        size = min(size, total)
        uniform = sample_without_replacement(total, size, random_state=rng)
    else:
        total = rows.steps.sum()
        size = min(size // 2, total)
        places = sample_without_replacement(total, size, random_state=rng)
        uniform = np.flatnonzero(rows.steps)[places]
    scores = scorers(rows, lambda: np.sort(rng.permutation(uniform)[:LANDMARKS]), by_angle)
    seed = rng.randint(2**31 - 1)
    draws = [priority_sample(rows, score, UNUSUAL_ROWS // len(scores), seed) for score in scores]
    unusual = np.concatenate([indices for indices, _ in draws])

    if rows.count <= SMALL_DATA:
        indices, drawn = gathered(rows, np.arange(rows.count))
        drawn = drawn._replace(shares=np.full(rows.count, 1 / rows.count))
        return Sample(drawn, indices, np.isin(indices, unusual))

    starts = np.union1d(uniform, unusual)
    indices, drawn = gathered(rows, np.union1d(starts, starts + rows.lag))
    is_start = np.isin(indices, starts)
    if rows.steps is not None:
        drawn = drawn._replace(steps=is_start)
    chances = np.zeros(len(indices))  # The draws share random numbers, so the best chance counts.
    for score, (_, threshold) in zip(scores, draws, strict=True):
        own = score(drawn)
        chances = np.maximum(chances, own / np.maximum(own, threshold or np.finfo(float).tiny))
    shares = np.where(is_start, 1 / (1 - (1 - size / total) * (1 - chances)), 0)
    shares /= shares.sum()
    if rows.steps is not None:  # A step's two ends divide its share.
        drawn = drawn._replace(steps=shares)
        shares = (shares + np.roll(shares, 1)) / 2
    return Sample(drawn._replace(shares=shares), indices, np.isin(indices, unusual))


def gathered(rows: Rows, indices: Array) -> tuple[Array, Rows]:
    """Read ascending rows. Return them in an order where each step leads to the next row."""
    order = np.argsort(indices % max(rows.lag, 1), stable=True)
    data = [read(X, indices)[order] for X in rows.data]
    indices = indices[order]
    return indices, rows.part(indices, data)._replace(lag=min(rows.lag, 1))


def roughly_centred(views: Sequence[Expansion], sample: Rows) -> list[Expansion]:
    """Give the views offsets from a few rows, so that their moments do not cancel."""
    few = slice(None, None, 1 + sample.count // OFFSET_ROWS)
    return [
        view._replace(offset=np.median(view(X[few]), axis=0))
        for view, X in zip(views, sample.data, strict=True)
    ]


# ---- Candidates for points, and moving them -----------------------------------------------------


def centres(X: Array, shares: Array, count: int, rng: np.random.RandomState) -> Array:
    """Rough k-means. scikit-learn's takes longer to start than these few steps do."""
    origin = shares @ X
    centred = X - origin
    found = X[rng.choice(len(X), min(count, len(X)), replace=False, p=shares)]
    for _ in range(LLOYD_STEPS):
        found = found - origin
        nearest = (squared_lengths(found) - centred @ (2 * found.T)).argmin(axis=1)
        members = np.where(nearest == np.unique(nearest)[:, None], shares, 0)
        found = members @ X / members.sum(axis=1, keepdims=True)
    return found


def pivots(K: Array, most: int, floor: float) -> Array:
    """Return up to `most` pivots of a Cholesky factorisation, while one is above the floor.

    Each is the point that lies furthest from the span of those before it.
    """
    rest = K.diagonal().copy()
    columns = np.empty((min(most, len(rest)), len(rest)))
    picks = []
    for k in range(len(columns)):
        pick = rest.argmax()
        if not rest[pick] > floor:
            break
        picks.append(pick)
        columns[k] = (K[pick] - columns[:k, pick] @ columns[:k]) / np.sqrt(rest[pick])
        rest -= columns[k] ** 2
    return np.array(picks, np.intp)


def most_independent(view: Expansion, most: int) -> Array:
    """Return up to `most` of the view's points, or fewer if they span all the others."""
    K = view.gram()
    return np.sort(pivots(K, most, NULL * K.max()))


def spanning_view(view: Expansion, X: Table, most: int) -> Expansion | None:
    """Keep so few points if they lose nothing: of the pool, or for a linear kernel of all X."""
    while True:
        kernel = view.kernel
        if kernel.is_centred_linear:  # Columns count alike, and a constant one most.
            kernel = kernel._replace(units=np.abs(view.points - kernel.origin).max(axis=0) + NULL)
        span = most_independent(view._replace(kernel=kernel), most + 1)
        if len(span) > most:
            return None
        if kernel.metric != "linear" or len(span) == X.shape[1]:
            return view.keep(span)
        basis = view.keep(span)._replace(kernel=kernel).whitened()
        outside, _ = priority_sample(Rows([X]), partial(beyond, basis=basis), most, 0)
        new = np.setdiff1d(outside, view.indices)
        if not len(new):
            return view.keep(span)
        view = view.joined(read(X, new), new)


def beyond(rows: Rows, basis: Expansion) -> Array:
    """Return each row's squared distance from a linear basis, less what rounding may leave."""
    (X,) = rows.data
    squares = squared_lengths(basis.kernel.place(X))
    return squares - squared_lengths(basis(X)) - INDEPENDENT * (1 + squares)


def cost_and_slopes(
    points: Sequence[Array], sample: Rows, forms: Forms, count: int
) -> tuple[float, list[Array]]:
    """Return the sum of the lowest eigenvalues on RBF points, and its gradient in them.

    The weights are optimal, so they add nothing to the gradient: it is that of w'(D - value C)w.
    """
    C, D = forms
    F = np.hstack([rbf(X, Z) for X, Z in zip(sample.data, points, strict=True)])
    grams = [np.exp(-cdist(Z, Z, "sqeuclidean")) for Z in points]
    mean = sample.shares @ F
    centred = F - mean
    weighted = centred * sample.shares[:, None]
    found = Moments(mean, centred.T @ weighted)
    if sample.steps is not None:
        differences = sample.differences(F)
        weighted_differences = differences * (sample.steps[:-1, None] / sample.steps.sum())
        found = found._replace(change=differences.T @ weighted_differences)
    if sample.labels is not None:
        members = sample.memberships()
        class_sums = members @ centred
        class_means = class_sums / np.maximum(members.sum(axis=1), np.finfo(float).tiny)[:, None]
        found = found._replace(separation=class_sums.T @ class_means)

    ridge = MOVING_RIDGE * np.eye(len(mean))
    whiten = np.linalg.inv(np.linalg.cholesky(C.matrix(found, grams) + ridge))
    ridged_D = D.matrix(found, grams) + D.change * SLOWNESS_RIDGE * ridge
    values, vectors = np.linalg.eigh(whiten @ ridged_D @ whiten.T)
    values = values[:count]
    W = whiten.T @ vectors[:, :count]

    # Go back through the chain: the slopes in D and C, in their moments, and in the kernel values.
    in_D = W @ W.T
    in_C = -W * values @ W.T
    sizes = [len(Z) for Z in points]
    in_covariance = D.covariance_weights(sizes) * in_D + C.covariance_weights(sizes) * in_C
    in_grams = D.length * in_D + C.length * in_C
    in_F = weighted @ (2 * in_covariance)
    if sample.steps is not None:
        pulls = weighted_differences @ (2 * D.change * in_D)
        in_F[1:] += pulls
        in_F[:-1] -= pulls
    if sample.labels is not None:
        in_F += members.T @ (class_means @ (2 * D.separation * in_D))
    in_F *= F

    slopes = []
    for X, Z, K, stop in zip(sample.data, points, grams, np.cumsum(sizes), strict=True):
        own = slice(stop - len(Z), stop)
        to_rows = in_F[:, own].T
        to_points = 2 * in_grams[own, own] * K
        total_pull = to_rows.sum(axis=1) + to_points.sum(axis=1)
        slopes.append(2 * (to_rows @ X + to_points @ Z - total_pull[:, None] * Z))
    return values.sum(), slopes


@cache
def thread_pools() -> ThreadpoolController:
    return ThreadpoolController()  # Finding them takes milliseconds.


def moved(views: Sequence[Expansion], sample: Rows, forms: Forms, count: int) -> list[Expansion]:
    """Move the points of RBF views down the cost."""
    data = [view.kernel.place(X) for view, X in zip(views, sample.data, strict=True)]
    placed = sample._replace(data=data)
    starts = [view.kernel.place(view.points) for view in views]

    def unpack(z: Array) -> list[Array]:
        parts = np.split(z, np.cumsum([Z.size for Z in starts])[:-1])
        return [part.reshape(Z.shape) for part, Z in zip(parts, starts, strict=True)]

    def cost(z: Array) -> tuple[float, Array]:
        value, slopes = cost_and_slopes(unpack(z), placed, forms, count)
        return value, np.concatenate(slopes, axis=None)

    costs = [np.inf]

    def stop_when_settled(intermediate_result: OptimizeResult) -> None:
        costs.append(intermediate_result.fun)
        if costs[-2] - costs[-1] < SETTLED * abs(costs[-1]):
            raise StopIteration

    options = {"maxiter": MOVES, "maxfun": 2 * MOVES, "gtol": 0, "ftol": 0}
    start = np.concatenate(starts, axis=None)
    # NumPy's and SciPy's pools would wait for each other.
    with thread_pools().limit(limits=1, user_api="blas"):
        end = minimize(
            cost, start, jac=True, method="L-BFGS-B", callback=stop_when_settled, options=options
        ).x
    return [
        view.at(Z * view.kernel.units + view.kernel.origin)
        for view, Z in zip(views, unpack(end), strict=True)
    ]


# ---- The map back from PCA's features -----------------------------------------------------------


class MapBack(NamedTuple):
    """A regression of the input on the features, and on RBFs of them about some anchors.

    Noise shrinks all of a row's RBF values alike, and with them its uncentred features. So those
    are first stretched to a length of at least `floor`.
    """

    offset: Array | float  # What uncentres the features.
    floor: float
    width: float
    anchors: Array
    design_mean: Array | float
    slopes: Array
    mean: Array

    def __call__(self, features: Array) -> Array:
        return (self.design(features) - self.design_mean) @ self.slopes + self.mean

    def stretched(self, features: Array) -> Array:
        if not self.floor:
            return features
        uncentred = features + self.offset
        lengths = np.clip(row_norms(uncentred), NULL * self.floor, self.floor)
        return uncentred * (self.floor / lengths[:, None]) - self.offset

    def design(self, features: Array) -> Array:
        scaled = self.stretched(features) / self.width
        return np.c_[scaled, rbf(scaled, self.anchors)]


def fit_map_back(view: Expansion, X: Stored, shares: Array) -> MapBack:
    """Use the highest floor that fits the clean rows as well as none does.

    With few features, their length says too much about the row to be given up.
    """
    features = project(X, view)
    chosen = np.random.default_rng(0).permutation(view.n_points)[:ANCHORS]
    anchors = view(view.points[chosen])
    mean, _ = column_moments(X, shares)
    targets = X if scipy.sparse.issparse(X) else X - mean

    def fitted(floor: float) -> tuple[MapBack, float]:
        """Return the map, and the variance that it explains."""
        back = MapBack(view.offset, floor, 1.0, anchors, 0.0, np.empty(0), mean)
        _, variances = column_moments(back.stretched(features), shares)
        width = np.sqrt(variances.sum()) or 1.0
        back = back._replace(width=width, anchors=back.stretched(anchors) / width)
        design = back.design(features)
        design_mean = shares @ design
        design -= design_mean
        weighted = design.T * shares
        covariances = weighted @ targets
        slopes = np.linalg.solve(
            weighted @ design + BACK_RIDGE * np.eye(len(weighted)), covariances
        )
        return back._replace(design_mean=design_mean, slopes=slopes), np.vdot(slopes, covariances)

    plain, plainly_explained = fitted(0.0)
    for floor in np.quantile(row_norms(features + view.offset), FLOOR_QUANTILES):
        back, explained = fitted(floor)
        if explained >= plainly_explained:
            return back
    return plain


def linear_map_back(view: Expansion, mean: Array) -> MapBack:
    no_anchors = np.empty((0, view.n_features))
    return MapBack(0.0, 0.0, 1.0, no_anchors, 0.0, view.directions().T, mean)


# ---- Fitting ------------------------------------------------------------------------------------


class Solution(NamedTuple):
    """Components, as combinations W of the features of some views."""

    views: list[Expansion]
    found: Moments
    W: Array
    costs: Array

    def used(self) -> list[Expansion]:
        """Return the views on only the points that have a weight."""
        parts = zip(self.views, by_view(self.views, self.W), strict=True)
        return [view.keep(view.combined(W).any(axis=1)) for view, W in parts]

    def expansions(self) -> list[Expansion]:
        """Return the views whose features are the components, centred."""
        # The views share one unit of variance, so give each about one.
        parts = by_view(self.views, self.W * np.sqrt(len(self.views)))
        means = by_view(self.views, self.found.mean)
        expansions = []
        for view, W, mean in zip(self.views, parts, means, strict=True):
            weights = view.combined(W)
            is_used = weights.any(axis=1)
            kept = view.keep(is_used)
            expansions.append(kept._replace(weights=weights[is_used], offset=mean @ W))
        return expansions


def hecgd_components(*arguments: Any, **fields: Any) -> Components:
    # Imported here, so that a stored model can be applied without it. A sibling comes first.
    sibling = __package__ and util.find_spec(f"{__package__}.hecgd")
    module = import_module(sibling.name if sibling else "hecgd")
    return module.hecgd_components(*arguments, verbose=False, **fields)


class Fit:
    """One fit of a model to some rows, for `count` components on at most `budget` points."""

    def __init__(
        self, model: SparseKernelModel, rows: Rows, count: int, budget: int | None
    ) -> None:
        self.model = model
        self.rows = rows
        self.count = count
        self.budget = budget
        self.forms = model._forms(rows.count)
        self.rng = check_random_state(model.random_state)
        self.is_dense = budget is None and not model.be and model.max_loss is None
        size = 2 * rows.count if self.is_dense else max(SAMPLE_ROWS, ROWS_PER_POINT * (budget or 0))
        self.sample = draw_sample(rows, size, model.kernel == "cosine", self.rng)
        drawn = self.sample.rows
        self.all_points = [
            Expansion(self.sample.indices, X, None, 0.0, self.kernel_for(X, name))
            for X, name in zip(drawn.data, "Xy", strict=False)
        ]
        is_sparse = any(map(scipy.sparse.issparse, drawn.data))
        self.may_leave_rows = model.move_points and not model.be and not is_sparse
        self.will_move = self.may_leave_rows and model.kernel == "rbf"

    def solution(self) -> Solution:
        """Choose the points, and solve for their weights on all the rows."""
        views = self.all_points if self.is_dense else self.few_points()
        if self.model.verbose and not any(map(is_dask, self.rows.data)):
            with tqdm(total=self.rows.count, unit="row", unit_scale=True) as bar:
                return self.weighted(views, bar.update)
        return self.weighted(views)

    def weighted(
        self, views: list[Expansion], progress: Callable[[int], object] | None = None
    ) -> Solution:
        n_points = count_points(views)
        if self.budget and n_points > self.budget:
            return self.solve(views, self.rows, progress, max_support=self.budget)
        if not self.model.be and n_points <= LARGEST_BUDGET:
            views = [view.whitened() for view in views]
        return self.solve(views, self.rows, progress)

    def solve(
        self,
        views: list[Expansion],
        rows: Rows,
        progress: Callable[[int], object] | None = None,
        **fields: float | None,
    ) -> Solution:
        views = roughly_centred(views, self.sample.rows)
        found = moments(rows, views, progress)
        if self.model._counts_features and (fields or not self.model.be):  # be may empty a view.
            self.count = self.features_that_vary(views, found)
        grams = [view.gram() for view in views]
        C, D = (form.matrix(found, grams) for form in self.forms)
        components = hecgd_components(C, D, self.model.be, self.count, **fields)
        return Solution(views, found, components.W, components.costs)

    def features_that_vary(self, views: list[Expansion], found: Moments) -> int:
        """Return the count of components, less any that a view is too poor for by default."""
        count = self.count
        spreads = np.sqrt(np.abs(found.covariance.diagonal())) + CONSTANT * np.abs(found.mean)
        spreads[spreads == 0] = 1
        for name, own in zip("Xy", by_view(views, np.arange(len(spreads))), strict=False):
            R = found.covariance[np.ix_(own, own)] / np.outer(spreads[own], spreads[own])
            rank = len(pivots(R, count, INDEPENDENT))
            if rank < count and (self.model.n_components is not None or not rank):
                raise ValueError(
                    f"n_components is {count}, but the points of {name} give only {rank} features "
                    "that vary: ask for fewer, or allow more points"
                )
            count = rank
        return count

    # Choosing the points.

    def few_points(self) -> list[Expansion]:
        """Return the views on the points that the last pass gets."""
        model = self.model
        pool = self.pool()
        if self.budget and not model.be:  # As with a linear kernel, a few points may lose nothing.
            spans = self.spans(pool, self.budget)
            if spans and count_points(spans) <= self.budget:
                return spans
        if model.kernel == "linear" and not model.be:
            return self.linear_points(pool)
        if model.max_loss is not None:
            return self.within_a_loss(pool)
        if not self.will_move:
            return self.chosen(self.with_centres(pool))
        # Points that will move need only forward selection, except where SFA or CCA has very few.
        is_sfa_or_cca = self.forms.D.change or self.forms.D.between
        needs_search = is_sfa_or_cca and self.budget and self.budget <= FEW_POINTS
        start = self.chosen(self.with_centres(pool), effort=1 if needs_search else 0)
        return self.with_spares(self.moved(start))

    def pool(self) -> list[Expansion]:
        """Return the views on the rows that are candidates: some at random, and the unusual."""
        is_small = self.rows.count <= SMALL_DATA
        few_will_do = self.will_move or (self.may_leave_rows and not is_small)
        size = MOVING_POOL if self.budget and few_will_do else ROW_POOL
        size = max(size, POOL_PER_POINT * (self.budget or 0))
        ordinary = self.rng.permutation(len(self.sample.indices))[:size]
        candidates = np.union1d(ordinary, np.flatnonzero(self.sample.is_unusual))
        return [view.keep(candidates) for view in self.all_points]

    def with_centres(self, pool: list[Expansion]) -> list[Expansion]:
        if not (self.budget and self.may_leave_rows):
            return pool
        drawn = self.sample.rows
        return [
            view.joined(centres(X, drawn.shares, self.budget, self.rng))
            for view, X in zip(pool, drawn.data, strict=True)
        ]

    def chosen(self, pool: list[Expansion], effort: float = 1) -> list[Expansion]:
        """Choose among the candidates. A share of loss must hold on all the rows."""
        max_loss = self.model.max_loss
        rows = self.sample.rows if max_loss is None else self.rows
        return self.solve(
            pool, rows, max_support=self.budget, max_loss=max_loss, effort=effort
        ).used()

    def within_a_loss(self, pool: list[Expansion]) -> list[Expansion]:
        views = self.chosen(pool)
        if not self.will_move:
            return views
        # The points move on the sample alone, where they may fit its noise.
        return min(self.moved(views), views, key=lambda points: self.weighted(points).costs.sum())

    def moved(self, views: list[Expansion]) -> list[Expansion]:
        if not all(view.n_points for view in views):
            return views
        return moved(views, self.sample.rows, self.forms, self.count)

    def with_spares(self, views: list[Expansion]) -> list[Expansion]:
        """A sample's noise can pass for slowness, so let all the rows judge a few more points."""
        D = self.forms.D
        is_sampled = self.rows.count > SMALL_DATA
        if not (
            D.change and D.length >= SPARE_ALPHA and is_sampled and self.sample.is_unusual.any()
        ):
            return views
        (view,) = views
        (X,) = self.sample.rows.data
        unusual = X[self.sample.is_unusual]
        shares = np.full(len(unusual), 1 / len(unusual))
        return [view.joined(centres(unusual, shares, SPARE_POINTS, self.rng))]

    def spans(self, pool: list[Expansion], most: int) -> list[Expansion] | None:
        """Return the views on points that lose nothing, if `most` are enough for each."""
        spans = [spanning_view(view, X, most) for view, X in zip(pool, self.rows.data, strict=True)]
        return spans if all(spans) else None

    def linear_points(self, pool: list[Expansion]) -> list[Expansion]:
        """A linear feature is one direction, so a single point that may leave the rows gives it."""
        most = (self.budget or LARGEST_BUDGET) // len(pool)
        if self.may_leave_rows and self.count <= most:
            spans = self.spans(pool, LARGEST_BUDGET // len(pool))
            if spans:
                exact = self.solve([span.whitened() for span in spans], self.rows)
                return [along_directions(view) for view in exact.expansions()]
        try:
            return self.chosen(self.with_centres(pool))
        except ValueError:
            # Kernel values square the ratio of the columns' units, and may keep too few digits to
            # choose by. The most independent points reach each direction in order of size.
            return [view.keep(most_independent(view, most)) for view in pool]

    def kernel_for(self, X: Stored, name: str) -> Kernel:
        model = self.model
        if not abs(X[1:] - X[:-1]).max():
            raise ValueError(f"{name} is constant, so no feature of it can vary")
        mean, variances = column_moments(X, self.sample.rows.shares)
        rules = {
            "variance": 1 / variances.sum(),
            "scale": 1 / (variances.sum() + len(mean) * mean.var()),
            None: 1 / len(mean),
        }
        gamma = rules.get(model.gamma, model.gamma)
        kernel = Kernel(model.kernel, gamma, model.degree, model.coef0)
        if scipy.sparse.issparse(X) or model.kernel not in ("rbf", "linear"):
            return kernel
        # Far from the origin, kernel values cancel, and these two kernels' models do not depend on
        # it. A linear model that never measures a length does not depend on the units either.
        if model.kernel == "rbf":
            return kernel._replace(origin=mean, units=gamma**-0.5)
        if any(form.length for form in self.forms):
            return kernel._replace(origin=mean)
        return kernel._replace(origin=mean, units=np.where(variances > 0, np.sqrt(variances), 1))


def along_directions(view: Expansion) -> Expansion:
    """Return a linear view on one point for each feature, as far out as its points were."""
    reach = np.abs(view.kernel.place(view.points)).max()
    placed = reach * normalize(view.directions().T)
    return view.at(placed * view.kernel.units + view.kernel.origin)


# ---- The estimators -----------------------------------------------------------------------------

# No copy and no pass over the data: blocks are converted and checked as they are read.
CHECKS = frozendict(dtype="numeric", accept_sparse="csr", ensure_all_finite=False)


def require(is_valid: bool, name: str, value: object, expected: str) -> None:
    if not is_valid:
        raise ValueError(f"{name} must be {expected}, not {value!r}")


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and value > 0


def is_within(value: object, low: float, high: float = np.finfo(float).max) -> bool:
    return isinstance(value, Real) and low <= value <= high


def refuse_unreadable(X: Any, name: str) -> None:
    """Refuse what scikit-learn's own checks would let through, or not explain."""
    refuse_masked(X, name)
    if isinstance(X, list | tuple) and X and np.ndim(X[0]) == 2:
        raise ValueError(
            f"{name} is a list of tables: stack them into one. For SFA, also pass groups, which "
            "labels each row with its sequence"
        )
    if is_dask(X) and X.dtype.kind == "c":
        raise ValueError(f"Complex data not supported: {name} must be real")
    if is_dask(X) and np.isnan(X.shape).any():
        raise ValueError(f"{name} is a Dask array of unknown size: call compute_chunk_sizes")


@dataclass(repr=False, eq=False)
class SparseKernelModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What the four methods share. Each defines `_forms`, which returns its C and D.

    X may be an array, a memory map, a sparse matrix or a Dask array, which is never gathered.

    Parameters
    ----------
    n_components : int, optional
        The number of features. Each method has its own default.
    max_support : int, "auto" or None, default "auto"
        The most points to keep. None sets no limit. "auto" sets none if `be` or `max_loss` is
        given, and is otherwise 50, or four for each component and view if that is more.
    max_loss : float, optional
        Keep the fewest points whose cost on all the rows is within this share of the dense cost.
    be : float, default 0
        The weight of the sparsity penalty.
    kernel : str or callable, default "rbf"
        A semidefinite metric of `pairwise_kernels`.
    gamma : float, "variance" or "scale", default "variance"
        "variance" is ``1 / X.var(axis=0).sum()``. "scale" is ``1 / (n_features * X.var())``.
    degree : float, default 3
        For the polynomial kernel.
    coef0 : float, default 1
        For the polynomial kernel.
    move_points : bool, default True
        Whether points may leave the rows, if ``be = 0`` and X is dense.
    random_state : int, RandomState or None, default 0
        Draws the sample and the candidates.
    verbose : bool, default False
        Show the last pass with tqdm. Dask has its own progress bar.

    Attributes
    ----------
    views_ : list of Expansion
        For each view, the kept `points`, their `indices` among the rows and their `weights`.
    n_support_ : int
        The number of kept points, in all the views.
    costs_ : ndarray of shape (n_components,)
        The cost of each feature.
    n_features_in_ : int
    feature_names_in_ : ndarray of str, if X had column names
    """

    n_components: int | None = None
    _: KW_ONLY
    max_support: int | str | None = "auto"
    max_loss: float | None = None
    be: float = 0.0
    kernel: str | Callable[..., float] = "rbf"
    gamma: float | str = "variance"
    degree: float = 3
    coef0: float = 1.0
    move_points: bool = True
    random_state: int | np.random.RandomState | None = 0
    verbose: bool = False

    _counts_features = False  # Whether the default has fewer components where a view is poor.

    def transform(self, X: Any) -> Table:
        """Return the features, as a Dask array if X is one."""
        check_is_fitted(self)
        return project(self._validate(X, reset=False), self.views_[0])

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_format": MODEL_FORMAT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Formats 1 and 2 carry no number. Parameters that they lack take the class's defaults."""
        found = state.pop("_format", 0)
        if found > MODEL_FORMAT:
            raise ValueError(f"the model is in format {found}: use a later estimators.py")
        if "_back" in state:  # Formats 2 and 3 hold the map back in parts, with no floor.
            names = "_width", "_anchors", "_design_mean", "_back", "_mean"
            state["_map_back"] = MapBack(0.0, 0.0, *map(state.pop, names))
        super().__setstate__(state)
        for place, view in enumerate(state.get("views_", [])):
            if not isinstance(view.kernel, Kernel):  # Format 1 has only gamma there.
                kernel = Kernel(self.kernel, view.kernel, self.degree, self.coef0)
                self.views_[place] = view._replace(kernel=kernel)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _forms(self, n_samples: int) -> Forms:
        raise NotImplementedError

    def _fit(self, rows: Rows, usual_count: int = 2) -> tuple[Solution, Rows]:
        """Set the shared attributes. Return the last pass's solution, and the sample."""
        self._check_parameters()
        count = self.n_components or usual_count
        fit = Fit(self, rows, count, self._budget(rows, count))
        solution = fit.solution()
        self.views_ = solution.expansions()
        self.costs_ = solution.costs
        self.n_support_ = count_points(self.views_)
        self._n_features_out = len(solution.costs)
        return solution, fit.sample.rows

    def _validate(self, X: Any, reset: bool) -> Table:
        refuse_unreadable(X, "X")
        if not is_dask(X):
            fewest = 2 if reset else 1
            return validate_data(self, X, reset=reset, ensure_min_samples=fewest, **CHECKS)
        if X.ndim != 2:
            raise ValueError(f"X is a Dask array of shape {X.shape}, but needs two dimensions")
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _check_parameters(self) -> None:
        count, budget, loss, gamma = self.n_components, self.max_support, self.max_loss, self.gamma
        require(count is None or is_count(count), "n_components", count, "a positive int or None")
        is_named = isinstance(budget, str | None) and budget in ("auto", None)
        require(
            is_named or is_count(budget), "max_support", budget, "a positive int, 'auto' or None"
        )
        require(loss is None or is_within(loss, 0), "max_loss", loss, "at least 0, or None")
        require(is_within(self.be, 0), "be", self.be, "a number, at least 0")
        is_named = isinstance(gamma, str | None) and gamma in ("variance", "scale", None)
        is_positive = is_within(gamma, np.finfo(float).tiny)
        require(is_named or is_positive, "gamma", gamma, "positive, 'variance' or 'scale'")
        require(is_within(self.degree, 0), "degree", self.degree, "a number, at least 0")
        require(isinstance(self.coef0, Real), "coef0", self.coef0, "a number")
        require(self.move_points in (True, False), "move_points", self.move_points, "True or False")
        if loss is not None and (is_count(budget) or self.be):
            other = "be > 0" if self.be else "max_support"
            raise ValueError(f"max_loss could not keep its share with {other}: leave one out")

        if callable(self.kernel):
            if not isinstance(gamma, str) or self.degree != 3 or self.coef0 != 1:
                raise ValueError(
                    "a callable kernel gets no gamma, degree or coef0: bind them to it"
                )
        elif self.kernel == "precomputed":
            raise ValueError("kernel='precomputed' keeps no points: call hecgd_components instead")
        else:
            names = list(kernel_metrics())
            require(self.kernel in names, "kernel", self.kernel, f"a callable or one of {names}")

    def _budget(self, rows: Rows, count: int) -> int | None:
        """Return the most points to keep, or None if that is no restriction."""
        n_views = len(rows.data)
        is_sparse = self.be or self.max_loss is not None
        budget = self.max_support
        if budget == "auto":
            usual = max(DEFAULT_BUDGET, POINTS_PER_COMPONENT * n_views * count)
            budget = None if is_sparse or count > LARGEST_BUDGET else min(usual, LARGEST_BUDGET)
        if budget is not None and budget < rows.count * n_views:
            return int(budget)
        if not is_sparse and rows.count * n_views > DENSE_LIMIT:
            raise ValueError(
                f"the dense model can have {DENSE_LIMIT // n_views} samples at most, not "
                f"{rows.count}: set max_support, or be > 0"
            )
        return None

    def _stored(self, name: str, purpose: str) -> Any:
        """Return a fitted attribute that models from earlier releases lack."""
        check_is_fitted(self)
        if name not in vars(self):
            raise ValueError(f"this model is too old to hold what {purpose} needs: fit it again")
        return getattr(self, name)


class SparseKernelPCA(SparseKernelModel):
    """Kernel PCA: the features of unit length in the kernel's space that vary most.

    Parameters
    ----------
    n_components : int, default 2
    max_support, max_loss, be
        The three ways to ask for few points. The default keeps 50. See `SparseKernelModel`.
    kernel, gamma, degree, coef0
        The kernel, which is RBF by default. See `SparseKernelModel`.
    move_points, random_state, verbose
        How it is fitted. See `SparseKernelModel`.

    Attributes
    ----------
    explained_variance_ratio_ : ndarray of shape (n_components,)
        Each feature's share of the variance in the kernel's space.
    views_ : list of one Expansion
        The kept `points`, their `indices` among the rows and their `weights`.
    n_support_ : int
        The number of kept points.
    costs_ : ndarray of shape (n_components,)
        Minus each feature's variance, plus any penalty.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        X = self._validate(X, reset=True)
        solution, sample = self._fit(Rows([X]))
        (view,) = self.views_
        self.explained_variance_ratio_ = self._ratios(sample)
        if self.kernel == "linear":  # The map back is PCA's, about the mean of all the rows.
            mean = np.asarray(X.sum(axis=0, dtype=np.float64)).ravel() / X.shape[0]
            self._map_back = linear_map_back(view, mean)
            self._centre = view.at(mean[None])._replace(weights=np.ones((1, 1)))
        else:
            self._map_back = fit_map_back(view, *sample.data, sample.shares)
            self._centre = projected_mean(solution)
        return self

    def inverse_transform(self, X: Any) -> Array:
        """Return the inputs that the features X typically come from, as for denoising."""
        map_back = self._stored("_map_back", "inverse_transform")
        refuse_masked(X, "X")
        features = check_array(X, dtype=np.float64, input_name="X")
        if features.shape[1] != self._n_features_out:
            raise ValueError(f"X needs {self._n_features_out} columns, not {features.shape[1]}")
        return map_back(features)

    def score_samples(self, X: Any) -> Table:
        """Return minus each row's squared reconstruction error in the kernel's space.

        A low score marks a novel row. The mean is taken as its projection on the kept points.
        """
        centre = self._stored("_centre", "score_samples")
        X = self._validate(X, reset=False)
        (view,) = self.views_
        centre_square = (centre(centre.points).T @ centre.weights).item()
        errors = partial(reconstruction_errors, view=view, centre=centre, square=centre_square)
        return -map_rows(X, errors, view, 1)[:, 0]

    def score(self, X: Any, y: Any = None) -> float:
        """Return the share of the variance in the kernel's space that the features hold.

        It is taken on a sample of the rows, as in `fit`. A smoother kernel tends to score higher.
        """
        check_is_fitted(self)
        rows = Rows([self._validate(X, reset=False)])
        sample = draw_sample(rows, SAMPLE_ROWS, self.kernel == "cosine", check_random_state(0))
        return float(self._ratios(sample.rows).sum())

    def _ratios(self, sample: Rows) -> Array:
        (view,) = self.views_
        (X,) = sample.data
        _, variances = column_moments(project(X, view), sample.shares)
        return variances / (total_variance(view.kernel, X, sample.shares) or 1)

    def _forms(self, n_samples: int) -> Forms:
        return Forms(C=Form(length=1), D=Form(within=-1))


def total_variance(kernel: Kernel, X: Stored, shares: Array) -> float:
    """Return the rows' variance in the kernel's space. It reads one triangle of their kernel."""
    total = 0.0
    for rows in gen_batches(len(shares), 1 + 4 * BLOCK_ENTRIES // len(shares)):
        K = kernel(X[rows], X[: rows.stop])
        weights = np.append(2 * shares[: rows.start], shares[rows])
        total += shares[rows] @ (K.diagonal(rows.start) - K @ weights)
    return total


def projected_mean(solution: Solution) -> Expansion:
    """Return the product with the rows' mean in the kernel's space, as the kept points see it."""
    (view,) = solution.views
    mean = solution.found.mean[:, None]
    if view.weights is not None:
        return view._replace(weights=view.weights @ mean, offset=0.0)
    is_used = solution.W.any(axis=1)
    kept = view.keep(is_used)
    K = kept.gram()
    K[np.diag_indices_from(K)] += NULL * K.trace()
    return kept._replace(weights=np.linalg.solve(K, mean[is_used]))


def reconstruction_errors(X: Stored, view: Expansion, centre: Expansion, square: float) -> Array:
    """Return a column: each row's squared distance from the centre, less what the features hold."""
    distances = view.kernel.diagonal(X) - 2 * centre(X).ravel() + square
    return np.maximum(distances - squared_lengths(view(X)), 0)[:, None]


@dataclass(repr=False, eq=False)
class RegularisedModel(SparseKernelModel):
    """Adds `alpha`, the weight of the features' squared length in the kernel's space."""

    _: KW_ONLY
    alpha: float = 1e-4

    def _check_parameters(self) -> None:
        super()._check_parameters()
        require(is_within(self.alpha, 0, 1), "alpha", self.alpha, "between 0 and 1")


@dataclass(repr=False, eq=False)
class SparseKernelSFA(RegularisedModel):
    """Kernel SFA: the uncorrelated features of unit variance that change least along the rows.

    Parameters
    ----------
    n_components : int, default 2
    lag : int, default 1
        Changes are taken over this many rows. A longer lag sees past fast noise.
    alpha : float, default 1e-4
        The weight of a feature's squared length in the kernel's space, from 0 to 1.
    max_support, max_loss, be
        The three ways to ask for few points. The default keeps 50. See `SparseKernelModel`.
    kernel, gamma, degree, coef0
        The kernel, which is RBF by default. See `SparseKernelModel`.
    move_points, random_state, verbose
        How it is fitted. See `SparseKernelModel`.

    Attributes
    ----------
    delta_values_ : ndarray of shape (n_components,)
        Each feature's mean squared change over `lag` rows. Its autocorrelation at that lag is
        about ``1 - delta / 2``.
    views_ : list of one Expansion
        The kept `points`, their `indices` among the rows and their `weights`.
    n_support_ : int
        The number of kept points.
    costs_ : ndarray of shape (n_components,)
        The delta values, plus the terms of `alpha` and `be`.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    _: KW_ONLY
    lag: int = 1

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> Self:
        """`groups` labels each row with its sequence. No difference spans two sequences."""
        solution, _ = self._fit(self._with_steps(self._validate(X, reset=True), groups))
        self.delta_values_ = np.vecdot(solution.W, solution.found.change @ solution.W, axis=0)
        return self

    def score(self, X: Any, y: Any = None, groups: Any = None) -> float:
        """Return minus the features' mean squared change, each relative to its variance on X."""
        features = np.asarray(self.transform(X))
        rows = self._with_steps(features, groups)
        changes = rows.differences(features)[rows.steps[: -rows.lag]] ** 2
        variances = features.var(axis=0)
        ratios = np.full(len(variances), 2.0)  # A constant feature counts as white noise.
        np.divide(changes.mean(axis=0), variances, out=ratios, where=variances > 0)
        return -float(ratios.mean())

    def _with_steps(self, X: Table, groups: Any) -> Rows:
        lag = self.lag
        require(is_count(lag), "lag", lag, "a positive int")
        steps = np.full(X.shape[0], True)
        if groups is not None:
            groups = column_or_1d(groups)
            check_consistent_length(X, groups)
            runs = np.append(0, np.cumsum(groups[1:] != groups[:-1]))
            steps[:-lag] = runs[lag:] == runs[:-lag]
        steps[-lag:] = False
        if not steps.any():
            cause = "X" if groups is None else "groups"
            raise ValueError(f"{cause} leaves no two rows in one sequence that are lag={lag} apart")
        return Rows([X], steps=steps, lag=int(lag))

    def _forms(self, n_samples: int) -> Forms:
        slowness = Form(change=1, length=self.alpha, ridge=SLOWNESS_RIDGE * RIDGE)
        return Forms(C=Form(within=1, ridge=RIDGE), D=slowness)


class SupervisedModel(RegularisedModel):
    """A method that needs a y."""

    _counts_features = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _require_target(self, y: Any) -> None:
        if y is None:
            name = type(self).__name__
            raise ValueError(f"{name} requires y to be passed, but the target y is None")
        refuse_unreadable(y, "y")


class SparseKernelCCA(SupervisedModel):
    """Kernel CCA: the pairs of features, of X and of y, that correlate most.

    Parameters
    ----------
    n_components : int, optional
        The number of pairs. The default is two, or one if a view has no more.
    alpha : float, default 1e-4
        The weight of a feature's squared length in the kernel's space, from 0 to 1. With 0, even
        unrelated views correlate perfectly on the training data.
    max_support, max_loss, be
        The three ways to ask for few points, in both views together. See `SparseKernelModel`.
    kernel, gamma, degree, coef0
        The kernel of each view, which is RBF by default. See `SparseKernelModel`.
    move_points, random_state, verbose
        How it is fitted. See `SparseKernelModel`.

    Attributes
    ----------
    views_ : list of two Expansions
        For X and for y, the kept `points`, their `indices` among the rows and their `weights`.
    n_support_ : int
        The number of kept points, in both views.
    costs_ : ndarray of shape (n_components,)
        Minus each pair's regularised correlation, plus any penalty.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def fit(self, X: Any, y: Any) -> Self:
        X = self._validate(X, reset=True)
        self._y_names = list(getattr(y, "columns", []))
        self._fit(Rows([X, self._second_view(X, y)]))
        return self

    def transform(self, X: Any, y: Any = None) -> Table | tuple[Table, Table]:
        """Return the features of X, or a pair with those of y."""
        first = super().transform(X)
        if y is None:
            return first
        names = list(getattr(y, "columns", []))
        fitted_names = getattr(self, "_y_names", [])
        if names and fitted_names and names != fitted_names:
            raise ValueError(f"y has the columns {names}, but was fitted with {fitted_names}")
        y = self._second_view(first, y)
        _, view = self.views_
        width = view.points.shape[1]
        if y.shape[1] != width:
            raise ValueError(f"y has {y.shape[1]} columns, but was fitted with {width}")
        return first, project(y, view)

    def score(self, X: Any, y: Any) -> float:
        """Return the mean correlation of the pairs of features."""
        self._require_target(y)
        U, V = (F - F.mean(axis=0) for F in map(np.asarray, self.transform(X, y)))
        lengths = np.linalg.norm(U, axis=0) * np.linalg.norm(V, axis=0)
        return float(((U * V).sum(axis=0) / np.where(lengths > 0, lengths, 1)).mean())

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _second_view(self, X: Table, y: Any) -> Table:
        self._require_target(y)
        if not is_dask(y):
            y = check_array(y, ensure_2d=False, input_name="y", **CHECKS)
        check_consistent_length(X, y)
        return y if y.ndim == 2 else y[:, None]

    def _forms(self, n_samples: int) -> Forms:
        unbiased = n_samples / (n_samples - 1)
        C = Form(within=(1 - self.alpha) * unbiased, length=self.alpha, ridge=RIDGE)
        return Forms(C, D=Form(between=-unbiased))


class SparseKernelLDA(SupervisedModel):
    """Fisher's kernel discriminant: the uncorrelated features that best separate the classes.

    It is CCA against the labels, and keeps points of X alone. Follow it with a linear classifier.

    Parameters
    ----------
    n_components : int, optional
        The default is one fewer than the classes, or as many as the points can give.
    alpha : float, default 1e-4
        The weight of a feature's squared length in the kernel's space, from 0 to 1.
    max_support, max_loss, be
        The three ways to ask for few points. The default keeps 50. See `SparseKernelModel`.
    kernel, gamma, degree, coef0
        The kernel, which is RBF by default. See `SparseKernelModel`.
    move_points, random_state, verbose
        How it is fitted. See `SparseKernelModel`.

    Attributes
    ----------
    classes_ : ndarray
        The labels, sorted.
    views_ : list of one Expansion
        The kept `points`, their `indices` among the rows and their `weights`.
    n_support_ : int
        The number of kept points.
    costs_ : ndarray of shape (n_components,)
        Minus each feature's variance between the classes, plus any penalty.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    def fit(self, X: Any, y: Any) -> Self:
        """`y` holds a label of any sortable type for each row."""
        X = self._validate(X, reset=True)
        classes, rows = self._with_labels(X, y)
        most = len(classes) - 1
        if not most:
            raise ValueError("y holds only one class, so there is nothing to separate")
        if classes.dtype.kind == "f" and 2 * len(classes) > rows.count and (classes % 1).any():
            raise ValueError("y is continuous, and not class labels: use SparseKernelCCA")
        if is_count(self.n_components) and self.n_components > most:
            raise ValueError(
                f"n_components is {self.n_components}, but {len(classes)} classes give only {most}"
            )
        self._fit(rows, min(most, self.max_support) if is_count(self.max_support) else most)
        self.classes_ = classes
        return self

    def score(self, X: Any, y: Any) -> float:
        """Return the mean share of a feature's variance that lies between the classes."""
        features = np.asarray(self.transform(X))
        _, rows = self._with_labels(features, y)
        centred = features - features.mean(axis=0)
        members = rows.memberships()
        between = ((members @ centred) ** 2).T @ (1 / members.sum(axis=1))
        total = squared_lengths(centred.T)
        return float((between / np.where(total > 0, total, 1)).mean())

    def _with_labels(self, X: Table, y: Any) -> tuple[Array, Rows]:
        """Return the classes, and the rows with their places among them."""
        self._require_target(y)
        y = column_or_1d(np.asarray(y), warn=True)
        check_consistent_length(X, y)
        try:
            classes, labels = np.unique(y, return_inverse=True)
        except TypeError as error:
            raise ValueError(f"y has missing labels, or labels of mixed types: {error}") from None
        if (classes != classes).any():
            raise ValueError("y holds NaN: every row needs a label")
        return classes, Rows([X], labels=labels, n_classes=len(classes))

    def _forms(self, n_samples: int) -> Forms:
        C = Form(within=1 - self.alpha, length=self.alpha, ridge=RIDGE)
        return Forms(C, D=Form(separation=-1))
