"""scikit-learn estimators for sparse kernel PCA, SFA and CCA. Copy this file and adapt it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from hecgd import hecgd_components

Array = NDArray[np.float64]


class Expansion(NamedTuple):
    """A fitted view. It maps x to ``kernel(x, points) @ weights - offset``."""

    indices: NDArray[np.intp]  # Where the points stood in the training data.
    points: Array
    weights: Array
    offset: Array
    gamma: float


class NegativeCovariance(LinearOperator):
    """D = -A'A/N for A = K - means, never formed. K is an array or an operator."""

    def __init__(self, K: Any, means: Array, mean_squares: Array) -> None:
        super().__init__(np.float64, K.shape)
        self.K, self.means, self.variances = K, means, mean_squares - means**2

    def _matmat(self, X: Array) -> Array:
        # K is symmetric, so a few of its rows are enough for a sparse X.
        used = np.flatnonzero(X.any(axis=1))
        sparse = isinstance(self.K, np.ndarray) and 8 * len(used) < len(X)
        centred = (self.K[used].T @ X[used] if sparse else self.K @ X) - self.means @ X
        return -(self.K @ centred) / len(X)  # K' and A' agree on columns that sum to zero.

    def diagonal(self) -> Array:
        return -self.variances


class SparseKernelModel(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """What the three methods share. They centre the outputs, so that the basis can stay sparse.

    Parameters
    ----------
    n_components : int
    max_support : int or None
        The most training points that the fitted model keeps. None sets no limit.
    be : float
        Weight of the sparsity penalty.
    kernel : str or callable
        A metric of ``sklearn.metrics.pairwise_kernels`` that is positive semidefinite.
    gamma : float or "scale"
        "scale" is ``1 / (n_features * X.var())``, for each view.
    degree, coef0 : float
        For the polynomial kernel.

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
        max_support: int | None = 50,
        be: float = 0.0,
        kernel: Any = "rbf",
        gamma: float | str = "scale",
        degree: float = 3,
        coef0: float = 1.0,
    ) -> None:
        self.n_components = n_components
        self.max_support = max_support
        self.be = be
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0

    def transform(self, X: Any) -> Array:
        check_is_fitted(self)
        return self._project(validate_data(self, X, dtype=np.float64, reset=False), self.views_[0])

    def _pencil(self, *kernels: Array, **context: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def _fit(self, views: list[Array], **context: Any) -> SparseKernelModel:
        if self.kernel == "precomputed":
            raise ValueError("kernel='precomputed' keeps no points: call hecgd_components instead")
        gammas = [
            1 / (X.shape[1] * X.var() or 1) if self.gamma == "scale" else self.gamma for X in views
        ]
        kernels = [self._kernel(X, X, gamma) for X, gamma in zip(views, gammas, strict=True)]
        C, D = self._pencil(*kernels, **context)
        found = hecgd_components(
            C, D, self.be, self.n_components, max_support=self.max_support, rng=0, verbose=False
        )
        # The views share one unit of variance, so give each about one.
        parts = np.split(found.W * np.sqrt(len(views)), len(views))
        self.views_ = []
        for X, K, gamma, W in zip(views, kernels, gammas, parts, strict=True):
            used = np.flatnonzero(W.any(axis=1))
            offset = K[used].mean(axis=1) @ W[used]
            self.views_.append(Expansion(used, X[used], W[used], offset, gamma))
        self.costs_, self.n_support_ = found.costs, len(found.support)
        self._n_features_out = self.n_components
        return self

    def _project(self, X: Array, view: Expansion) -> Array:
        if not len(view.points):  # A large be can empty one view of CCA.
            return np.zeros((len(X), len(view.offset)))
        return self._kernel(X, view.points, view.gamma) @ view.weights - view.offset

    def _kernel(self, X: Array, Y: Array, gamma: Any) -> Array:
        if callable(self.kernel):
            return pairwise_kernels(X, Y, metric=self.kernel)
        shape = {"gamma": gamma, "degree": self.degree, "coef0": self.coef0}
        return pairwise_kernels(X, Y, metric=self.kernel, filter_params=True, **shape)


class SparseKernelPCA(SparseKernelModel):
    """Features of unit length in the kernel's space, with the most variance."""

    def fit(self, X: Any, y: Any = None) -> SparseKernelModel:
        return self._fit([validate_data(self, X, dtype=np.float64, ensure_min_samples=2)])

    def _pencil(self, K: Array) -> tuple[Any, Any]:
        return K, NegativeCovariance(K, K.mean(axis=0), np.einsum("ij,ij->i", K, K) / len(K))


class RegularisedModel(SparseKernelModel):
    """Adds `alpha`, the weight of the features' squared length in the kernel's space."""

    def __init__(
        self,
        n_components: int = 2,
        *,
        max_support: int | None = 50,
        be: float = 0.0,
        alpha: float = 1e-4,
        kernel: Any = "rbf",
        gamma: float | str = "scale",
        degree: float = 3,
        coef0: float = 1.0,
    ) -> None:
        shape = {"kernel": kernel, "gamma": gamma, "degree": degree, "coef0": coef0}
        super().__init__(n_components, max_support=max_support, be=be, **shape)
        self.alpha = alpha

    def _covariance(self, K: Array, degrees: int) -> tuple[Array, Array, float]:
        """Return the centred kernel, its covariance, and a ridge that is clear of rounding."""
        if not 0 <= self.alpha <= 1:
            raise ValueError(f"alpha must be between 0 and 1, not {self.alpha}")
        A = K - K.mean(axis=0)
        covariance = A.T @ A / degrees
        return A, covariance, 1e-12 * np.trace(covariance)


class SparseKernelSFA(RegularisedModel):
    """Uncorrelated features of unit variance that change least from each row of X to the next."""

    def fit(self, X: Any, y: Any = None, groups: Any = None) -> SparseKernelModel:
        """`groups` labels each row with its sequence. No difference spans two sequences."""
        X = validate_data(self, X, dtype=np.float64, ensure_min_samples=2)
        groups = np.zeros(len(X)) if groups is None else column_or_1d(groups)
        check_consistent_length(X, groups)
        if not (steps := groups[1:] == groups[:-1]).any():
            raise ValueError("groups leaves no two consecutive rows in one sequence")
        return self._fit([X], steps=steps)

    def _pencil(self, K: Array, steps: Array) -> tuple[Any, Any]:
        _, C, ridge = self._covariance(K, len(K))
        dK = np.diff(K, axis=0)[steps]
        D = dK.T @ dK / len(dK) + self.alpha * K
        # The larger ridge is on D, or the slowest feature would be a null vector.
        C.flat[:: len(K) + 1] += ridge
        D.flat[:: len(K) + 1] += 100 * ridge
        return C, D


class SparseKernelCCA(RegularisedModel):
    """Pairs of features, of X and of y, that correlate most. `max_support` counts both views.

    With ``alpha=0`` even unrelated views correlate perfectly on the training data.
    """

    def fit(self, X: Any, y: Any) -> SparseKernelModel:
        checks = {"dtype": np.float64, "ensure_min_samples": 2}
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **checks)
        return self._fit([X, self._second_view(y)])

    def transform(self, X: Any, y: Any = None) -> Any:
        """Return the features of X, or a pair with those of y."""
        first = super().transform(X)
        return first if y is None else (first, self._project(self._second_view(y), self.views_[1]))

    def _second_view(self, y: Any) -> Array:
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        return y.reshape(len(y), -1)

    def _pencil(self, *kernels: Array) -> tuple[Any, Any]:
        N, blocks, centred = len(kernels[0]), [], []
        for K in kernels:
            A, covariance, ridge = self._covariance(K, N - 1)
            blocks.append((1 - self.alpha) * covariance + self.alpha * K + ridge * np.eye(N))
            centred.append(A)
        D = np.zeros((2 * N, 2 * N))
        D[:N, N:] = centred[0].T @ centred[1] / (1 - N)
        D[N:, :N] = D[:N, N:].T
        return scipy.linalg.block_diag(*blocks), D

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        return tags
