"""scikit-learn estimators for sparse kernel PCA, SFA and CCA. Copy this file and adapt it.

A fit takes time in proportion to the number of samples, and memory that does not grow with it:

1. Draw a bounded sample of the rows, and a bounded pool of candidate points.
2. Let `hecgd_components` choose points from the pool, judged on the sample.
3. For the RBF kernel, move those points down the method's cost.
4. Sum the moments of the kernel values over all the rows, a block at a time.
5. Let `hecgd_components` solve for the weights on those sums.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from numpy.typing import NDArray
from scipy.optimize import minimize
from scipy.spatial.distance import cdist
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils import check_random_state, gen_batches
from sklearn.utils.extmath import row_norms
from sklearn.utils.random import sample_without_replacement
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)
from threadpoolctl import threadpool_limits

from hecgd import Components, hecgd_components

Array = NDArray[Any]

SAMPLE_ROWS = 3000  # Points are judged on so many rows, and ten for each point if that is more.
ROW_POOL = 2000  # Candidates where points stay on rows. Up to this size, a fit is exact.
MOVING_POOL = 240  # Fewer serve where points move afterwards, or three for each if that is more.
DENSE_LIMIT = 8000  # Weights in a model with no budget and no penalty. Its fit takes about 4 GB.
LARGEST_BUDGET = 1000  # That of hecgd_components.
DEFAULT_BUDGET = 50  # Points in the default model,
POINTS_PER_COMPONENT = 4  # or this many for each component and view, if that is more.
SUMMARY_ROWS = 2000  # PCA's score and its map back rest on at most so many rows.
OFFSET_ROWS = 50  # The mean of so many rows is close enough to keep moments from cancelling.
LLOYD_STEPS = 6  # Centres are only candidates, so they need not converge.
MOVES = 24  # Steps of L-BFGS. More gain little on held-out rows.
RIDGE = 1e-12  # Of each variance, for each point: clear of the rounding in a covariance.
SLOWNESS_RIDGE = 100  # Times that on D, or the slowest feature would be a null vector.
# While points move, this ridge keeps them from merging, where the steps would magnify rounding.
# It is absolute, so that a point that strays from all the data does no harm.
MOVING_RIDGE = 1e-8
NULL = 1e-13  # A share of a kernel matrix's largest eigenvalue that is rounding.
WELL_CONDITIONED = 1e-4  # Above this share, its square still leaves the ridge negligible.
BLOCK_ENTRIES = 2**17  # Kernel values at a time: they stay in the cache.
ANCHORS = 200  # The most points that the map back to the input rests on,
BACK_RIDGE = 1e-6  # and the ridge of that regression.


# ---- Data and kernels ---------------------------------------------------------------------------


def is_dask(X: Any) -> bool:
    return hasattr(X, "__dask_graph__") and hasattr(X, "chunks")


def read(X: Any, rows: slice | Array) -> Any:
    """Return some rows in float64, in memory. Sparse rows stay sparse."""
    part = X[rows].compute() if is_dask(X) else X[rows]
    part = part.astype(np.float64, copy=False)
    if not np.isfinite(part.data if scipy.sparse.issparse(part) else part).all():
        raise ValueError("the input holds NaN or infinity")
    return part


def spaced(count: int, most: int) -> slice:
    """Pick at most `most` of `count` rows, evenly."""
    return slice(None, None, 1 + (count - 1) // most)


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
        if self.origin is None:
            return X
        return ((X.toarray() if scipy.sparse.issparse(X) else X) - self.origin) / self.units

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
        values = self.kernel(X, self.points)
        values = values if self.weights is None else values @ self.weights
        values -= self.offset
        return values

    def keep(self, which: Array) -> Expansion:
        return Expansion(self.indices[which], self.points[which], None, 0.0, self.kernel)

    def whitened(self) -> Expansion:
        """The same span, in a basis that is orthonormal in the kernel's space.

        Covariances of plain kernel values square the condition number, and these do not. Where
        that number is small, the plain values are kept, which saves a fifth of a long fit.
        """
        values, vectors = np.linalg.eigh(self.gram())
        if values.min(initial=np.inf) > WELL_CONDITIONED * values.max(initial=0):
            return self
        clear = values > NULL * values.max(initial=0)
        return self._replace(weights=vectors[:, clear] / np.sqrt(values[clear]))

    def gram(self) -> Array:
        if self.weights is None:
            return self.kernel(self.points, self.points)
        return np.eye(self.weights.shape[1])


def blocks(count: int, views: Sequence[Expansion]) -> Iterator[slice]:
    width = sum(len(view.indices) for view in views)
    return gen_batches(count, max(BLOCK_ENTRIES // max(width, 1), width))


def project(X: Any, view: Expansion) -> Array:
    features = np.empty((X.shape[0], len(view.offset)))
    for rows in blocks(len(features), [view]) if len(features) else ():
        features[rows] = view(read(X, rows))
    return features


# ---- Moments ------------------------------------------------------------------------------------


class Moments(NamedTuple):
    """Means over the rows: of the views' features side by side, and of their outer products."""

    mean: Array
    covariance: Array
    change: Any  # Of the differences between consecutive rows, for SFA.


class Sample(NamedTuple):
    rows: NDArray[np.intp]
    data: list[Any]  # Those rows of each view.
    steps: Array | None  # For SFA: whether each of them is followed by its successor.


def sums(
    data: Sequence[Any],
    steps: Array | None,
    count: int,
    views: Sequence[Expansion],
    bar: Any = None,
) -> list[Any]:
    """Sum over the first `count` rows. One more may follow, for the last difference."""
    totals: list[Any] = [0.0, 0.0, 0.0]
    for rows in blocks(count, views):
        reach = slice(rows.start, rows.stop + (steps is not None))
        parts = [view(read(X, reach)) for view, X in zip(views, data, strict=True)]
        F = parts[0] if len(parts) == 1 else np.hstack(parts)
        own = F[: rows.stop - rows.start]
        totals[0] += np.ones(len(own)) @ own
        totals[1] += own.T @ own
        if steps is not None:
            differences = np.diff(F, axis=0)[steps[rows][: len(F) - 1]]
            totals[2] += differences.T @ differences
        if bar:
            bar.update(len(own))
    return totals


def sums_on_dask(data: Sequence[Any], steps: Array | None, views: Sequence[Expansion]) -> list[Any]:
    import dask

    edges = np.cumsum([0, *next(X for X in data if is_dask(X)).chunks[0]])
    shared, tasks = dask.delayed(views, traverse=False), []
    for first, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
        if stop > first:
            parts = [X[first : stop + (steps is not None)] for X in data]
            own = None if steps is None else steps[first:stop]
            tasks.append(dask.delayed(sums)(parts, own, stop - first, shared))
    return [sum(terms) for terms in zip(*dask.compute(*tasks), strict=True)]


def moments(
    data: Sequence[Any], steps: Array | None, views: Sequence[Expansion], bar: Any = None
) -> Moments:
    """Take the moments of the views before their offsets, which must be near their means."""
    count, on_dask = data[0].shape[0], any(map(is_dask, data))
    totals = sums_on_dask(data, steps, views) if on_dask else sums(data, steps, count, views, bar)
    mean, covariance, change = totals[0] / count, totals[1] / count, totals[2]
    covariance -= np.outer(mean, mean)
    offsets = np.concatenate([view.offset for view in views])
    return Moments(mean + offsets, covariance, 0.0 if steps is None else change / steps.sum())


def roughly_centred(views: Sequence[Expansion], sample: Sample) -> list[Expansion]:
    """Give the views offsets from a few rows, so that their moments do not cancel."""
    few = spaced(len(sample.rows), OFFSET_ROWS)
    pairs = zip(views, sample.data, strict=True)
    return [view._replace(offset=view(X[few]).mean(axis=0)) for view, X in pairs]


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


Forms = tuple[Form, Form]  # C and D.


# ---- Choosing and moving points -----------------------------------------------------------------


def draw_sample(
    data: Sequence[Any], steps: Array | None, size: int, rng: np.random.RandomState
) -> Sample:
    count = data[0].shape[0]
    if count <= size:
        rows = np.arange(count)
    elif steps is None:
        rows = np.sort(sample_without_replacement(count, size, random_state=rng))
    else:
        starts = np.flatnonzero(steps)
        pairs = min(size // 2, len(starts))
        starts = starts[sample_without_replacement(len(starts), pairs, random_state=rng)]
        rows = np.union1d(starts, starts + 1)
    if steps is not None:
        steps = steps[rows] & (np.diff(rows, append=-1) == 1)
    return Sample(rows, [read(X, rows) for X in data], steps)


def centres(X: Array, count: int, rng: np.random.RandomState) -> Array:
    """Rough k-means. scikit-learn's takes longer to start than these few steps do."""
    origin = X.mean(axis=0)
    X = X - origin
    found = X[rng.permutation(len(X))[:count]]
    for _ in range(LLOYD_STEPS):
        nearest = (row_norms(found, squared=True) - X @ (2 * found.T)).argmin(axis=1)
        members = (nearest == np.unique(nearest)[:, None]).astype(float)
        found = members @ X / members.sum(axis=1, keepdims=True)
    return found + origin


def spanning_points(K: Array, most: int) -> Array | None:
    """Return points that span all the others in the kernel's space, if so few can."""
    rest, columns, picks = K.diagonal().copy(), np.empty((0, len(K))), []
    floor = NULL * rest.max()
    while rest.max() > floor:
        if len(picks) == most:
            return None
        picks.append(pick := rest.argmax())
        column = (K[pick] - columns[:, pick] @ columns) / np.sqrt(rest[pick])
        rest, columns = rest - column**2, np.vstack([columns, column])
    return np.sort(np.array(picks, np.intp))


def cost_and_slopes(
    points: list[Array], data: list[Array], steps: Any, forms: Forms, count: int
) -> tuple[float, list[Array]]:
    """Return the sum of the lowest eigenvalues on RBF points, and its gradient in them.

    The weights are optimal, so they add nothing to the gradient: it is that of w'(D - value C)w.
    """
    (C, D), sizes = forms, [len(Z) for Z in points]
    F = np.hstack([rbf(X, Z) for X, Z in zip(data, points, strict=True)])
    mean, grams = F.mean(axis=0), [np.exp(-cdist(Z, Z, "sqeuclidean")) for Z in points]
    A = F - mean
    differences = F[:0] if steps is None else np.diff(F, axis=0)[steps[:-1]]
    change = differences.T @ differences / max(len(differences), 1)
    found = Moments(mean, A.T @ A / len(A), change)
    ridge = MOVING_RIDGE * np.eye(len(mean))
    whiten = np.linalg.inv(np.linalg.cholesky(C.matrix(found, grams) + ridge))
    ridged_D = D.matrix(found, grams) + D.change * SLOWNESS_RIDGE * ridge
    values, vectors = np.linalg.eigh(whiten @ ridged_D @ whiten.T)
    values, W = values[:count], whiten.T @ vectors[:, :count]
    # Go back through the chain: the slopes in D and C, in their moments, and in the kernel values.
    in_D, in_C = W @ W.T, -W * values @ W.T
    by_covariance = D.covariance_weights(sizes) * in_D + C.covariance_weights(sizes) * in_C
    by_value, by_gram = A @ (2 / len(A) * by_covariance), D.length * in_D + C.length * in_C
    if steps is not None:
        pulls, starts = differences @ (2 * D.change / len(differences) * in_D), steps.nonzero()[0]
        by_value[starts + 1] += pulls
        by_value[starts] -= pulls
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
        value, slopes = cost_and_slopes(unpack(z), data, sample.steps, forms, count)
        return value, np.concatenate(slopes, axis=None)

    options = {"maxiter": MOVES, "maxfun": 2 * MOVES, "gtol": 0, "ftol": 0}
    z = np.concatenate(starts, axis=None)
    with threadpool_limits(1, "blas"):  # NumPy's and SciPy's pools would wait for each other.
        z = minimize(cost, z, jac=True, method="L-BFGS-B", options=options).x
    points = [Z * v.kernel.units + v.kernel.origin for v, Z in zip(views, unpack(z), strict=True)]
    return [
        view._replace(indices=np.full(len(Z), -1), points=Z)
        for view, Z in zip(views, points, strict=True)
    ]


# ---- The estimators -----------------------------------------------------------------------------

# No copy and no pass over the data: blocks are converted and checked as they are read.
CHECKS = {"dtype": "numeric", "accept_sparse": "csr", "ensure_all_finite": False}


class SparseKernelModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What the three methods share. They centre the outputs, so that the basis can stay sparse.

    X may be an array, a memory map, a sparse matrix or a Dask array, which is never gathered.

    Parameters
    ----------
    n_components : int
    max_support : int, "auto" or None
        The most points that the fitted model keeps. None sets no limit. "auto" sets none if
        ``be > 0``, and is otherwise 50, or four for each component and view if that is more.
    be : float
        Weight of the sparsity penalty.
    kernel : str or callable
        A metric of ``sklearn.metrics.pairwise_kernels`` that is positive semidefinite.
    gamma : float or "scale"
        "scale" is ``1 / (n_features * X.var())``, for each view.
    degree, coef0 : float
        For the polynomial kernel.
    move_points : bool
        With a budget, ``be = 0`` and dense X, points may be k-means centres, and for the RBF kernel
        anywhere. False keeps them among the training rows.
    random_state : int, RandomState or None
        Draws the sample and the candidates.
    verbose : bool
        Show the pass over the rows with tqdm. On Dask, use its own progress bar or dashboard.

    Attributes
    ----------
    views_ : list of Expansion
        The support points and their weights: one view, or two for CCA.
    n_support_ : int
    costs_ : ndarray
    """

    def __init__(
        self,
        n_components: int = 2,
        *,
        max_support: int | str | None = "auto",
        be: float = 0.0,
        kernel: Any = "rbf",
        gamma: float | str = "scale",
        degree: float = 3,
        coef0: float = 1.0,
        move_points: bool = True,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        self.n_components = n_components
        self.max_support = max_support
        self.be = be
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0
        self.move_points = move_points
        self.random_state = random_state
        self.verbose = verbose

    def transform(self, X: Any) -> Any:
        """Return the features, as a Dask array if X is one."""
        check_is_fitted(self)
        return self._project(self._validate(X, reset=False), self.views_[0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _forms(self, n_samples: int) -> Forms:
        """Return C and D."""
        raise NotImplementedError

    def _validate(self, X: Any, reset: bool) -> Any:
        if not is_dask(X):
            return validate_data(self, X, reset=reset, ensure_min_samples=1 + reset, **CHECKS)
        if X.ndim != 2 or np.isnan(X.shape).any():
            raise ValueError("a Dask array needs two dimensions of known size: compute_chunk_sizes")
        return validate_data(self, X, reset=reset, skip_check_array=True)

    def _project(self, X: Any, view: Expansion) -> Any:
        if not is_dask(X):
            return project(X, view)
        chunks = X.chunks[0], len(view.offset)
        return X.rechunk({1: -1}).map_blocks(
            lambda block: project(block, view), chunks=chunks, meta=np.empty((0, 0))
        )

    def _fit(self, data: list[Any], steps: Array | None = None) -> Sample:
        count, rng = data[0].shape[0], check_random_state(self.random_state)
        forms, budget = self._forms(count), self._budget(count, len(data))
        if budget is None and not self.be:  # The dense model: every row is a point.
            sample = draw_sample(data, steps, count, rng)
            views = [self._candidates(X, sample.rows, count, 0, forms, rng) for X in sample.data]
        else:
            sample = draw_sample(data, steps, max(SAMPLE_ROWS, 10 * (budget or 0)), rng)
            views = self._few_points(sample, forms, budget, rng)
        if not self.be and sum(len(view.indices) for view in views) <= LARGEST_BUDGET:
            views = [view.whitened() for view in views]
        views = roughly_centred(views, sample)
        found = self._all_moments(data, steps, views)
        self._keep(views, found, self._solve(views, found, forms))
        return sample

    def _few_points(
        self, sample: Sample, forms: Forms, budget: int | None, rng: np.random.RandomState
    ) -> list[Expansion]:
        on_rows = self.be or not self.move_points or any(map(scipy.sparse.issparse, sample.data))
        n_centres = 0 if on_rows or budget is None else budget
        size = max(MOVING_POOL if n_centres else ROW_POOL, 3 * (budget or 0))
        views = [self._candidates(X, sample.rows, size, n_centres, forms, rng) for X in sample.data]
        will_move = n_centres > 0 and self.kernel == "rbf"
        # Points that will move need only a fair start.
        views = self._choose(views, sample, forms, budget, effort=0 if will_move else 1)
        if will_move and all(len(view.indices) for view in views):
            return moved(views, sample, forms, self.n_components)
        return views

    def _budget(self, count: int, n_views: int) -> int | None:
        """Return the most points to keep, or None if that is no restriction."""
        if self.kernel == "precomputed":
            raise ValueError("kernel='precomputed' keeps no points: call hecgd_components instead")
        budget: Any = self.max_support
        if isinstance(budget, str) and budget == "auto":
            usual = max(DEFAULT_BUDGET, POINTS_PER_COMPONENT * n_views * self.n_components)
            fits = not self.be and self.n_components <= LARGEST_BUDGET
            budget = min(usual, LARGEST_BUDGET) if fits else None
        elif budget is not None and not (isinstance(budget, int | np.integer) and budget > 0):
            raise ValueError(f"max_support must be a positive int, 'auto' or None, not {budget!r}")
        if budget is not None and budget < count * n_views:
            return int(budget)
        if not self.be and count * n_views > DENSE_LIMIT:
            raise ValueError(
                f"the dense model can have {DENSE_LIMIT // n_views} samples at most, not {count}: "
                "set max_support, or be > 0"
            )
        return None

    def _kernel(self, X: Any, forms: Forms) -> Kernel:
        is_sparse = scipy.sparse.issparse(X)
        variance = X.multiply(X).mean() - X.mean() ** 2 if is_sparse else X.var()
        gamma = 1 / (X.shape[1] * variance or 1) if self.gamma == "scale" else self.gamma
        if isinstance(gamma, str) or not (gamma is None or 0 < gamma < np.inf):
            raise ValueError(f"gamma must be positive or 'scale', not {gamma!r}")
        kernel = Kernel(self.kernel, gamma or 1 / X.shape[1], self.degree, self.coef0)
        if is_sparse or self.kernel not in ("rbf", "linear"):
            return kernel
        # Far from the origin, kernel values cancel, and these two kernels' models do not depend on
        # it. A linear model that never measures a length does not depend on the units either.
        units = kernel.gamma**-0.5 if self.kernel == "rbf" else 1.0
        if self.kernel == "linear" and not any(form.length for form in forms):
            units = np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), 1)
        return kernel._replace(origin=X.mean(axis=0), units=units)

    def _candidates(
        self,
        X: Any,
        rows: Array,
        size: int,
        n_centres: int,
        forms: Forms,
        rng: np.random.RandomState,
    ) -> Expansion:
        chosen = np.sort(rng.permutation(len(rows))[:size])
        indices, points = rows[chosen], X[chosen]
        if n_centres:
            points = np.vstack([points, centres(X, n_centres, rng)])
            indices = np.pad(indices, (0, len(points) - len(indices)), constant_values=-1)
        return Expansion(indices, points, None, 0.0, self._kernel(X, forms))

    def _choose(
        self, views: list[Expansion], sample: Sample, forms: Forms, budget: int | None, effort: int
    ) -> list[Expansion]:
        if budget and not self.be:  # As with a linear kernel, a few points may lose nothing.
            spans = [spanning_points(view.gram(), budget) for view in views]
            if all(span is not None for span in spans) and sum(map(len, spans)) <= budget:
                return [view.keep(span) for view, span in zip(views, spans, strict=True)]
        views = roughly_centred(views, sample)
        found = moments(sample.data, sample.steps, views)
        W = self._solve(views, found, forms, max_support=budget, effort=effort).W
        return [view.keep(part.any(axis=1)) for view, part in by_view(views, W)]

    def _all_moments(self, data: list[Any], steps: Array | None, views: list[Expansion]) -> Moments:
        if not self.verbose or any(map(is_dask, data)):
            return moments(data, steps, views)
        from tqdm.auto import tqdm

        with tqdm(total=data[0].shape[0], unit="row", unit_scale=True) as bar:
            return moments(data, steps, views, bar)

    def _solve(
        self, views: list[Expansion], found: Moments, forms: Forms, **fields: Any
    ) -> Components:
        grams = [view.gram() for view in views]
        C, D = (form.matrix(found, grams) for form in forms)
        return hecgd_components(C, D, self.be, self.n_components, rng=0, verbose=False, **fields)

    def _keep(self, views: list[Expansion], found: Moments, solution: Components) -> None:
        # The views share one unit of variance, so give each about one.
        W, self.views_ = solution.W * np.sqrt(len(views)), []
        means = [mean for _, mean in by_view(views, found.mean)]
        for (view, part), mean in zip(by_view(views, W), means, strict=True):
            weights = part if view.weights is None else view.weights @ part
            used = weights.any(axis=1)
            self.views_.append(view.keep(used)._replace(weights=weights[used], offset=mean @ part))
        self.costs_, self._n_features_out = solution.costs, self.n_components
        self.n_support_ = sum(len(view.indices) for view in self.views_)


def by_view(views: Sequence[Expansion], rows: Array) -> Iterator[tuple[Expansion, Array]]:
    """Split what has a row for each feature of the views."""
    edges = np.cumsum([len(view.offset) for view in views])[:-1]
    return zip(views, np.split(rows, edges), strict=True)


class SparseKernelPCA(SparseKernelModel):
    """Features of unit length in the kernel's space, with the most variance."""

    def fit(self, X: Any, y: Any = None) -> SparseKernelPCA:
        rows = self._fit([self._validate(X, reset=True)]).data[0]
        rows = rows[spaced(rows.shape[0], SUMMARY_ROWS)]
        # The map back is a regression on the features, and on RBFs of them at the points.
        features, view = project(rows, self.views_[0]), self.views_[0]
        self._width = np.sqrt(features.var(axis=0).sum()) or 1.0
        self._anchors = view(view.points[spaced(len(view.indices), ANCHORS)]) / self._width
        design = self._design(features)
        self._design_mean, self._mean = design.mean(axis=0), np.asarray(rows.mean(axis=0)).ravel()
        design -= self._design_mean
        gram = design.T @ design + BACK_RIDGE * len(design) * np.eye(design.shape[1])
        targets = rows if scipy.sparse.issparse(rows) else rows - self._mean
        self._back = np.linalg.solve(gram, design.T @ targets)
        return self

    def inverse_transform(self, features: Any) -> Array:
        """Return the inputs that such features typically come from, as for denoising."""
        check_is_fitted(self)
        features = check_array(features, dtype=np.float64, input_name="features")
        if features.shape[1] != self._n_features_out:
            raise ValueError(
                f"features needs {self._n_features_out} columns, not {features.shape[1]}"
            )
        return (self._design(features) - self._design_mean) @ self._back + self._mean

    def score(self, X: Any, y: Any = None) -> float:
        """Return the share of the variance in the kernel's space that the features hold.

        It is taken on up to 2,000 rows, evenly spaced. A smoother kernel tends to score higher.
        """
        check_is_fitted(self)
        X, view = self._validate(X, reset=False), self.views_[0]
        rows = read(X, spaced(X.shape[0], SUMMARY_ROWS))
        K = view.kernel(rows, rows)
        return float(view(rows).var(axis=0).sum() / (K.diagonal().mean() - K.mean() or 1))

    def _design(self, features: Array) -> Array:
        return np.c_[features / self._width, rbf(features / self._width, self._anchors)]

    def _forms(self, n_samples: int) -> Forms:
        return Form(length=1), Form(within=-1)


class RegularisedModel(SparseKernelModel):
    """Adds `alpha`, the weight of the features' squared length in the kernel's space."""

    def __init__(
        self,
        n_components: int = 2,
        *,
        max_support: int | str | None = "auto",
        be: float = 0.0,
        alpha: float = 1e-4,
        kernel: Any = "rbf",
        gamma: float | str = "scale",
        degree: float = 3,
        coef0: float = 1.0,
        move_points: bool = True,
        random_state: Any = 0,
        verbose: bool = False,
    ) -> None:
        shape = {"kernel": kernel, "gamma": gamma, "degree": degree, "coef0": coef0}
        fitting = {"move_points": move_points, "random_state": random_state, "verbose": verbose}
        super().__init__(n_components, max_support=max_support, be=be, **shape, **fitting)
        self.alpha = alpha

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
        X = self._validate(X, reset=True)
        self._fit([X, self._second_view(X, y)])
        return self

    def transform(self, X: Any, y: Any = None) -> Any:
        """Return the features of X, or a pair with those of y."""
        first = super().transform(X)
        if y is None:
            return first
        return first, self._project(self._second_view(first, y), self.views_[1])

    def score(self, X: Any, y: Any) -> float:
        """Return the mean correlation of the pairs of features."""
        U, V = (F - F.mean(axis=0) for F in map(np.asarray, self.transform(X, y)))
        lengths = np.linalg.norm(U, axis=0) * np.linalg.norm(V, axis=0)
        return float(((U * V).sum(axis=0) / np.where(lengths > 0, lengths, 1)).mean())

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags

    def _second_view(self, X: Any, y: Any) -> Any:
        if y is None:
            raise ValueError("SparseKernelCCA requires y to be passed, but the target y is None")
        y = y if is_dask(y) else check_array(y, ensure_2d=False, input_name="y", **CHECKS)
        check_consistent_length(X, y)
        return y if y.ndim == 2 else y[:, None]

    def _forms(self, n_samples: int) -> Forms:
        alpha, unbiased = self._alpha(), n_samples / (n_samples - 1)
        return Form((1 - alpha) * unbiased, length=alpha, ridge=RIDGE), Form(between=-unbiased)
