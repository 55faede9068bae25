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
"""The cost function of sparse second-order kernel methods, and its gradient.

This file stands alone. It also holds what hecgd.py shares with it: input coercion, one interface
to dense, sparse and matrix-free matrices, and the jit decorator. Only `errsokm` is public.

Please cite R. Vollgraf and K. Obermayer, "Sparse optimization for second order kernel methods",
IJCNN 2006, pages 145 to 152. This is an independent implementation, with none of their code.
"""

import math
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import numba
import numpy as np
import scipy.sparse
from numba.core.caching import FunctionCache
from numba.extending import register_jitable
from numpy.typing import NDArray
from scipy.sparse.linalg import LinearOperator

__version__ = "0.4.0"
__all__ = ["errsokm"]

type Array = NDArray[Any]
EPS = 2.0**-52  # The spacing of float64 numbers at 1.


def errsokm(w: Any, D: Any, be: Any) -> tuple[float, Array]:
    """Return the cost ``w'Dw + be * |w|_1^2 / |w|_2^2`` and its gradient.

    Parameters
    ----------
    w : array_like, shape (N,) or (N, 1)
        The weights, not all zero.
    D : array_like, sparse matrix or LinearOperator, shape (N, N)
        It need not be symmetric. An operator that is not needs ``rmatvec``.
    be : float
        Weight of the sparsity penalty, at least 0.

    Returns
    -------
    E : float
    G : ndarray, in the shape of `w`
        It takes the slope of ``|x|`` at 0 to be 0.
    """
    with np.errstate(all="ignore"):  # The caller's np.seterr must not change the outcome.
        w, shape = as_vector(w, "w")
        be = as_nonnegative(be, "be")
        G = np.empty(len(w))
        (Dw,) = as_matrix(D, "D", len(w)).times(w[None])
        E = cost_and_gradient(w, Dw, be, G)
    if not math.isfinite(E):  # Any bad entry ends up here, so good input pays for no search.
        require_finite(w, "w")
        if not w.any():
            raise ValueError("w is all zeros, where the penalty is undefined")
        raise ValueError("D holds NaN or Inf, or the cost overflows: clean or rescale D and w")
    return E, G.reshape(shape)


# ---- Input coercion -----------------------------------------------------------------------------


def as_array(value: Any, name: str) -> Array:
    """Return a dense array of real numbers in their own dtype. It may share memory with `value`."""
    if type(value) is not np.ndarray or value.dtype == object:
        if np.ma.is_masked(value):
            raise ValueError(f"{name} has masked entries: fill or remove them")
        try:
            value = np.asarray(value.todense() if hasattr(value, "todense") else value)
            if value.dtype == object:  # As from pandas' nullable types: infer the dtype afresh.
                value = np.array(value.tolist())
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name} is not a numeric array: {error}") from None
    require_real(value.dtype, name)
    return value


def as_real(value: Any, name: str) -> Array:
    return as_array(value, name).astype(np.float64, copy=False)


def as_vector(value: Any, name: str) -> tuple[Array, tuple[int, ...]]:
    """Return a flat copy of a row or column, and the shape that it had."""
    array = as_real(value, name)
    if array.ndim != 1 and (array.ndim > 2 or array.size not in (1, *array.shape)):
        raise ValueError(f"{name} must be a vector, not of shape {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} is empty")
    return array.flatten(), array.shape


def as_nonnegative(value: Any, name: str) -> float:
    if not isinstance(value, float):
        array = as_real(value, name)
        if array.size != 1:
            raise ValueError(f"{name} must be one number, not of shape {array.shape}")
        value = array.item()
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return float(value)


def as_matrix(value: Any, name: str, N: int | None = None) -> Matrix:
    """Wrap a square matrix, of size N if that is given. Its values are not checked yet."""
    kind: type[Dense | Sparse | Operator]
    if hasattr(value, "matvec") and hasattr(value, "shape"):
        kind = Operator
    elif scipy.sparse.issparse(value):
        kind = Sparse
    elif hasattr(value, "asformat") and value.ndim == 2 and value.fill_value == 0:
        kind = Sparse
        value = value.asformat("coo").to_scipy_sparse()  # From the package `sparse`.
    else:
        kind = Dense
        value = as_array(value, name)
        if value.size == 1:
            value = value.reshape(1, 1)
    shape = value.shape
    if len(shape) != 2 or shape[0] != shape[1] or not shape[0]:
        raise ValueError(f"{name} must be a square matrix, not of shape {shape}")
    if N is not None and shape[0] != N:
        raise ValueError(f"{name} has shape {shape}, but must be {N} x {N}: a row for each weight")
    return kind(value, name)


def require_real(dtype: np.dtype, name: str) -> None:
    if dtype.kind == "c":
        raise TypeError(f"{name} is complex: pass {name}.real if the imaginary part is rounding")
    if dtype.kind not in "fiub":
        hint = ": fill any missing values" if dtype.kind == "O" else ""
        raise TypeError(f"{name} must hold real numbers, not values of dtype {dtype}{hint}")


def spacing(dtype: np.dtype) -> float:
    """Return the relative spacing of a dtype's values, once they are held in float64."""
    return float(np.finfo(dtype).eps) if dtype.kind == "f" and dtype.itemsize < 8 else EPS


def require_finite(array: Array, name: str) -> None:
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or Inf: every entry must be finite")


# ---- Matrices -----------------------------------------------------------------------------------

_SYMMETRIC = 1e-13  # Relative asymmetry that rounding in the test itself can cause.
_THREADED = 2_500_000  # Entries in a matrix before a second thread repays its start.
_HALF_TRIANGLE = 0.7  # This share of the rows holds half of a lower triangle.
_SMALL_PRODUCT = 200  # Up to this size the matrix is in the cache, and one BLAS call is quickest.
_BLAS_VECTORS = 8  # Past this many vectors, arithmetic costs more than reading both triangles.
_DENSE_SUBMATRIX = 2048  # The largest submatrix that is made dense: 32 MB.
_BLOCK_ENTRIES = 1 << 21  # The most that an operator is handed at once: 16 MB.
_CACHED_ENTRIES = 1 << 16  # Stored rows are read so many at a time, which stay in the cache.
_SMALL_OPERATOR = 512  # Up to this size, an operator's diagonal is computed from products.
_NONLINEAR = 0.01  # No rounding takes an operator's products this far from being linear.
_ASYMMETRY_MARGIN = 16  # An operator's asymmetry is rounding within this many of its errors.
_NO_BOUNDS = np.empty(0)


def generic_vectors(count: int, N: int, seed: int = 0) -> Array:
    """Return reproducible rows that no structure is orthogonal to, with no entry near zero."""
    uniform = np.random.default_rng([seed, 2006]).random((count, N)) - 0.5
    return uniform + np.copysign(0.5, uniform)


class Matrix:
    """The symmetric part (A + A')/2 of a square matrix A, which is all that w'Aw depends on.

    Vectors are the rows of C-ordered float64 arrays. `diagonal` is exact only if `knows_diagonal`;
    otherwise it has the right magnitude. `asymmetry` is |A - A'| / |A|, once `scan` has run.
    """

    product_error = EPS  # The relative rounding in a product.
    asymmetry = math.inf
    knows_diagonal = True

    def __init__(self, name: str, N: int, dtype: np.dtype) -> None:
        self.name = name
        self.N = N
        self.spacing = spacing(dtype)  # The relative spacing of the values.
        self._known_radii: dict[tuple[int, int], Array] = {}

    @cached_property
    def diagonal(self) -> Array:
        raise NotImplementedError

    @property
    def is_symmetric(self) -> bool:
        """False until the asymmetry has been measured."""
        return self.asymmetry <= _SYMMETRIC

    @cached_property
    def exact_diagonal(self) -> Array:
        return self.diagonal

    def times(self, X: Array) -> Array:
        """Multiply each row of X."""
        raise NotImplementedError

    def scan(self, X: Array, weights: Array, bounds: Array = _NO_BOUNDS) -> tuple[Array, bool]:
        """Multiply, and in the same pass measure the asymmetry and refuse NaN and Inf.

        X[0] must be generic, and `weights` brings the rows of A to one scale. Also return
        whether an entry was seen that exceeds ``bounds[i] * bounds[j]`` in magnitude.
        """
        raise NotImplementedError

    def rows(self, index: Array | slice) -> Array:
        everything = np.arange(self.N)
        return self.block(everything[index], everything)

    def block(self, rows: Array, columns: Array) -> Array:
        raise NotImplementedError

    def radii(self, rows: Array, weights: Array, count: int) -> Array:
        """For each of those rows, sum its `count` largest weighted magnitudes off the diagonal.

        The other rows get 0. The answer is kept, so every call must give the same weights.
        """
        key = len(rows), count
        if key not in self._known_radii:
            self._known_radii[key] = self._radii(rows, weights, count)
        return self._known_radii[key]

    def _radii(self, rows: Array, weights: Array, count: int) -> Array:
        radii = np.zeros(self.N)
        diagonal = np.zeros(self.N)
        for index in np.array_split(rows, 1 + len(rows) // self.rows_at_a_time):
            block = self.rows(index)
            own = np.arange(len(index)), index
            diagonal[index] = block[own]
            block[own] = 0
            block *= weights
            radii[index] = _sums_of_largest(
                block.ravel(), np.arange(len(index) + 1) * self.N, count
            )
        if len(rows) == self.N:
            self.exact_diagonal = diagonal  # It would cost an operator as many products again.
        return radii

    @property
    def rows_at_a_time(self) -> int:
        return 2 + _CACHED_ENTRIES // self.N

    def restrict(self, index: Array) -> Matrix:
        """Return the principal submatrix, made dense only if it is small."""
        if len(index) <= _DENSE_SUBMATRIX:
            return Dense(self.block(index, index), self.name)

        def product(X: Array) -> Array:
            padded = np.zeros((X.size // len(index), self.N))
            padded[:, index] = X.T
            return self.times(padded)[:, index].T

        operator = LinearOperator((len(index),) * 2, product, matmat=product, dtype=float)
        operator.diagonal = lambda: self.diagonal[index]
        return Operator(operator, self.name)


class Dense(Matrix):
    def __init__(self, A: Array, name: str) -> None:
        super().__init__(name, len(A), A.dtype)
        A = A.astype(np.float64, copy=False)
        flags = A.flags
        if flags.f_contiguous:
            A = A.T  # It has the same symmetric part, so Fortran order needs no copy.
        self.A = A.view() if flags.forc and flags.aligned else A.copy()
        self.A.setflags(write=False)  # One array type, so one compilation.

    @cached_property
    def diagonal(self) -> Array:
        return self.A.diagonal().copy()

    def times(self, X: Array) -> Array:
        symmetric = self.is_symmetric
        if symmetric and self.N <= _SMALL_PRODUCT:
            return X @ self.A
        if symmetric and 2 * np.count_nonzero(X) < X.size:
            Y = np.zeros(X.shape)
            _add_rows(self.A, X, Y)
            return Y
        if symmetric and len(X) > _BLAS_VECTORS:
            return X @ self.A
        (Y, _), _ = self._sweep(X, symmetric, _NO_BOUNDS)
        return Y

    def scan(self, X: Array, weights: Array, bounds: Array = _NO_BOUNDS) -> tuple[Array, bool]:
        (Y, skew), exceeded = self._sweep(X, False, bounds)
        require_finite(Y, self.name)
        self.asymmetry = _relative(skew[0] * weights, Y[0] * weights)
        return Y, exceeded

    def rows(self, index: Array | slice) -> Array:
        if self.is_symmetric:
            return self.A[index]
        return (self.A[index] + self.A.T[index]) / 2

    def block(self, rows: Array, columns: Array) -> Array:
        block = np.empty((len(rows), len(columns)))
        _gather(self.A, rows, columns, self.is_symmetric, block)
        return block

    def _sweep(self, X: Array, triangle: bool, bounds: Array) -> tuple[Array, bool]:
        """Run `_sweep_rows` over all rows, on two threads if there is enough to read."""
        N = self.N
        out = np.zeros((2, *X.shape))
        if N * N < _THREADED:
            return out, _sweep_rows(self.A, X, out, 0, N, triangle, bounds)
        split = int(N * (_HALF_TRIANGLE if triangle else 0.5))
        top = np.zeros(out.shape)
        exceeded = []

        def sweep(out: Array, first: int, stop: int) -> None:
            exceeded.append(_sweep_rows(self.A, X, out, first, stop, triangle, bounds))

        # A thread that ends with the call is safe under fork and under callers' threads.
        thread = threading.Thread(target=sweep, args=(top, 0, split))
        thread.start()
        sweep(out, split, N)
        thread.join()
        return out + top, any(exceeded)


class Sparse(Matrix):
    def __init__(self, A: scipy.sparse.sparray, name: str) -> None:
        super().__init__(name, A.shape[0], A.dtype)
        require_real(A.dtype, name)
        if A.format not in ("csr", "csc") or A.dtype != np.float64 or not A.has_canonical_format:
            A = A.copy().astype(np.float64).tocsr()  # SciPy tidies in place, so copy first.
            A.sum_duplicates()
        self.A = A.T if A.format == "csc" else A

    @cached_property
    def diagonal(self) -> Array:
        return self.A.diagonal()

    def times(self, X: Array) -> Array:
        Y = np.array([self.A @ x for x in X])
        return Y if self.is_symmetric else (Y + (self.A.T @ X.T).T) / 2

    def scan(self, X: Array, weights: Array, bounds: Array = _NO_BOUNDS) -> tuple[Array, bool]:
        require_finite(self.A.data, self.name)
        generic = X[0]
        product = self.A @ generic
        skew = (product - self.A.T @ generic) / 2
        self.asymmetry = _relative(skew * weights, product * weights)
        if not len(bounds):
            return self.times(X), False
        limits = np.repeat(bounds, np.diff(self.A.indptr)) * bounds[self.A.indices]
        return self.times(X), bool((np.abs(self.A.data) > limits).any())

    def block(self, rows: Array, columns: Array) -> Array:
        block = self.A[rows][:, columns].toarray()
        if self.is_symmetric:
            return block
        return (block + self.A[columns][:, rows].toarray().T) / 2

    def symmetric_part(self) -> scipy.sparse.csr_array:
        return scipy.sparse.csr_array(self.A if self.is_symmetric else (self.A + self.A.T) / 2)

    def _radii(self, rows: Array, weights: Array, count: int) -> Array:
        A = self.symmetric_part()
        is_off_diagonal = A.indices != np.repeat(np.arange(self.N), np.diff(A.indptr))
        entries = np.where(is_off_diagonal, A.data * weights[A.indices], 0)
        return _sums_of_largest(entries, A.indptr.astype(np.intp), count)

    def restrict(self, index: Array) -> Matrix:
        return Sparse(self.A[index][:, index], self.name)


class Operator(Matrix):
    """Anything with `shape` and `matvec`. Four generic products show how it behaves."""

    def __init__(self, A: Any, name: str) -> None:
        super().__init__(name, int(A.shape[0]), np.dtype(getattr(A, "dtype", float)))
        self.A = A
        self.given_diagonal = getattr(A, "diagonal", None)
        self.knows_diagonal = self.given_diagonal is not None or self.N <= _SMALL_OPERATOR
        self.takes_blocks = hasattr(A, "matmat")
        X = generic_vectors(3, self.N)
        (summed,) = self._apply(X.sum(axis=0, keepdims=True))

        def products() -> tuple[Array, float]:
            Y = self._apply(X)
            return Y, _relative(Y.sum(axis=0) - summed, Y)

        nonlinearity = math.inf
        # SciPy's default matmat fails on a matvec that wants flat vectors, or reuses its output.
        with suppress(ValueError):
            Y, nonlinearity = products()
        if not nonlinearity < _NONLINEAR:
            self.takes_blocks = False
            Y, nonlinearity = products()
        if not nonlinearity < _NONLINEAR:
            raise ValueError(f"{name} is an operator that is not linear: A(x + y) is not Ax + Ay")

        self.product_error = max(nonlinearity, EPS)
        self.row_length = float(np.linalg.norm(Y) / np.linalg.norm(X))
        forms = X @ Y.T  # x'Ay - y'Ax shows the asymmetry, with no need of rmatvec.
        self.asymmetry = _relative(forms - forms.T, float(np.linalg.norm(Y)))

    @property
    def is_symmetric(self) -> bool:
        return self.asymmetry <= max(_SYMMETRIC, _ASYMMETRY_MARGIN * self.product_error)

    @cached_property
    def diagonal(self) -> Array:
        return self.exact_diagonal if self.knows_diagonal else np.full(self.N, self.row_length)

    @cached_property
    def exact_diagonal(self) -> Array:
        given = self.given_diagonal
        if given is None:
            groups = np.array_split(np.arange(self.N), 1 + self.N // self.rows_at_a_time)
            return np.concatenate([self.block(group, group).diagonal().copy() for group in groups])
        diagonal, _ = as_vector(given() if callable(given) else given, f"{self.name}.diagonal")
        if len(diagonal) != self.N:
            raise ValueError(f"{self.name}.diagonal must give {self.N} numbers")
        return diagonal

    def times(self, X: Array) -> Array:
        Y = self._apply(X)
        if self.is_symmetric:
            return Y
        with suppress(NotImplementedError):  # So a LinearOperator says that it has no rmatvec.
            if hasattr(self.A, "rmatvec"):
                return (Y + [self._call(self.A.rmatvec, x) for x in X]) / 2
        if self.asymmetry > _ASYMMETRY_MARGIN * spacing(np.dtype(np.float32)):
            raise ValueError(
                f"{self.name} is an operator that is not symmetric and has no rmatvec. C must be "
                "symmetric and positive semidefinite. D needs rmatvec unless it is symmetric"
            )
        return Y

    def scan(self, X: Array, weights: Array, bounds: Array = _NO_BOUNDS) -> tuple[Array, bool]:
        return self.times(X), False

    def block(self, rows: Array, columns: Array) -> Array:
        block = np.empty((len(rows), len(columns)))
        step = self.rows_at_a_time
        for first in range(0, len(rows), step):
            block[first : first + step] = self.rows(rows[first : first + step])[:, columns]
        return block

    def rows(self, index: Array | slice) -> Array:
        index = np.arange(self.N)[index]
        units = np.zeros((len(index), self.N))
        units[np.arange(len(index)), index] = 1
        return self.times(units)

    @property
    def rows_at_a_time(self) -> int:
        return 2 + _BLOCK_ENTRIES // self.N

    def _apply(self, X: Array) -> Array:
        if len(X) > 1 and self.takes_blocks:
            return self._call(self.A.matmat, X.T).T
        return np.array([self._call(self.A.matvec, x) for x in X])

    def _call(self, product: Callable[[Array], Any], X: Array) -> Array:
        # Copies both ways, since an operator may overwrite its input or reuse its output.
        # In Fortran's order, the columns need no further copy to become rows.
        Y = np.array(as_real(product(X.copy()), self.name), order="F")
        if Y.squeeze().shape != X.squeeze().shape:
            raise ValueError(f"{self.name} returned shape {Y.shape} for shape {X.shape}")
        require_finite(Y, self.name)
        return Y.reshape(X.shape)


def _sums_of_largest(entries: Array, bounds: Array, count: int) -> Array:
    sums = np.empty(len(bounds) - 1)
    _sum_largest(entries, bounds, np.empty(count), sums)
    return sums


def _relative(part: Array, whole: Array | float) -> float:
    """Return the part's largest magnitude as a share of the whole's, up to 1."""
    largest = np.abs(part).max()
    return float(largest / max(largest, np.abs(whole).max())) if largest else 0.0


# ---- Kernels ------------------------------------------------------------------------------------


# These two fastmath flags let sums vectorise, and still let NaN and Inf through. Nothing calls the
# C wrapper, and it takes time to compile.
_JIT_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "fastmath": {"reassoc", "contract"},
    "error_model": "numpy",
    "no_cfunc_wrapper": True,
}

# For what only kernels need compiled. It saves the wrapper through which Python would call it.
inner = register_jitable(**_JIT_OPTIONS)


class _OptionalCache(FunctionCache):
    """numba's own cache fails the call over a damaged file or a full disk."""

    def load_overload(self, *arguments: object) -> object:
        return self._attempt(super().load_overload, *arguments)

    def save_overload(self, *arguments: object) -> None:
        self._attempt(super().save_overload, *arguments)

    def _attempt(self, action: Callable[..., object], *arguments: object) -> object:
        try:
            return action(*arguments)
        except Exception:  # Unpickling can raise anything.
            with suppress(OSError):  # The index may be damaged, or name stale machine code.
                self.flush()
            return None


def jit[Function: Callable[..., object]](function: Function) -> Function:
    """Compile on first use, and cache on disk where that is possible.

    A kernel that Python calls returns plain scalars only, because numba mishandles Ctrl-C while it
    boxes anything else. It never calls a kernel in another file, because the cache would miss
    edits to that file. It must also run as plain Python, for NUMBA_DISABLE_JIT.
    """
    # A cache entry names its module, so each import name needs its own cache files.
    function.__qualname__ = f"{function.__module__}.{function.__name__}"
    kernel: Any = numba.njit(**_JIT_OPTIONS)(function)
    with suppress(Exception):  # There is no folder to cache in, or numba misreads the path.
        kernel._cache = _OptionalCache(function)
    return kernel


@jit
def cost_and_gradient(w: Array, Dw: Array, be: float, G: Array) -> float:
    """Return the cost and fill G, given the product of w with the symmetric part of D."""
    l1 = l2 = quadratic = 0.0
    for i in range(len(w)):
        l1 += abs(w[i])
        l2 += w[i] * w[i]
        quadratic += w[i] * Dw[i]
    ratio = l1 / l2
    for i in range(len(w)):
        G[i] = 2 * (Dw[i] + be * ratio * (np.sign(w[i]) - ratio * w[i]))
    return quadratic + be * ratio * l1


@jit
def _gather(A: Array, rows: Array, columns: Array, symmetric: bool, block: Array) -> None:
    for a in range(len(rows)):
        for b in range(len(columns)):
            i = rows[a]
            j = columns[b]
            block[a, b] = A[i, j] if symmetric else (A[i, j] + A[j, i]) / 2


@jit
def _sum_largest(entries: Array, bounds: Array, largest: Array, sums: Array) -> None:
    """Sum the largest magnitudes between each two bounds. `largest` holds them, ascending."""
    for row in range(len(sums)):
        for place in range(len(largest)):
            largest[place] = 0.0
        for entry in entries[bounds[row] : bounds[row + 1]]:
            size = abs(entry)
            if size > largest[0]:
                place = 0
                while place + 1 < len(largest) and largest[place + 1] < size:
                    largest[place] = largest[place + 1]
                    place += 1
                largest[place] = size
        sums[row] = 0.0
        for size in largest:
            sums[row] += size


@jit
def _add_rows(A: Array, X: Array, Y: Array) -> None:
    """Add X @ A to Y, reading only the rows of A that have a non-zero weight."""
    for i in range(len(A)):
        for v in range(len(X)):
            weight = X[v, i]
            if weight != 0:
                for j in range(len(A)):
                    Y[v, j] += weight * A[i, j]


@jit
def _sweep_rows(
    A: Array, X: Array, out: Array, first: int, stop: int, triangle: bool, bounds: Array
) -> bool:
    """Read rows first:stop of A once, and fill zeroed `out` with their share of two products.

    Those are X @ (A + A')/2 and X @ (A' - A)/2. With `triangle`, A is symmetric, only its lower
    half is read, and the second is scratch. Return whether any `bounds` were exceeded.
    """
    N = len(A)
    by_rows = out[0]
    by_columns = out[1]
    exceeded = 0
    for i0 in range(first, stop, 4):
        # Four rows share each load and store. Rows past the end repeat row i0 with no weight.
        end = min(i0 + 4, stop)
        i1 = i0 + 1 if i0 + 1 < end else i0
        i2 = i0 + 2 if i0 + 2 < end else i0
        i3 = i0 + 3 if i0 + 3 < end else i0
        for v in range(len(X)):
            x0 = X[v, i0]
            x1 = X[v, i1] if i1 > i0 else 0.0
            x2 = X[v, i2] if i2 > i0 else 0.0
            x3 = X[v, i3] if i3 > i0 else 0.0
            y0 = y1 = y2 = y3 = 0.0
            for j in range(i0 if triangle else N):
                a0, a1, a2, a3 = A[i0, j], A[i1, j], A[i2, j], A[i3, j]
                x = X[v, j]
                y0 += a0 * x
                y1 += a1 * x
                y2 += a2 * x
                y3 += a3 * x
                by_columns[v, j] += a0 * x0 + a1 * x1 + a2 * x2 + a3 * x3
            if triangle:
                for j in range(i0, end):  # The square on the diagonal.
                    by_columns[v, j] += (
                        A[i0, j] * x0 + A[i1, j] * x1 + A[i2, j] * x2 + A[i3, j] * x3
                    )
            by_rows[v, i3] = y3
            by_rows[v, i2] = y2
            by_rows[v, i1] = y1
            by_rows[v, i0] = y0
        if len(bounds):
            for i in range(i0, end):
                for j in range(i):  # A count vectorises, where a return would not.
                    exceeded += 1 if abs(A[i, j]) > bounds[i] * bounds[j] else 0

    for v in range(len(X)):
        for j in range(N):
            left = by_rows[v, j]
            right = by_columns[v, j]
            by_rows[v, j] = left + right if triangle else (left + right) / 2
            by_columns[v, j] = (left - right) / 2
    return exceeded > 0
