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
"""Hyper-Ellipsoidal Conjugate Gradient Descent, for sparse kernel PCA, SFA and CCA.

Minimises ``w'Dw + be * |w|_1^2 / |w|_2^2`` subject to ``w'Cw = 1`` and ``w'CW = 0``. To vendor it,
copy this file and errsokm.py into one folder. Each section uses only the sections below it:

 1. Public interface
 2. "classic": the usage page's conjugate gradients
 3. Several components
 4. Choosing points: the search among supports
 5. Choosing points: the moves
 6. A user's cost: limited-memory BFGS
 7. be > 0: the search among local minima
 8. be > 0: the active-set Newton descent
 9. be = 0: Davidson's method
10. The check and the record of a run
11. The admissible set
12. The scaled problem and its precision
13. Linear algebra
14. Options and input

Please cite R. Vollgraf and K. Obermayer, "Sparse optimization for second order kernel methods",
IJCNN 2006, pages 145 to 152. This is an independent implementation, with none of their code.
"""

import difflib
import enum
import itertools
import math
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import scipy.sparse
from numpy.linalg import norm
from numpy.typing import NDArray
from scipy.linalg import blas, lapack
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

if __package__ and not TYPE_CHECKING:  # mypy cannot check a relative import in a flat copy.
    from . import errsokm as base
else:
    import errsokm as base  # type: ignore[import-not-found, unused-ignore]

__version__ = "0.4.0"
__all__ = ["Components", "ConvergenceWarning", "Result", "hecgd", "hecgd_components"]

type Array = NDArray[Any]
type _Cost = Callable[[Array], tuple[float, Array]]  # A user's cost and gradient, at some weights.
type _Solver = Callable[[Array], Array]  # It solves a linear system for each row.

_UNSET = sentinel("_UNSET")  # A keyword that leaves its field to `opt`, or to the default.


# ---- 1. Public interface ------------------------------------------------------------------------


class ConvergenceWarning(RuntimeWarning):
    """The default method stopped short of a stationary point."""


@dataclass(frozen=True, eq=False)
class Result:
    """What `hecgd` returns. It unpacks to ``w, elg, plg``."""

    w: Array  #: The last point, in the shape of the start.
    elg: Array  #: The cost at the admissible start and at each accepted point.
    plg: Array  #: Those points, one in each column.
    converged: bool
    message: str  #: Why the run stopped.
    optimality: float  #: The relative distance of `w` from stationarity.

    def __iter__(self) -> Iterator[Array]:
        return iter((self.w, self.elg, self.plg))

    def __getitem__(self, index: Any) -> Any:
        return tuple(self)[index]

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise TypeError("hecgd returns (w, elg, plg): write hecgd(...).w for the weights alone")

    def __repr__(self) -> str:
        return (
            f"Result(cost={self.elg[-1]:.6g}, nonzeros={np.count_nonzero(self.w)}/{self.w.size}, "
            f"converged={self.converged}, optimality={self.optimality:.1e})"
        )


@dataclass(frozen=True, eq=False)
class Components:
    """What `hecgd_components` returns."""

    W: Array  #: One component in each column, with W'CW = I.
    costs: Array  #: The cost of each.
    support: Array  #: The indices that any component uses, ascending.
    converged: bool  #: Whether every component did.

    def __repr__(self) -> str:
        return (
            f"Components(n_components={len(self.costs)}, cost={self.costs.sum():.6g}, "
            f"support={len(self.support)}/{len(self.W)}, converged={self.converged})"
        )


def hecgd(
    w: Any,
    C: Any,
    D: Any,
    be: Any,
    W: Any = None,
    opt: Any = None,
    *,
    method: Any = _UNSET,
    effort: Any = _UNSET,
    Nit: Any = _UNSET,
    Nit_inner: Any = _UNSET,
    Nit_restart: Any = _UNSET,
    reduction: Any = _UNSET,
    tol: Any = _UNSET,
    verbose: Any = _UNSET,
    symmetry: Any = _UNSET,
    errfun: Any = _UNSET,
    **misspelt: Any,
) -> Result:
    """Minimise ``w'Dw + be * |w|_1^2 / |w|_2^2`` subject to ``w'Cw = 1`` and ``w'CW = 0``.

    Parameters
    ----------
    w : array_like, shape (N,) or (N, 1)
        The start. It need not meet the constraints. With the built-in cost, "auto" descends from
        it if at least half of it is zeros. Otherwise it usually sets only the sign.
    C, D : array_like, sparse matrix or linear operator, shape (N, N)
        C is symmetric and positive semidefinite. D is arbitrary.
    be : float
        Weight of the sparsity penalty, at least 0.
    W : array_like, shape (N,) or (N, M), optional
        The result is C-orthogonal to these columns, which need not be independent.
    opt : dict, or a struct from ``scipy.io.loadmat``, optional
        Any of the fields below. A keyword overrides the field of the same name.
    method : {"auto", "classic"}, default "auto"
        "auto" runs until the point is stationary, and gives exact zeros. "classic" is the
        conjugate-gradient iteration of the MATLAB code, which stops when changes are small.
    effort : float, default 1
        Scales the search under "auto". Above 1, it also leans from few non-zeros to a low cost.
        0 means a single descent, or with a limit on the points, forward selection alone.
    Nit : int, default 100
        The most iterations.
    Nit_inner : int, default 500
        The most line-search evaluations, steps or products in one iteration.
    Nit_restart : int, default 0
        "classic" resets its direction after this many iterations. 0 means never.
    reduction : bool, default False
        Drop for good each weight that falls below ``tol[2]`` in magnitude. With ``be > 0``, "auto"
        also drops the weights that do not pay for themselves.
    tol : three floats, default (1e-4, 1e-4, 1e-3)
        "classic" stops when w changes by less than ``tol[0]`` and the cost by less than
        ``tol[1]``. Under "auto", values below the default ask for more accuracy in proportion.
    verbose : bool, default True
        Print each iteration and a closing line.
    symmetry : bool, default True
        The cost is even, so the line search covers half of the ellipse.
    errfun : callable, default errsokm
        ``errfun(w, D, be)`` returns the cost and its gradient. It receives D and be untouched.

    Returns
    -------
    Result
        Unpacks to ``w, elg, plg``, and has `converged`, `message` and `optimality`.

    Warns
    -----
    ConvergenceWarning
        If "auto" reaches a limit, stalls or finds no minimum. The point is still admissible.
    """
    keywords = dict(
        method=method,
        effort=effort,
        Nit=Nit,
        Nit_inner=Nit_inner,
        Nit_restart=Nit_restart,
        reduction=reduction,
        tol=tol,
        verbose=verbose,
        symmetry=symmetry,
        errfun=errfun,
        **misspelt,
    )
    with np.errstate(all="ignore"):  # The caller's np.seterr must not change the outcome.
        options = _read_options(opt, keywords)
        start, shape = _read_start(w)
        W = _read_constraints(W, len(start))
        problem, starts = _read_problem(C, D, be, options.errfun, shape, start[None])

        def solve(problem: _Problem) -> _Log:
            return _solve(_constrain(problem, W), starts[0], options)

        log = _at_its_precision(solve, problem)
    _report("hecgd", log, options)
    return Result(
        w=log.w.reshape(shape),
        elg=np.array(log.costs),
        plg=np.array(log.points).T,
        converged=log.converged,
        message=log.message,
        optimality=log.optimality,
    )


def hecgd_components(
    C: Any,
    D: Any,
    be: Any,
    n_components: Any,
    opt: Any = None,
    *,
    W: Any = None,
    max_nonzero: Any = None,
    max_support: Any = None,
    max_loss: Any = None,
    rng: Any = None,
    method: Any = _UNSET,
    effort: Any = _UNSET,
    Nit: Any = _UNSET,
    Nit_inner: Any = _UNSET,
    Nit_restart: Any = _UNSET,
    reduction: Any = _UNSET,
    tol: Any = _UNSET,
    verbose: Any = _UNSET,
    symmetry: Any = _UNSET,
    errfun: Any = _UNSET,
    **misspelt: Any,
) -> Components:
    """Find several components, each C-orthogonal to those before it.

    Parameters
    ----------
    C, D, be, opt, and the fields from `method` on
        As for `hecgd`. `verbose` prints one line for each component.
    n_components : int
        At most the rank of C.
    W : array_like, shape (N,) or (N, M), optional
        Components already found. The new ones are C-orthogonal to these, and only they are
        returned.
    max_nonzero : int, or one for each component, optional
        Each component uses at most this many points, chosen for its own cost.
    max_support : int, optional
        The new components together use at most this many points, chosen for the sum of their
        costs. With ``be = 0``, they are the exact solution on those points.
    max_loss : float, optional
        Use the fewest shared points whose summed cost is within this share of the dense one.
        It needs ``be = 0``, and goes with neither of the other two limits.
    rng : int or Generator, optional
        Draws the starts, through ``numpy.random.default_rng``. Without it, the seed is 0.

    Returns
    -------
    Components
        With the attributes `W`, `costs`, `support` and `converged`.
    """
    keywords = dict(
        method=method,
        effort=effort,
        Nit=Nit,
        Nit_inner=Nit_inner,
        Nit_restart=Nit_restart,
        reduction=reduction,
        tol=tol,
        verbose=verbose,
        symmetry=symmetry,
        errfun=errfun,
        **misspelt,
    )
    with np.errstate(all="ignore"):
        options = _read_options(opt, keywords)
        matrix = base.as_matrix(C, "C")
        N = matrix.N
        count = _read_count(n_components, "n_components", 1)
        if count > N:
            raise ValueError(f"n_components is {count}, but the rank of C is at most {N}")
        limits = _read_limits(max_nonzero, max_support, max_loss, count, N)
        W = _read_constraints(W, N)
        starts = np.random.default_rng(0 if rng is None else rng).standard_normal((count, N))
        problem, _ = _read_problem(matrix, D, be, options.errfun, (N,), np.empty((0, N)))
        _refuse_conflicts(limits, problem.be, options)
        deflation = _Deflation(_solve, replace(options, verbose=False), limits.max_nonzero)

        def solve(problem: _Problem) -> list[_Log]:
            ellipsoid = _constrain(problem, W)
            if limits.max_loss is not None:
                return deflation.within_a_loss(ellipsoid, starts, limits.max_loss)
            if limits.max_support and limits.max_support < N:
                return deflation.on_few_points(ellipsoid, starts, limits.max_support, "max_support")
            return deflation.freely(ellipsoid, starts)

        logs = _at_its_precision(solve, problem)
    for number, log in enumerate(logs, 1):
        _report(f"hecgd component {number} of {count}", log, options)
    components = np.array([log.w for log in logs]).T
    return Components(
        W=components,
        costs=np.array([log.cost for log in logs]),
        support=np.flatnonzero(components.any(axis=1)),
        converged=all(log.converged for log in logs),
    )


def _report(title: str, log: _Log, options: _Options) -> None:
    if options.verbose:
        print(f"{title}: {log.summary()}. {log.message}", flush=True)
    if options.method == "auto" and not log.converged:
        warnings.warn(f"{title}: {log.message}", ConvergenceWarning, stacklevel=3)


def _solve(ellipsoid: _Ellipsoid, given: _Point, options: _Options) -> _Log:
    """Find one component. The `given` start need not be admissible."""
    problem = ellipsoid.problem
    start = ellipsoid.enter(given)
    if options.method == "classic":
        log = _minimise_classic(ellipsoid, start, options)
    elif problem.be:
        log = _minimise_sparse(ellipsoid, start, given.y, options)
    else:
        minimise = _minimise_quasi_newton if problem.cost else _minimise_davidson
        log = minimise(ellipsoid, start, options)
        if options.reduction:
            _reduce_and_resolve(ellipsoid, options, log)
    if options.reduction and log.converged and _has_small(log.w, options.tol.reduction):
        log.close(_Stop.SMALL_WEIGHTS, log.optimality)
    return log


def _reduce_and_resolve(ellipsoid: _Ellipsoid, options: _Options, log: _Log) -> None:
    """Drop the small weights and solve again on the others, until none is small."""
    while reduced := ellipsoid.reduce(log.w, log.w != 0, options.tol.reduction):
        iterations_left = options.Nit - len(log.costs)
        if iterations_left < 1:
            log.close(_Stop.ITERATION_LIMIT, log.optimality)
            return
        w, is_kept = reduced
        kept = np.flatnonzero(is_kept)
        smaller, starts = ellipsoid.restrict(kept, w[None, kept])
        plain = replace(options, verbose=False, reduction=False, Nit=iterations_left)
        rest = _solve(smaller, starts[0], plain)
        for point, cost in zip(rest.points, rest.costs, strict=True):
            log.add(_embed(point, kept, len(w)), cost)
        log.close(rest.stop, rest.optimality, reduced=True)


# ---- 2. "classic": the usage page's conjugate gradients -----------------------------------------
#
# Nonlinear conjugate gradients on the ellipsoid, with the Polak-Ribiere formula clipped at zero.
# It follows matlab_reference/hecgd.m step for step, with the same names and constants, but carries
# Cw and Dw along to save products. It stops when changes are small, stationary or not.

_ANGLES = 8  # The line search tries this many, evenly spaced over its interval.
_CLEARLY_LOWER = 1e-10  # It descends from one only if that beats the best by this share.
_FLAT = 1e-3  # A descent ends when the slope has fallen to this share,
_NARROW = 1e-4  # or the bracket is this share of the angle,
_LEAST_ANGLE = 1e-15  # or this wide.
_SECANT_MARGIN = 0.1  # A secant step keeps this share of the bracket from either end,
_RETREAT = 0.25  # and where there is no secant, the step is this share.
_REFRESH = 50  # Carried products drift, so they are recomputed after so many steps.


class _Ellipse(NamedTuple):
    """The curve cos(a) w + sin(a) u, with the products that the built-in cost needs on it."""

    w: Array
    Dw: Array
    u: Array
    Du: Array
    be: float


_Ellipse.__name__ += f" of {__name__}"  # numba's fast dispatch tells tuples apart by name alone.

type _Along = Callable[[_Ellipse, float], tuple[float, float]]  # The cost and slope at an angle.


def _minimise_classic(ellipsoid: _Ellipsoid, start: _Point, opt: _Options) -> _Log:
    problem = ellipsoid.problem
    be = problem.be * problem.unit
    span = math.pi if opt.symmetry else 2 * math.pi
    line_search: Callable[..., float] = _line_search_on_errsokm
    if problem.cost:
        line_search = partial(_line_search, partial(_user_cost_along, problem.cost))

    units = np.array([problem.scale, 1 / problem.scale, problem.unit / problem.scale])
    w, Cw, Dw = np.array(start) * units  # In the caller's units, like all that follows.
    normals = ellipsoid.plain_normals
    free = np.full(problem.N, True)
    E, G = _cost(problem, w, Dw)
    _require_finite_start(E)
    log = _Log(w.copy(), E, opt)
    g = np.zeros(problem.N)
    d = np.zeros(problem.N)
    stop = _Stop.ITERATION_LIMIT

    for it in range(opt.Nit):
        restart = it % (opt.Nit_restart or opt.Nit) == 0
        if not _conjugate_direction(normals, Cw, free, G, restart, g, d):
            stop = _Stop.ZERO_GRADIENT
            break
        Cd, Dd = _products(problem, d)
        length = _length(problem, d, Cd, problem.C.diagonal)
        if not length:
            stop = _Stop.STALLED
            break

        u = d / length
        a = line_search(_Ellipse(w, Dw, u, Dd / length, be), E, G @ u, span, opt.Nit_inner)
        _turn(a, length, w, Cw, Dw, d, Cd, Dd)

        reduced = ellipsoid.reduce(w, free, opt.tol.reduction) if opt.reduction else None
        if reduced:
            w, free = reduced
            normals = ellipsoid.plain_normals_on(free)
            w, Cw, Dw = _afresh(problem, w)
        elif (it + 1) % _REFRESH == 0:
            w, Cw, Dw = _afresh(problem, _project(w, normals))
        E, G = _cost(problem, w, Dw)

        last_w = log.w
        last_E = log.cost
        log.add(w.copy(), E, partial(_cost_rounding, problem, w, E, G))
        if abs(log.cost - last_E) < opt.tol.cost and np.abs(w - last_w).max() < opt.tol.w:
            stop = _Stop.SMALL_CHANGES
            break

    if problem.be:
        point = _Point(*np.array([w, Cw, Dw]) / units)
        return log.close(stop, _excesses(ellipsoid, point, np.sign(w)).max(initial=0))
    Q = _orthonormal(np.vstack([normals, np.where(free, _unit_rows(Cw[None]), 0)]))
    return log.close(stop, norm(_project(np.where(free, G, 0), Q)) / (norm(G) or 1.0))


def _products(problem: _Problem, w: Array) -> tuple[Array, Array]:
    """Return Cw and Dw. A user's cost needs no Dw."""
    (Cw,) = problem.C.times(w[None])
    if problem.cost:
        return Cw, np.zeros(len(w))
    (Dw,) = problem.D.times(w[None])
    return Cw, Dw


def _afresh(problem: _Problem, w: Array) -> tuple[Array, Array, Array]:
    """Return w on the ellipsoid, with new products Cw and Dw."""
    Cw, Dw = _products(problem, w)
    length = math.sqrt(w @ Cw)
    return w / length, Cw / length, Dw / length


def _cost(problem: _Problem, w: Array, Dw: Array) -> tuple[float, Array]:
    if problem.cost:
        return problem.cost(w)
    G = np.empty(problem.N)
    E = base.cost_and_gradient(w, Dw, problem.be * problem.unit, G)
    return E, G


@base.jit
def _conjugate_direction(
    normals: Array, Cw: Array, free: Array, G: Array, restart: bool, g: Array, d: Array
) -> bool:
    """Replace the last projected gradient g and direction d. Say whether there is a direction."""
    N = len(G)
    normal = np.empty(N)  # With `normals`, it makes up the .m file's Q.
    g_old = np.empty(N)
    n_free = 0
    for i in range(N):
        normal[i] = Cw[i]
        g_old[i] = g[i]
        g[i] = G[i]
        if free[i]:
            n_free += 1
    _project_free(normal, normals, np.empty(0), free)
    length = math.sqrt(_dot(normal, normal))
    n_normals = len(normals)
    if length > _DEPENDENT * math.sqrt(_dot(Cw, Cw)):
        n_normals += 1
        _scale(normal, 1 / length)
    else:
        _scale(normal, 0.0)
    _project_free(g, normals, normal, free)

    # Polak-Ribiere. Projecting d afterwards moves the old vectors to the new tangent space.
    beta = 0.0
    if not restart:
        beta = max((_dot(g, g) - _dot(g, g_old)) / _dot(g_old, g_old), 0.0)
    if not beta * _dot(d, g) < _dot(g, g):
        beta = 0.0
    for i in range(N):
        d[i] = beta * d[i] - g[i]
    _project_free(d, normals, normal, free)

    # If g was only rounding, no projection makes d tangent.
    stray = _dot(normal, d) ** 2
    for row in range(len(normals)):
        stray += _dot(normals[row], d) ** 2
    return n_normals < n_free and stray < _CANCELLED**2 * _dot(d, d)


@base.inner
def _project_free(v: Array, normals: Array, normal: Array, free: Array) -> None:
    for i in range(len(v)):
        if not free[i]:
            v[i] = 0.0
    for _ in range(2):  # A vector close to the normals' span cancels in the first round.
        for row in range(len(normals)):
            _add(v, -_dot(normals[row], v), normals[row])
        _add(v[: len(normal)], -_dot(normal, v), normal)


@base.jit
def _turn(
    a: float, length: float, w: Array, Cw: Array, Dw: Array, d: Array, Cd: Array, Dd: Array
) -> None:
    """Turn w and its products by the angle a towards d, whose C-norm is `length`. Take d along."""
    cos = math.cos(a)
    sin = math.sin(a)
    for i in range(len(w)):
        old = w[i]
        w[i] = cos * old + sin / length * d[i]
        Cw[i] = cos * Cw[i] + sin / length * Cd[i]
        Dw[i] = cos * Dw[i] + sin / length * Dd[i]
        d[i] = cos * d[i] - sin * length * old
    factor = 1 / np.sqrt(_dot(w, Cw))
    _scale(w, factor)
    _scale(Cw, factor)
    _scale(Dw, factor)


@base.jit
def _line_search_on_errsokm(
    ellipse: _Ellipse, lowest: float, slope: float, span: float, budget: int
) -> float:
    return _line_search(_errsokm_along, ellipse, lowest, slope, span, budget)


@base.inner
def _line_search(
    along: _Along, ellipse: _Ellipse, lowest: float, slope: float, span: float, budget: int
) -> float:
    """Descend from angle 0, then from each of seven other angles that is clearly lower.

    Return the best angle. It runs compiled for the built-in cost, and as Python for a user's.
    """
    spacing = span / _ANGLES
    best, lowest, budget = _descend(along, ellipse, 0.0, lowest, slope, spacing, budget)
    for k in range(1, _ANGLES):
        if budget < 1:
            break
        a = spacing * ((k + 1) // 2 if k % 2 else -k // 2)  # 1, -1, 2, -2 and so on.
        E, slope = along(ellipse, a)
        budget -= 1
        if E < lowest - _CLEARLY_LOWER * abs(lowest):
            best, lowest, budget = _descend(along, ellipse, a, E, slope, spacing, budget)
    return best


@base.inner
def _descend(
    along: _Along, ellipse: _Ellipse, a: float, E: float, slope: float, reach: float, budget: int
) -> tuple[float, float, int]:
    """Step downhill until a minimum lies between a and b, then close in by secants.

    Return the angle, its cost, and the evaluations that are left.
    """
    flat = _FLAT * abs(slope)
    b = math.inf
    slope_b = 0.0
    while budget > 0 and abs(slope) > flat and abs(b - a) > _NARROW * abs(a) + _LEAST_ANGLE:
        if b == math.inf:
            t = a - math.copysign(reach, slope)
            reach *= 2
        elif slope * slope_b < 0:
            share = slope / (slope - slope_b)
            t = a + (b - a) * min(max(share, _SECANT_MARGIN), 1 - _SECANT_MARGIN)
        else:
            t = a + (b - a) * _RETREAT
        E_t, slope_t = along(ellipse, t)
        budget -= 1
        if E_t >= E:
            b = t
            slope_b = slope_t
        else:
            if slope * slope_t < 0:
                b = a
                slope_b = slope
            a = t
            E = E_t
            slope = slope_t
    return a, E, budget


def _user_cost_along(cost: _Cost, ellipse: _Ellipse, a: float) -> tuple[float, float]:
    E, G = cost(math.cos(a) * ellipse.w + math.sin(a) * ellipse.u)
    return E, float(G @ (math.cos(a) * ellipse.u - math.sin(a) * ellipse.w))


@base.inner
def _errsokm_along(ellipse: _Ellipse, a: float) -> tuple[float, float]:
    w, Dw, u, Du, be = ellipse
    cos = math.cos(a)
    sin = math.sin(a)
    quadratic = l1 = l2 = 0.0
    half_slope = slope_l1 = half_slope_l2 = 0.0
    for i in range(len(w)):
        weight = cos * w[i] + sin * u[i]
        product = cos * Dw[i] + sin * Du[i]
        tangent = cos * u[i] - sin * w[i]
        quadratic += weight * product
        l1 += abs(weight)
        l2 += weight * weight
        half_slope += tangent * product
        slope_l1 += (tangent if weight > 0 else 0.0) - (tangent if weight < 0 else 0.0)
        half_slope_l2 += tangent * weight
    ratio = l1 / l2
    half_slope += be * ratio * (slope_l1 - ratio * half_slope_l2)
    return quadratic + be * ratio * l1, 2 * half_slope


# ---- 3. Several components ----------------------------------------------------------------------
#
# Deflation, as in the usage page's loop: each component joins W for the next. Plain eigenvectors
# are found together instead, and a limit on the points first restricts the problem to a support.

_LEAST_LOSS = 1e-9  # A smaller `max_loss` would ask for more digits than the dense cost has.


@dataclass(frozen=True)
class _Deflation:
    """Finds a component for each row of some starts, through `solve`, which finds one."""

    solve: Callable[[_Ellipsoid, _Point, _Options], _Log]
    options: _Options
    max_nonzero: tuple[int, ...] = ()

    def freely(self, ellipsoid: _Ellipsoid, starts: Array) -> list[_Log]:
        """Solve with no limit on the points that the components share."""
        problem = ellipsoid.problem
        options = self.options
        is_general = problem.cost or problem.be or options.reduction or self.max_nonzero
        if options.method == "auto" and not is_general:
            together = _lowest_components(ellipsoid, starts, options)
            if together:
                return together

        logs = []
        points = problem.multiply(starts / problem.scale)
        for k, start in enumerate(starts):
            try:
                log = self._component(k, ellipsoid, start, points[k])
            except _NoAdmissiblePoint:
                raise _rank_error(problem, len(starts), k) from None
            logs.append(log)
            ellipsoid = ellipsoid.narrowed(problem.multiply(log.w[None] / problem.scale))
        return logs

    def on_few_points(
        self, ellipsoid: _Ellipsoid, starts: Array, most: int, name: str
    ) -> list[_Log]:
        """Solve on up to `most` shared points, a limit that the caller knows by `name`."""
        selection = _Selection(ellipsoid, len(starts), most, self.options.effort)
        return self._on_support(ellipsoid, starts, selection.best(most), most, name)

    def within_a_loss(self, ellipsoid: _Ellipsoid, starts: Array, loss: float) -> list[_Log]:
        """Solve on the fewest shared points that lose at most this share of the dense cost."""
        problem = ellipsoid.problem
        dense = self.freely(ellipsoid, starts)
        if not all(log.converged for log in dense):  # There is no cost to measure against.
            return dense
        total = sum(log.cost for log in dense)
        target = total + max(loss, _LEAST_LOSS) * abs(total)
        most = min(problem.N, _MAX_BUDGET)
        eigenvectors = np.array([log.w for log in dense]) / problem.scale
        selection = _Selection(ellipsoid, len(starts), most, self.options.effort, eigenvectors)
        support = selection.fewest(most, target / problem.unit)
        logs = self._on_support(ellipsoid, starts, support, most, "max_support")
        if sum(log.cost for log in logs) <= target:
            return logs
        if len(support) == _MAX_BUDGET:
            raise ValueError(f"max_loss ({loss:g}) needs over {_MAX_BUDGET} points: raise it")
        return dense  # Only points that are dependent, but for rounding, could gain the rest.

    def _component(self, k: int, ellipsoid: _Ellipsoid, start: Array, point: _Point) -> _Log:
        """Find component k, from its start, which comes as a point too."""
        if not self.max_nonzero or self.max_nonzero[k] >= len(start):
            return self.solve(ellipsoid, point, self.options)
        unlimited = replace(self, max_nonzero=())
        name = f"max_nonzero of component {k + 1}"
        (log,) = unlimited.on_few_points(ellipsoid, start[None], self.max_nonzero[k], name)
        return log

    def _on_support(
        self, ellipsoid: _Ellipsoid, starts: Array, support: Array, most: int, name: str
    ) -> list[_Log]:
        problem = ellipsoid.problem
        count = len(starts)
        smaller, _ = ellipsoid.restrict(support, np.empty((0, len(support))))
        room = len(support) - len(smaller.normals)
        if room < count and len(support) < most:
            raise _rank_error(problem, count, room)
        if room < count:
            M = len(ellipsoid.normals)
            raise ValueError(
                f"{name} is {most}, too few to be C-orthogonal to W and any earlier components: "
                f"use at least {count + M}, to leave room for those {M} constraints"
            )
        logs = self.freely(smaller, starts[:, support])
        for log in logs:
            log.points = [_embed(log.w, support, problem.N)]
        return logs


# ---- 4. Choosing points: the search among supports ----------------------------------------------
#
# Chooses a support on which the sum of the lowest eigenvalues, its total, is low. Small problems
# are enumerated. Others get a local search from many starts, because the best support is often far
# from where forward selection leads. The other starts come from the eigenvectors, from the
# truncated power method (Yuan and Zhang, 2013), and from chance. The best supports then take turns
# to swing: they take in the best outsiders, or each other's points, and are cut down again. A large
# problem is searched on a set of candidates, which is revised by the gains of all the points.

_ENUMERATED = 1.5e5  # Entries in all the supports, that take about as long as a local search.
_SUPPORT_OVERHEAD = 30  # What each support costs beside its entries, counted in entries.
_CANDIDATES = 2048  # With half as many, kernel PCA keeps a little less variance.
_CANDIDATES_PER_POINT = 3  # A large support needs more of them, to have a choice.
_PEAK_CANDIDATES = 256  # Of them, so many lead each ranking of the points.
_LEAST_GAIN = 5e-4  # A revision, or a last support's turn, is repeated if it gains this share.

_START_WORK = 7e4  # Starts, times their points, times the candidates. Kernel SFA needs this many.
_FEWEST_STARTS = 3  # Forward selection, the truncated power method, and the eigenvectors' peaks.
_MOST_STARTS = 28  # More seldom find another minimum, even where they are cheap.
_EIGENVALUE_WORK = 1 / 8  # What a support's spectrum adds to that work, for each entry of its cube.
_EFFORT_ON_STARTS = 0.75  # The starts grow as this power of the effort, since the turns grow too.
_MOST_ENTRIES = 2**24  # In the rows of all the starts. Each array of that size takes 130 MB.
_CLUSTER_SHARE = 0.3  # Of the starts, these are from the truncated power method. Most are random.
_SEED_ENTRIES = 2**14  # Its runs times the points. More cost more than the search that follows.
_FEWEST_SEEDS = 4  # In case noise leads the ranking.
_POWER_STEPS = 6  # Fewer miss some covariances' best cluster.
_MOST_SURPLUS = 40  # A start has twice its points, or this many more.
_LARGE_BATCH = 16  # Past this batch supports differ little: no surplus, and only the best swings.
_SWUNG_SHARE = 0.75  # Of the starts, the best go on to swing.
_PROGRESS = 0.005  # After a turn that lowers the best total by a smaller share,
_SURVIVORS = 0.4  # only this share of the supports goes on. So the time goes where it gains.
_SWINGS = 60  # The fewest swings, times the components for each point. Kernel PCA gains by them.
_MOST_TURNS = 12  # Kernel SFA seldom gains for longer.
_DEEPEST_SWING = 4  # In batches. Shallow swings fall straight back.
_SHRINKAGE = 0.96  # A support that meets `max_loss` is next tried at this share of its size.

_NEIGHBOURS = 20  # A point's promise counts at most so many. More would only add noise.
_SCANS_PER_CLUSTER = 8  # An operator's scan meets a cluster this often, and misses 1 in 3,000.
_MAX_SCAN = 10**10  # Entries of an operator, which take minutes: all those of 100,000 rows.


class _Choice(NamedTuple):
    points: Array
    total: float


class _Selection:
    """The search for `count` components' support, of up to `budget` points.

    The rows of `eigenvectors` are the dense answer, if that is known.
    """

    def __init__(
        self,
        ellipsoid: _Ellipsoid,
        count: int,
        budget: int,
        effort: float,
        eigenvectors: Array | None = None,
    ) -> None:
        self.problem = problem = ellipsoid.problem
        self.count = count
        self.effort = effort
        self.rng = np.random.default_rng(0)
        radii = _gershgorin_radii(problem, budget / count, effort)
        self.pencil = _PenalisedPencil(ellipsoid, budget)
        self.promise = radii - self.pencil.single_costs
        among_cheapest = np.where(self.pencil.is_cheapest, self.promise, -math.inf)
        self.first = among_cheapest.argmax(keepdims=True)  # Where forward selection starts.
        if eigenvectors is None and effort:
            _, rough = _Subspace(ellipsoid, count).sketch()
            eigenvectors = rough.y
        self.heights = np.zeros(problem.N)
        if eigenvectors is not None:
            self.heights = _lengths(eigenvectors.T) * np.sqrt(self.pencil.c)
        self.selector = _Selector(self.pencil, self._first_candidates(budget), count)

    def best(self, size: int) -> Array:
        """Return the best support that is found, of up to `size` points."""
        return self._widely(size).points

    def fewest(self, most: int, target: float) -> Array:
        """Return the smallest support that is found to meet the target, or else the largest."""
        size = min(self.count + len(self.pencil.normals), most)
        choice = _Choice(np.empty(0, np.intp), math.inf)
        while choice.total > target and size < most:  # Any total will do here, so none swings.
            choice = self._narrowly(size, choice.points, math.inf)
            size += self.selector.batch(size)
        if choice.total > target:
            choice = self._narrowly(most, choice.points, target)
        fewest = choice
        while choice.total <= target:
            fewest = choice
            size = int(_SHRINKAGE * len(fewest.points))
            if size < self.count:
                break
            choice = self._narrowly(size, fewest.points, target)
            if choice.total > target and self._number_of_starts(size) > _FEWEST_STARTS:
                choice = self._widely(size, target)
        return fewest.points

    def _widely(self, size: int, target: float = -math.inf) -> _Choice:
        """Search from every kind of start."""
        N = self.problem.N
        if math.comb(N, size) < self.effort * _ENUMERATED / (size**2 + _SUPPORT_OVERHEAD):
            best = _Selector(self.pencil, np.arange(N), self.count).best_of_all(size)
            return _Choice(*best)
        return self._search(self._starts(size), size, target)

    def _narrowly(self, size: int, known: Array, target: float) -> _Choice:
        """Search from some known points, and from the eigenvectors' peaks if those are too few."""
        starts = [self._recruited(known)]
        if len(known) < size:
            starts.append(self._peaks(size))
        return self._search(_stacked(starts), size, target)

    def _search(self, starts: Array, size: int, target: float) -> _Choice:
        """Search among the candidates, and revise them while that gains."""
        N = self.problem.N
        best = self._among_candidates(starts, size, target)
        while len(self.selector.candidates) < N and best.total > target and self.effort:
            everyone = _Selector(self.pencil, np.arange(N), self.count, len(best.points))
            self._recruited(_largest(everyone.gains(best.points), _PEAK_CANDIDATES + size))
            record = best.total
            best = self._among_candidates(self._recruited(best.points[None]), size, target)
            if not best.total < record - _LEAST_GAIN * abs(record):
                break
        return best

    def _among_candidates(self, starts: Array, size: int, target: float) -> _Choice:
        ranking = self.selector.resized(starts, size).in_order()
        survivors = _SURVIVORS ** (1 / math.sqrt(max(self.effort, 1)))
        going_on = math.ceil(_SWUNG_SHARE * len(ranking.totals))
        if self.selector.batch(size) > _LARGE_BATCH:
            going_on = math.ceil(self.effort)
        # A few starts need more turns than many do. Large supports differ too little to need them.
        owed = min(_SWINGS * self.count / size, _MOST_TURNS) * self.effort
        for turn in range(math.ceil(_MOST_TURNS * math.sqrt(self.effort))):
            record = ranking.lowest
            if record <= target or not going_on:
                break
            ranking = _Ranking(ranking.supports[:going_on], ranking.totals[:going_on])
            ranking = ranking.best_with(self._swung(ranking.supports, turn)).in_order()
            owed -= going_on
            gain = (record - ranking.lowest) / abs(record)
            if not gain > _PROGRESS:
                going_on = int(survivors * len(ranking.totals))
            if gain > _LEAST_GAIN or owed > 0:
                going_on = max(going_on, 1)
        best = ranking.supports[0]
        return _Choice(self.selector.candidates[best[best != _VACANT]], ranking.lowest)

    def _swung(self, supports: Array, turn: int) -> _Ranking:
        """Exchange several points of each support."""
        selector = self.selector
        size = supports.shape[1]
        deepest = min(_DEEPEST_SWING * selector.batch(size), size, _MOST_SURPLUS)
        depth = math.ceil(deepest * (1 - turn * _GOLDEN % 1))
        if turn % 2 == 0:
            moved = selector.grown(selector.solved(supports), size + depth)
        elif len(supports) > 1:
            # Every other support joins the best one. The rest join the one next in rank.
            partners = np.roll(supports, 1, axis=0)
            partners[1::2] = supports[0]
            partners[0] = supports[1]
            moved = selector.solved(np.hstack([supports, partners]))
        else:  # With no partner, it gives up some points and chooses again.
            kept = self.rng.permuted(supports, axis=1)[:, min(depth, size - 1) :]
            moved = selector.grown(selector.solved(kept), size)
        return selector.polished(selector.shrunk(moved, size), size)

    def _starts(self, size: int) -> Array:
        """Return supports, most with a surplus of points, in the numbering of the candidates."""
        N = len(self.selector.candidates)
        number = self._number_of_starts(size)
        is_large = self.selector.batch(size) > _LARGE_BATCH
        surplus = size if is_large else min(2 * size, size + _MOST_SURPLUS, N)
        starts = []
        if self.effort:
            clusters = self._clusters(size)[: math.ceil(_CLUSTER_SHARE * number)]
            starts = [*self._recruited(clusters), self._peaks(surplus)]
        while len(starts) < number - 1:
            starts.append(self.rng.choice(N, surplus, replace=False))

        # On the problem that the power method is made for, this would only double the time.
        is_needless = is_large and self.count == 1 and self.problem.C_is_nearly_diagonal
        if not (starts and is_needless):
            single = self.selector.solved(self._recruited(self.first[None]))
            starts.extend(self.selector.grown(single, size).points)
        return _stacked(starts)

    def _number_of_starts(self, size: int) -> int:
        entries = size * len(self.selector.candidates)
        work = entries + _EIGENVALUE_WORK * size**3
        usual = min(max(_START_WORK / work, _FEWEST_STARTS), _MOST_STARTS)
        number = round(usual * self.effort**_EFFORT_ON_STARTS)
        return min(number, max(_MOST_ENTRIES // entries, _FEWEST_STARTS))

    def _clusters(self, size: int) -> Array:
        """Run the truncated power method from the most promising points, taking C for diagonal.

        Return the points where each distinct run ends, the best run first.
        """
        problem = self.problem
        c = self.pencil.c
        n_seeds = max(int(_SEED_ENTRIES * math.sqrt(self.effort) / problem.N), _FEWEST_SEEDS)
        is_live = self.pencil.single_costs < math.inf
        Y = _unit(_largest(self.promise, n_seeds), problem.N)
        for _ in range(_POWER_STEPS):
            DY = problem.D.times(Y * problem.scale) * (problem.scale / problem.unit)
            costs = np.vecdot(Y, DY) / (Y**2 @ c)
            shifts = np.maximum(np.abs(costs), 1)[:, None]
            stepped = _project(Y + (costs[:, None] * Y - DY / c) / shifts, self.pencil.normals)
            heights = np.where(is_live, np.abs(stepped) * np.sqrt(c), 0)
            least = np.partition(heights, -size)[:, -size, None]
            Y = _unit_rows(np.where(heights >= np.maximum(least, _TINY), stepped, 0))
        _, distinct = np.unique(costs.astype(np.float32), return_index=True)
        return np.argsort(-heights[distinct], stable=True)[:, :size]

    def _recruited(self, points: Array) -> Array:
        """Make candidates of the points, and return their numbers as such."""
        candidates = np.union1d(self.selector.candidates, points)
        if len(candidates) > len(self.selector.candidates):
            self.selector = _Selector(self.pencil, candidates, self.count)
        return np.searchsorted(candidates, points)

    def _peaks(self, size: int) -> Array:
        """Return the start where the eigenvectors are largest, the highest point first."""
        return np.argsort(-self.heights[self.selector.candidates])[:size]

    def _first_candidates(self, budget: int) -> Array:
        """Return the leaders of several rankings, and more points from all over."""
        problem = self.problem
        room = max(_CANDIDATES, _CANDIDATES_PER_POINT * budget)
        if room >= problem.N:
            return np.arange(problem.N)
        rankings = self.promise, -self.pencil.single_costs
        leaders = [_largest(ranking, _PEAK_CANDIDATES) for ranking in rankings]
        leaders += [self.first, _largest(self.heights, _PEAK_CANDIDATES + budget)]
        leading = np.unique(np.concatenate(leaders))
        return np.union1d(leading, _spread(room - len(leading), problem.N))


def _gershgorin_radii(problem: _Problem, cluster: float, effort: float) -> Array:
    """Return how far a cluster of that size could lower each point's own cost, were C diagonal.

    In wide data the eigenvectors are noise, and only these entries of D show the signal.
    """
    C = problem.C
    D = problem.D
    N = problem.N
    for A in (C, D):
        if not A.knows_diagonal and N * N > _MAX_SCAN:
            raise ValueError(
                f"{A.name} is an operator with {N:,} rows, and points can be chosen among at most "
                f"{math.isqrt(_MAX_SCAN):,} without its diagonal: give it a `diagonal`"
            )
    rows = np.arange(N)
    if isinstance(D, base.Operator) and D.knows_diagonal:  # Each row costs a product.
        needed = _SCANS_PER_CLUSTER * max(effort, 1) * N / cluster
        rows = _spread(int(min(needed, _MAX_SCAN / N)), N)
    c = C.exact_diagonal
    weights = np.where(c * problem.scale**2 > problem.precision.entries, c**-0.5, 0)
    neighbours = max(min(math.ceil(cluster), _NEIGHBOURS) - 1, 1)
    return D.radii(rows, weights, neighbours) * weights / problem.unit


def _stacked(supports: list[Array]) -> Array:
    stack = np.full((len(supports), max(map(len, supports))), _VACANT)
    for row, points in zip(stack, supports, strict=True):
        row[: len(points)] = points
    return stack


# ---- 5. Choosing points: the moves --------------------------------------------------------------
#
# Forward selection, backward elimination and single swaps. Many supports move together, as one
# stack of small matrices, so every array here has a first axis for the supports. W is held by a
# quadratic penalty while moves are proposed, and exactly when they are judged.
#
# One eigendecomposition serves a batch of moves. In the support's eigenvectors, an outsider borders
# a diagonal matrix, and that arrowhead matrix gives its gain. Each pick then updates the others'
# gains as in orthogonal least squares. docs/algorithms.md has the formulas, with the same symbols.

_VACANT = -1  # Stands for no point, so that supports of any size fit in one stack.
_INFEASIBLE = 1e100  # The cost of a component that a support has no room for.
_STACK_ENTRIES = 2**20  # Supports are enumerated in stacks of this size: 8 MB.
_STIFFNESS = 1000.0  # Of the penalty that holds W, beside the cost.
_INDEPENDENT = 1e-9  # A new point's squared distance from the support, against a typical one.
_SELECTION_MARGIN = 30.0  # Of equally good supports, it picks one whose noise is this much less.
_SAME_COST = 1e-9  # Single points whose costs are this close tie.
_TIED = 1e-12  # Added to a gap between eigenvalues, so that ties leave its inverse finite.
_LEAST_BATCH_SHARE = 1 / 8  # Of a support, which keeps the time near N times its size squared.
_POOL_PER_PICK = 8  # A batch is picked from so many of the best outsiders for each place.
_LEAST_STIFFNESS = 1e-3  # The share of an outsider's own curvature that the others must leave it.
_EXHAUSTED = 1e-6  # A pivot that has fallen to this share of its diagonal entry is not picked.
_EXTRA_RESPONSE = 1e-12  # Beside a row's length, it is too small to change a true response.
_SWAPS = 8  # After each swing. Kernel SFA gains most from them.
_SWAP_POOL = 32  # They try so many of the best outsiders,
_SWAP_SHARE = 1 / 8  # and this share of the rest, which costs about as much as ranking them.
_SWAP_BATCH = 5  # No swaps are tried past this batch, where a single point matters little.


class _PenalisedPencil:
    """What the moves know of all the points: C and D with ridges, and W as a penalty on D."""

    def __init__(self, ellipsoid: _Ellipsoid, budget: int) -> None:
        problem = ellipsoid.problem
        precision = problem.precision.of_part(budget)
        self.problem = replace(problem, precision=precision)
        self.normals = ellipsoid.normals
        self.penalty = _penalty_rows(ellipsoid)
        c = problem.C.exact_diagonal * problem.scale**2
        d = problem.D.exact_diagonal * problem.scale**2 / problem.unit

        self.ridge_C = precision.noise_C
        self.noise = _NOISE_MARGIN * self.ridge_C
        # Where the cost is negative, noise in C could pass for a gain. Make it a clear loss.
        gain = -np.min(d / c, initial=0, where=c > self.ridge_C)
        margin = gain * min(_SELECTION_MARGIN * self.ridge_C, _COARSEST)
        self.ridge_D = precision.entries * precision.size_D + margin

        self.c = np.maximum(c, 0) + self.ridge_C
        self.d = d + (self.penalty**2).sum(axis=0) + self.ridge_D
        self.single_costs = np.where(self.c > self.noise, self.d / self.c, math.inf)
        lowest = self.single_costs.min()
        self.is_cheapest = np.isclose(self.single_costs, lowest, _SAME_COST, self.noise)
        self.singles_tie = np.count_nonzero(self.is_cheapest) > 1  # As in CCA.
        self.floors = self.noise + _INDEPENDENT * self.c * self._spread()

    def _spread(self) -> float:
        """The largest squared sine between one point and another, whatever their offset."""
        problem = self.problem
        longest = self.c.argmax(keepdims=True)
        row = problem.C.rows(longest).ravel() * problem.scale * problem.scale[longest]
        return np.max(1 - row**2 / (self.c * self.c[longest]), initial=0)


def _penalty_rows(ellipsoid: _Ellipsoid) -> Array:
    """Return rows S such that adding S'S to D holds the weights close to C-orthogonal to W."""
    if not len(ellipsoid.W) or not len(ellipsoid.normals):
        # On a part of the points only the normals are known. No unit vector's CW exceeds sqrt(N).
        return ellipsoid.normals * math.sqrt(_STIFFNESS * ellipsoid.problem.N)
    # Columns of W that are close in C would leave a direction slack, so orthonormalise them.
    squares, axes = np.linalg.eigh(ellipsoid.W.y @ ellipsoid.W.Cy.T)
    clear = squares > _DEPENDENT * squares[-1]
    W = ellipsoid.W.combined((axes[:, clear] / np.sqrt(squares[clear])).T)
    return W.Cy * math.sqrt(_STIFFNESS * (1 + np.abs(W.y @ W.Dy.T).max(initial=0)))


class _Ranking(NamedTuple):
    """Supports of one width, and their totals."""

    supports: Array
    totals: Array

    @property
    def lowest(self) -> float:
        return self.totals.min()

    def in_order(self) -> _Ranking:
        """Return each support once, the best first."""
        supports = np.sort(self.supports)
        places = {supports[place].tobytes(): place for place in np.argsort(self.totals)}
        order = list(places.values())
        return _Ranking(supports[order], self.totals[order])

    def best_with(self, rivals: _Ranking) -> _Ranking:
        """Return the better support in each place."""
        wins = rivals.totals < self.totals
        supports = np.where(wins[:, None], rivals.supports, self.supports)
        return _Ranking(supports, np.where(wins, rivals.totals, self.totals))


class _Spectra(NamedTuple):
    """Supports, and the spectrum on each with W held by the penalty."""

    points: Array
    whiten: Array  # Its rows are orthonormal in C.
    values: Array  # Ascending. Each vacancy has one that is above all the others.
    vectors: Array  # These columns combine those rows into eigenvectors.

    @property
    def V(self) -> Array:
        """The eigenvectors' weights, one in each column."""
        return self.whiten.mT @ self.vectors

    @property
    def width(self) -> int:
        return self.points.shape[1]

    @property
    def sizes(self) -> Array:
        return (self.points != _VACANT).sum(axis=1)


class _Outsiders(NamedTuple):
    """Candidates for each support, along the last axis, less their C-projections on it."""

    gains: Array  # It is -inf for those that depend on the support.
    overlaps: Array  # The projection, in the support's eigenvectors.
    distances: Array  # What is left has these squares in C,
    borders: Array  # these products in D with the eigenvectors,
    tips: Array  # and these squares in D.

    def best(self, most: int) -> tuple[Array, _Outsiders]:
        """Return the points that would gain most, and their part of each array."""
        best = _largest(self.gains, most)
        each = _each(best)
        part = _Outsiders(
            self.gains[each, best],
            self.overlaps.mT[each, best].mT,
            self.distances[each, best],
            self.borders.mT[each, best].mT,
            self.tips[each, best],
        )
        return np.where(part.gains > -math.inf, best, _VACANT), part


class _Selector:
    """Moves supports among the `candidates`. A point is a place in that list.

    Rows of C and D are read when first needed, and kept. `most_rows` limits the room for them.
    """

    def __init__(
        self, pencil: _PenalisedPencil, candidates: Array, count: int, most_rows: int | None = None
    ) -> None:
        self.pencil = pencil
        self.candidates = candidates
        self.count = count
        N = len(candidates)

        def with_vacancy(values: Array) -> Array:  # It is a last candidate, whose rows are null.
            return _embed(values[..., candidates], slice(N), N + 1)

        self.c = with_vacancy(pencil.c)
        self.d = with_vacancy(pencil.d)
        self.floors = with_vacancy(pencil.floors)
        self.penalty = with_vacancy(pencil.penalty)
        self.normals = with_vacancy(pencil.normals)
        self.rows = np.empty((2, 1 + (most_rows or N), N + 1))
        self.rows[:, 0] = 0
        self.n_rows = 1
        self.slots = np.append(np.full(N, -1), 0)  # Where each point's rows are, once read.

    # Judging supports.

    def solved(self, points: Array) -> _Spectra:
        """Return the spectra. A point that depends on those before it is left out."""
        points = _compact(points)
        C, D = self._blocks(points)
        factor = _cholesky(C)
        if factor is None:
            lowest = np.linalg.eigvalsh(C).min() - self.pencil.ridge_C
            raise _coarser(self.pencil.problem, lowest, points.shape[1])
        is_dependent = _diagonals(factor) ** 2 <= self.floors[points]
        if is_dependent.any():
            return self.solved(np.where(is_dependent, _VACANT, points))
        whitened, whiten = _whiten(D, factor)
        values, vectors = np.linalg.eigh(_barred(whitened, points == _VACANT))
        return _Spectra(points, whiten, values, vectors)

    def totals(self, spectra: _Spectra) -> Array:
        """Return the sum of the lowest eigenvalues on each support, with W held exactly."""
        values = spectra.values
        room = spectra.sizes
        if len(self.normals):
            on_support = self.normals.T[spectra.points].mT
            _, lengths, normals = np.linalg.svd(on_support, full_matrices=False)
            ranks = np.count_nonzero(lengths > _DEPENDENT, axis=1)
            room -= ranks
            # The first columns of Q span the normals, and the others what is admissible.
            Q, _ = np.linalg.qr((normals @ spectra.V).mT, "complete")
            is_normal = np.arange(spectra.width) < ranks[:, None]
            Q = np.where(is_normal[:, None], 0, Q)
            values = np.linalg.eigvalsh(_barred(Q.mT * values[:, None] @ Q, is_normal))
        wanted = values[:, : self.count]
        fits = np.arange(wanted.shape[1]) < room[:, None]
        return wanted.sum(axis=1, where=fits) + _INFEASIBLE * np.maximum(self.count - room, 0)

    def gains(self, points: Array) -> Array:
        """Return how far each candidate could lower the total of one support."""
        return self._outsiders(self.solved(points[None]), self.count).gains[0, :-1]

    def best_of_all(self, size: int) -> tuple[Array, float]:
        """Return the best support of that size, and its total."""
        best = np.empty(0, np.intp)
        lowest = math.inf
        choices = itertools.combinations(range(len(self.candidates)), size)
        for stack in itertools.batched(choices, 1 + _STACK_ENTRIES // size**2, strict=False):
            spectra = self.solved(np.array(stack))
            totals = self.totals(spectra)
            if totals.min() < lowest:
                best = spectra.points[totals.argmin()]
                lowest = totals.min()
        return best[best != _VACANT], lowest

    # Moving them.

    def batch(self, size: int) -> int:
        """How many points move at a time. Several eigenvectors share one Hessian, less exactly."""
        return max(int(size * max(1 / (2 * self.count), _LEAST_BATCH_SHARE)), 1)

    def resized(self, supports: Array, size: int) -> _Ranking:
        spectra = self.grown(self.shrunk(self.solved(supports), size), size)
        return self._ranking(spectra, size)

    def grown(self, spectra: _Spectra, size: int) -> _Spectra:
        """Add the best points, up to `size`, while any is independent."""
        sizes = spectra.sizes
        while sizes.min() < size:
            count = self.count
            if self.pencil.singles_tie:  # Then so do all traces, and rounding would choose.
                count = min(count, (spectra.width + 1) // 2)
            batch = min(self.batch(spectra.width), size - sizes.min())
            new = self._next_batch(spectra, batch, count)
            new[np.arange(batch) >= size - sizes[:, None]] = _VACANT
            spectra = self.solved(np.hstack([spectra.points, new]))
            if spectra.sizes.sum() <= sizes.sum():
                break
            sizes = spectra.sizes
        return spectra

    def shrunk(self, spectra: _Spectra, size: int) -> _Spectra:
        """Drop the points whose loss is least, down to `size`."""
        while spectra.width > size:
            batch = min(self.batch(spectra.width), spectra.width - size)
            kept = np.sort(self._least_needed_first(spectra, batch)[:, batch:])
            spectra = self.solved(spectra.points[_each(kept), kept])
        return spectra

    def polished(self, spectra: _Spectra, size: int) -> _Ranking:
        """Swap single points while that gains, where single points matter."""
        ranking = self._ranking(spectra, size)
        if self.batch(size) > _SWAP_BATCH:
            return ranking
        gaining = np.arange(len(ranking.totals))
        for _ in range(_SWAPS):
            if not len(gaining) or spectra.width < self.count:
                break
            spectra = self._swapped(spectra)
            swapped = self._ranking(spectra, size)
            wins = swapped.totals < ranking.totals[gaining]
            gaining = gaining[wins]
            spectra = _Spectra(*(part[wins] for part in spectra))
            ranking.supports[gaining] = swapped.supports[wins]
            ranking.totals[gaining] = swapped.totals[wins]
        return ranking

    def _ranking(self, spectra: _Spectra, size: int) -> _Ranking:
        supports = np.full((len(spectra.points), size), _VACANT)
        supports[:, : spectra.width] = spectra.points
        return _Ranking(supports, self.totals(spectra))

    # Proposing moves, from second-order models.

    def _outsiders(self, spectra: _Spectra, count: int) -> _Outsiders:
        points, whiten, values, vectors = spectra
        # Whiten first. Eigenvectors mix C's long and short axes, and would drown small distances.
        overlaps, borders = vectors.mT @ (whiten @ self.rows[:, self._slots(points)])
        distances = self.c - _column_dots(overlaps, overlaps)
        distances[_each(points), points] = 0
        if distances.min() < -self.pencil.noise:  # Rounding in C is coarser than was thought.
            which, outsider = np.unravel_index(distances.argmin(), distances.shape)
            index = self.candidates[np.setdiff1d([*points[which], outsider], _VACANT)]
            C, _ = self.pencil.problem.blocks(index, index)
            _check_precision(self.pencil.problem, C)
        tips = self.d - _column_dots(overlaps, borders)
        borders -= values[..., None] * overlaps
        tips -= _column_dots(overlaps, borders)
        gains = _arrowhead_gains(values, borders**2 / distances[:, None], tips / distances, count)
        gains = np.where(distances > self.floors, gains, -math.inf)
        return _Outsiders(gains, overlaps, distances, borders, tips)

    def _next_batch(self, spectra: _Spectra, batch: int, count: int) -> Array:
        """Return the points to add, with vacancies where too few are independent."""
        outsiders = self._outsiders(spectra, count)
        if batch == 1:
            best, _ = outsiders.best(1)
            return best
        pool, (gains, overlaps, distances, borders, tips) = outsiders.best(_POOL_PER_PICK * batch)
        C, D = self._blocks(pool)
        if spectra.width <= count:  # Each point brings an eigenvalue of its own, high or low.
            H = C - overlaps.mT @ overlaps
            gains = gains - gains.min(axis=1, keepdims=True, where=pool != _VACANT, initial=0)
        else:  # The Schur complement of D - sigma * C, beyond the support's other eigenvectors.
            sigma = spectra.values[:, :count].mean(axis=1, keepdims=True)
            gaps = (spectra.values - sigma)[..., None]
            H = D - sigma[..., None] * C - overlaps.mT @ borders
            H -= (borders + gaps * overlaps).mT @ overlaps
            H -= (borders[:, count:] / (gaps[:, count:] + _TIED)).mT @ borders[:, count:]
            least = _LEAST_STIFFNESS * np.abs(tips - sigma * distances)
            np.maximum(_diagonals(H), least, out=_diagonals(H))
        picks = _pivots(H, borders[:, :count], gains, batch)
        return np.where(picks == _VACANT, _VACANT, pool[_each(picks), picks])

    def _least_needed_first(self, spectra: _Spectra, batch: int) -> Array:
        """Order each support's places, so that the first `batch` of them lose least together."""
        V = spectra.V
        wanted = V[..., : self.count]
        rest = V[..., self.count :]
        gaps = self._gaps(spectra)
        multipliers = wanted / (rest**2 @ (1 / gaps.mT) + _TINY)
        squared_tangents = np.vecdot(multipliers**2, rest**2 @ (1 / gaps.mT**2))
        losses = np.vecdot(multipliers, wanted) / (1 + squared_tangents)
        G = rest / gaps.mean(axis=1, keepdims=True) @ rest.mT

        is_vacant = spectra.points == _VACANT
        losses[is_vacant] = -1
        _diagonals(G)[is_vacant] = 1
        picks = _pivots(G, wanted.mT, -losses, batch)
        is_picked = (picks[..., None] == np.arange(spectra.width)).any(axis=1)
        return np.argsort(np.where(is_picked, -math.inf, losses))

    def _swapped(self, spectra: _Spectra) -> _Spectra:
        """Make the best swap of a member for an outsider in each support."""
        count = self.count
        pool_size = _SWAP_POOL + int(_SWAP_SHARE * len(self.candidates))
        pool, outsiders = self._outsiders(spectra, count).best(pool_size)
        V = spectra.V
        V_rest = V[..., count:]
        borders_rest = outsiders.borders[:, count:]
        inverse_gaps = 1 / self._gaps(spectra)

        values = spectra.values[:, :count, None]
        own_curvatures = outsiders.tips[:, None] - values * outsiders.distances[:, None]
        pulls = V_rest[:, None] * inverse_gaps[:, :, None] @ borders_rest[:, None]
        pulls += (V @ outsiders.overlaps)[:, None]
        points = spectra.points.copy()
        _make_best_swaps(
            np.ascontiguousarray(V.mT[:, :count]),
            inverse_gaps @ V_rest.mT**2,
            np.ascontiguousarray(outsiders.borders[:, :count]),
            own_curvatures - inverse_gaps @ borders_rest**2,
            pulls,
            pool,
            points,
        )
        return self.solved(points)

    def _gaps(self, spectra: _Spectra) -> Array:
        """Return how far each other eigenvalue, in the columns, is above each wanted one."""
        values = spectra.values
        return values[:, None, self.count :] - values[:, : self.count, None] + _TIED

    # Reading C and D.

    def _blocks(self, points: Array) -> tuple[Array, Array]:
        """Return C and D on each support, with their ridges. A vacancy has unit length in C."""
        length = self.rows.shape[2]
        entries = (length * self._slots(points))[..., None] + (points % length)[:, None]
        C, D = (rows.take(entries) for rows in self.rows)
        _diagonals(C)[:] += np.where(points == _VACANT, 1, self.pencil.ridge_C)
        _diagonals(D)[:] += self.pencil.ridge_D
        return C, D

    def _slots(self, points: Array) -> Array:
        """Return where the points' rows are kept, after reading any that are new."""
        slots = self.slots[points]
        if slots.min() >= 0:
            return slots
        new = np.unique(points[slots < 0])
        self.slots[new] = self.n_rows + np.arange(len(new))
        rows = self.rows[:, self.n_rows : self.n_rows + len(new)]
        self.n_rows += len(new)
        rows[..., :-1] = self.pencil.problem.blocks(self.candidates[new], self.candidates)
        rows[..., -1] = 0
        if len(self.penalty):
            _, rows_of_D = rows
            rows_of_D += self.penalty[:, new].T @ self.penalty
        return self.slots[points]


def _each(stack: Array) -> Array:
    """Return the index that pairs each support with its own row of a second index."""
    return np.arange(len(stack))[:, None]


def _compact(supports: Array) -> Array:
    """Move the vacancies to the end, and drop those that every support has."""
    is_vacant = supports == _VACANT
    if not is_vacant.any():
        return supports
    order = np.argsort(is_vacant, axis=1, kind="stable")
    width = max((~is_vacant).sum(axis=1).max(), 1)
    return supports[_each(order), order[:, :width]]


def _barred(stack: Array, is_barred: Array) -> Array:
    """Give the marked axes, which nothing couples to, an eigenvalue above all the others."""
    if is_barred.any():
        ceilings = 1 + 2 * norm(stack, axis=(1, 2))
        _diagonals(stack)[:] += np.where(is_barred, ceilings[:, None], 0)
    return stack


def _arrowhead_gains(values: Array, squares: Array, tips: Array, count: int) -> Array:
    """Bound how far each border and tip lowers the sum of the `count` lowest values, from above.

    For one support, outsider j makes the matrix [[diag(values), b], [b', tips[j]]], where b**2 is
    squares[:, j].
    """
    if values.shape[1] < count:  # All the eigenvalues count, so the sum is the trace.
        return -tips
    # Fold the higher eigenvalues into the tip, at the least favourable place: the last one wanted.
    last = values[:, count - 1, None]
    folded = np.vecmat(1 / (values[:, count:] - last + _TIED), squares[:, count:])
    half = (tips - folded - last) / 2
    # The 2 x 2 corner gives a lower bound on the one eigenvalue that is left out of the trace.
    edge = squares[:, count - 1]
    root = np.sqrt(half**2 + edge)
    gains = np.where(half > 0, edge / (root + half), root - half)
    left_out = last + half + root
    gaps = left_out[:, None] - values[:, : count - 1, None] + _TIED
    return gains + (squares[:, : count - 1] / gaps).sum(axis=1)


@base.jit
def _make_best_swaps(
    weights: Array,
    compliances: Array,
    slopes: Array,
    curvatures: Array,
    pulls: Array,
    pool: Array,
    points: Array,
) -> None:
    """In each support, replace the member whose swap for a point of the pool gains most.

    The axes are the support s, the component c, and then the member i, the outsider j, or both.
    """
    n_supports, count, size, n_outsiders = pulls.shape
    changes = np.empty(n_outsiders)
    for s in range(n_supports):
        lowest = math.inf
        member = 0
        newcomer = points[s, member]
        for i in range(size):
            for j in range(n_outsiders):
                changes[j] = 0.0
            for c in range(count):
                weight = weights[s, c, i]
                compliance = compliances[s, c, i]
                for j in range(n_outsiders):
                    slope = slopes[s, c, j]
                    curvature = curvatures[s, c, j]
                    pull = pulls[s, c, i, j]
                    rise = weight**2 * curvature + 2 * weight * pull * slope - slope**2 * compliance
                    changes[j] += rise / abs(compliance * curvature + pull**2)
            for j in range(n_outsiders):
                if changes[j] < lowest and pool[s, j] != _VACANT:
                    lowest = changes[j]
                    member = i
                    newcomer = pool[s, j]
        points[s, member] = newcomer


def _pivots(matrices: Array, responses: Array, gains: Array, count: int) -> Array:
    """Pick `count` rows of each matrix in turn, by their gains, as in orthogonal least squares.

    A gain goes as the squared responses over the diagonal, and each pick takes its share of both.
    The last picks are vacant if the matrix is used up.
    """
    diagonals = _diagonals(matrices)
    # The extra response keeps a gain that the others do not explain.
    extra = _EXTRA_RESPONSE * np.sqrt(diagonals) + _TINY
    responses = np.ascontiguousarray(np.concatenate([responses, extra[:, None]], axis=1))
    rates = gains * diagonals / _column_dots(responses, responses)
    picks = np.full((len(matrices), count), _VACANT)
    _pivot_each(matrices, responses, rates, picks)
    return picks


@base.jit
def _pivot_each(matrices: Array, responses: Array, rates: Array, picks: Array) -> None:
    for m in range(len(matrices)):
        _pivot_greedily(matrices[m], responses[m], rates[m], picks[m])


@base.inner
def _pivot_greedily(matrix: Array, responses: Array, rates: Array, picks: Array) -> None:
    """Fill `picks` with the pivots of a Cholesky factorisation. It uses up the responses."""
    size = len(matrix)
    columns = np.empty((len(picks), size))
    diagonal = np.empty(size)
    for j in range(size):
        diagonal[j] = matrix[j, j]
    for k in range(len(picks)):
        pick = _VACANT
        best = -math.inf
        for j in range(size):
            gain = 0.0
            for row in range(len(responses)):
                gain += rates[j] * responses[row, j] ** 2
            if diagonal[j] > _EXHAUSTED * matrix[j, j] and gain > best * diagonal[j]:
                pick = j
                best = gain / diagonal[j]
        if pick == _VACANT:
            return
        picks[k] = pick
        pivot = diagonal[pick]
        column = columns[k]
        for j in range(size):
            column[j] = matrix[pick, j]
        for earlier in range(k):
            _add(column, -columns[earlier, pick], columns[earlier])
        for row in range(len(responses)):
            _add(responses[row], -responses[row, pick] / pivot, column)
        for j in range(size):
            column[j] /= math.sqrt(pivot)
            diagonal[j] -= column[j] ** 2


# ---- 6. A user's cost: limited-memory BFGS ------------------------------------------------------
#
# The cost is known only through its value and gradient. The cost of y / sqrt(y'Cy) is free of
# scale, so only the linear constraints are left. Limited-memory BFGS (Liu and Nocedal, 1989)
# minimises it, from the metric C + ridge * I, with the ridge fitted to the steps' curvature.
#
# If steps that change signs keep falling short, two gradients a hair to either side of zero show
# whether the cost is nonsmooth there. If so, the iteration goes on orthant-wise, like OWL-QN
# (Andrew and Gao, 2007): it moves only the non-zero weights and the steepest others, and stops each
# weight that reaches zero. It then also starts from a few sparse points.

_QUASI_STEPS = 50  # Steps in one iteration, and between two looks at the progress.
_MEMORY = 100  # Pairs of steps and changes in the gradient. Calls are dearer than memory.
_LEAST_CURVATURE = 1e-10  # A pair is used if the cosine of its angle is above this.
_GRADIENT_FLOOR = 0.01  # Of the first gradient: the scale for costs whose whole gradient vanishes.
_LAST_GAIN = 100.0  # A run ends once the model promises under this times the goal squared.
_ARMIJO = 1e-4  # A step must gain this share of what its slope promised,
_WOLFE = 0.9  # and is stretched while the slope keeps this share,
_STRETCH = 4.0  # by this factor.
_LEAST_SHRINK = 0.1  # A step that is too long shrinks to between this and a half.

_LEAST_RIDGE = 1e-9  # Keeps a singular C's metric definite, and its null space out of the steps.
_MOST_RIDGE = 1 / _LEAST_RIDGE  # With this, C no longer shows in the metric.
_RIDGE_GROWTH = 8.0  # The factor between tries at a ridge that makes the metric definite.
_FIRST_FIT = 4  # The ridge is fitted after this many steps, and whenever their number has doubled.
_REFACTOR = 10.0  # A fit that changes it by this factor is tried, and kept if it suits the steps.
_FACTOR_STEPS = 500  # The most products that a factor of C may cost.

_HAIR = 1e-100  # Changes no sum, and its square is still a number.
_SHORT_STEPS = 2  # So many steps that fell short across a zero prompt the test for kinks.
_KINK = 1e-9  # A jump of this share of the gradient is a kink.
_KINK_SHARE = 0.01  # Slopes must also be small beside the kinks: by 1e-4 of them, to converge.
_CRAWL = 1e-9  # An iteration on kinks that gains only this share of the cost makes no progress.
_MULTIPLIER_STEPS = 60  # Newton's method needs a few. This only ends a cycle.
_NARROW_SUPPORT = 256  # Up to this many weights, C's block is a step's metric, and more starts pay.
_SUPPORT_RIDGE = 1e-5  # Keeps that block definite.
_MAX_MEASURED = 512  # A slow descent measures the Hessian on up to this many weights, a call each.
_DIFFERENCE = 1e-6  # Its steps, beside the largest weight: about six digits of the curvature.
_LEAST_EIGENVALUE = 1e-10  # Of the largest, in that Hessian. Below it, differences show rounding.
_MOST_STOPS = 64  # Weights that one step may stop at zero. Each costs a column of the inverse.
_FIRST_CUT = 64  # A dense start is cut to so many weights, since more would mostly leave again.
_RESTARTS = 12  # Sparse starts, for each unit of effort.
_RESTART_GOAL = 1e-3  # The optimality at which they are ranked.
_SCREENED = 512  # Single points that are priced as such starts, at a call each.
_SAME_FACE = 0.999  # A step is remembered while this share of it lies in the weights that move.


def _minimise_quasi_newton(ellipsoid: _Ellipsoid, start: _Point, options: _Options) -> _Log:
    scale = ellipsoid.problem.scale
    cost = _BlackBox(ellipsoid, start.y, options)
    log = _Log(start.y * scale, cost.start.E, options)

    def record(site: _Site) -> None:
        if site is not cost.start and log.cost + cost.rounding(site) >= site.E:
            log.add(_without_minus_zeros(site.y * scale), site.E, partial(cost.rounding, site))

    best = _Bfgs(cost, cost.goal, is_nonsmooth=False).descend(cost.start, options.Nit, record)
    if best.stop is _Stop.NONSMOOTH:
        best = _search_orthants(cost, best.point)
    else:
        best = _search_smoothly(cost, best)
    del log.points[options.Nit :], log.costs[options.Nit :]  # Leave room for the last point.
    record(best.point)
    stop = _Stop.STATIONARY if best.optimality <= _STATIONARY else best.stop
    return log.close(stop, best.optimality)


def _search_smoothly(cost: _BlackBox, best: _Outcome[_Site]) -> _Outcome[_Site]:
    """Nothing is known of a smooth cost's other minima, so only a raised effort looks for them."""
    more_starts = max(round(cost.options.effort) - 1, 0)
    for y in base.generic_vectors(more_starts, cost.problem.N, seed=3):
        site = cost.at(_project(y, cost.normals))
        if site.E == math.inf:
            continue
        rival = _Bfgs(cost, cost.goal, is_nonsmooth=False).descend(site, cost.options.Nit)
        if rival.point.E < best.point.E - cost.rounding(best.point):
            best = rival
    return best


def _search_orthants(cost: _BlackBox, site: _Site) -> _Outcome[_Site]:
    """Descend roughly from several sparse starts, and then all the way from the best."""
    origin = _first_basis(cost.normals, np.full(len(site.y), True))

    def descend(y: Array) -> _Site:
        y, _, basis, tableau = _enter(origin, y.copy())
        y[basis] = 0
        y[basis] = -tableau @ y
        start = cost.at(np.where(np.abs(y) > _CANCELLED * norm(y), y, 0))
        if start.E == math.inf:
            return start
        return _Bfgs(cost, _RESTART_GOAL, is_nonsmooth=True).descend(start, 1).point

    first = descend(_keep_largest(site.y, np.abs(site.y), _FIRST_CUT))
    sites = [first, site]
    if _is_sparse(cost.start.y):
        sites.append(descend(cost.start.y))
    restarts = round(_RESTARTS * cost.options.effort)
    if restarts and np.count_nonzero(first.y) <= _NARROW_SUPPORT:
        sites += map(descend, _sparse_starts(cost, site, restarts))
    best = min(sites, key=lambda found: found.E)
    return _Bfgs(cost, cost.goal, is_nonsmooth=True).descend(best, cost.options.Nit)


def _sparse_starts(cost: _BlackBox, site: _Site, count: int) -> list[Array]:
    """Return the cheapest single points, and as a third of the starts, the peaks of Cy."""
    screened = _shortlist(cost.problem, site.Cy[None], _SCREENED)
    singles = [math.copysign(1, site.Cy[j]) * _unit(j, len(site.y)) for j in screened]
    singles.sort(key=lambda y: cost.at(_project(y, cost.normals)).E)
    peaks = [_keep_largest(site.Cy, np.abs(site.Cy), 2**k) for k in range(count // 3)]
    return singles[: count - len(peaks)] + peaks


class _Site(NamedTuple):
    """A point on the ellipsoid, with the user's cost and gradient there, in scaled units."""

    y: Array
    Cy: Array
    E: float
    G: Array

    def slopes(self, G: Array) -> Array:
        """The gradient of the cost of y / sqrt(y'Cy), from the site's own G or one beside it."""
        return G - (self.y @ self.G) * self.Cy


class _Slopes(NamedTuple):
    steepest: Array  # The shortest admissible subgradient.
    above: Array  # The slopes just above and just below each zero weight.
    below: Array
    optimality: float


class _BlackBox:
    """The user's cost on the ellipsoid."""

    def __init__(self, ellipsoid: _Ellipsoid, start: Array, options: _Options) -> None:
        self.problem = ellipsoid.problem
        self.normals = ellipsoid.normals
        self.options = options
        self.goal = options.goal(_STATIONARY)
        self.start = self.at(start)
        _require_finite_start(self.start.E)
        self.floor = _GRADIENT_FLOOR * float(norm(self.start.G)) or 1.0

    def at(self, y: Array) -> _Site:
        y, Cy, _ = self.problem.on_ellipsoid(y)
        return _Site(y, Cy, *self.evaluate(y))

    def evaluate(self, y: Array) -> tuple[float, Array]:
        assert self.problem.cost
        if not np.isfinite(y).all():  # y'Cy was not positive.
            return math.inf, np.zeros(len(y))
        E, G = self.problem.cost(y * self.problem.scale)
        return E, G * self.problem.scale

    def rounding(self, site: _Site) -> float:
        scale = self.problem.scale
        return _cost_rounding(self.problem, site.y * scale, site.E, site.G / scale)

    def sides(self, y: Array, zeros: Array) -> tuple[Array, Array]:
        """Return the gradients a hair above and below zero, on the marked weights."""
        _, above = self.evaluate(np.where(zeros, _HAIR, y))
        _, below = self.evaluate(np.where(zeros, -_HAIR, y))
        return above, below

    def has_kinks(self, site: _Site) -> bool:
        sizes = np.abs(site.y)
        above, below = self.sides(site.y, sizes < sizes.max())
        if not (above.any() and below.any()):  # One side is outside the cost's domain.
            return False
        return bool((above - below).max() > _KINK * np.abs(site.G).max())

    def smooth_slopes(self, site: _Site) -> _Slopes:
        slopes = _project(site.slopes(site.G), self.normals)
        return _Slopes(slopes, slopes, slopes, self._relative(slopes, site))

    def nonsmooth_slopes(self, site: _Site) -> _Slopes:
        normals = self.normals
        above, below = map(site.slopes, self.sides(site.y, site.y == 0))
        pull = np.zeros(len(above))
        is_free = site.y != 0
        slopes = np.where(is_free, above, 0)
        for _ in range(_MULTIPLIER_STEPS):  # Newton's method on the multipliers of the constraints.
            pull += _least_squares(normals[:, is_free].T, slopes[is_free], _DEPENDENT) @ normals
            slopes = np.clip(0, np.minimum(below, above) - pull, above - pull)
            was_free = is_free
            is_free = (site.y != 0) | (slopes != 0)
            if np.array_equal(is_free, was_free):
                break
        beside_kinks = _KINK_SHARE * np.abs(slopes).max() / ((above - below).max() or math.inf)
        return _Slopes(slopes, above, below, max(self._relative(slopes, site), beside_kinks))

    def search_line(
        self, site: _Site, step: Array, slope: float, reach: float
    ) -> tuple[_Site | None, float]:
        """Return a lower site along the step, if one is found, and the step length."""
        best = None
        length = 0.0
        if not slope < 0:
            return best, length
        rounding = self.rounding(site)
        t = min(reach, 1.0)
        has_shrunk = False
        for _ in range(min(_LINE_TRIALS, self.options.Nit_inner)):
            y = site.y + t * step
            trial = self.at(np.where(np.abs(y) > _CANCELLED * np.abs(site.y), y, 0))
            rise = trial.E - site.E
            end_slope = trial.slopes(trial.G) @ step * (trial.Cy @ site.y)
            # Near a minimum the cost is lost in its rounding, but the slope still tells.
            if rise <= _ARMIJO * t * slope or (rise <= rounding and abs(end_slope) < -slope):
                if best and best.E + rounding < trial.E:
                    break
                best = trial
                length = t
                if has_shrunk or t >= reach or end_slope > _WOLFE * slope:
                    break
                t = min(_STRETCH * t, reach)
            elif best:
                break
            else:  # Go to the minimum of the parabola. At an infinite cost that is t = 0.
                share = t * slope / (t * slope - rise) / 2
                t *= min(max(share, _LEAST_SHRINK), 0.5)
                has_shrunk = True
        return best, length

    def off_any_saddle(self, site: _Site) -> _Site:
        """A stationary start may be a saddle. Return a site beside it, where there is any."""
        if len(self.normals) + 1 == len(site.y):
            return site
        (generic,) = base.generic_vectors(1, len(site.y))
        nudge = _project(generic, self.normals)
        size = math.copysign(_NUDGE * norm(site.y) / norm(nudge), site.y @ nudge)
        nudged = self.at(site.y + size * nudge)
        return nudged if nudged.E < math.inf else site

    def _relative(self, slopes: Array, site: _Site) -> float:
        return float(norm(slopes)) / max(float(norm(site.G)), self.floor)


class _Bfgs:
    """One descent towards an optimality. A smooth one stops early if it finds kinks."""

    def __init__(self, cost: _BlackBox, goal: float, is_nonsmooth: bool) -> None:
        self.cost = cost
        self.goal = goal
        self.is_nonsmooth = is_nonsmooth
        self.slopes_at = cost.nonsmooth_slopes if is_nonsmooth else cost.smooth_slopes
        self.earlier_E = math.inf  # At the last look at the progress.
        self.earlier_optimality = math.inf
        self.short_steps = 0

    def descend(
        self, site: _Site, iterations: int, record: Callable[[_Site], None] | None = None
    ) -> _Outcome[_Site]:
        """Descend, and `record` where each iteration starts."""
        cost = self.cost
        slopes = self.slopes_at(site)
        if slopes.optimality <= self.goal and not self.is_nonsmooth:
            if cost.has_kinks(site):
                return _Outcome(site, _Stop.NONSMOOTH, math.inf)
            site = cost.off_any_saddle(site)
            slopes = self.slopes_at(site)
        model = _OrthantModel(cost) if self.is_nonsmooth else _SmoothModel(cost)
        limit = max(_RUNAWAY * _FREE_CANCELLATION, 2 * cost.problem.cancellation(site.y))
        steps = min(_QUASI_STEPS, cost.options.Nit_inner)

        for taken in range(steps * iterations):
            step = model.step(site, slopes.steepest)
            slope = float(slopes.steepest @ step)
            negligible_gain = _LAST_GAIN * self.goal**2 * self._cost_scale(site)
            if slopes.optimality <= self.goal and not -slope > negligible_gain:
                return _Outcome(site, _Stop.STATIONARY, slopes.optimality)
            if self.is_nonsmooth and cost.problem.cancellation(site.y) > limit:
                return _Outcome(site, _Stop.RUNAWAY, slopes.optimality)
            if record and taken % steps == 0:
                record(site)
            is_idle = False
            if taken % _QUASI_STEPS == 0:
                is_idle = self._look_at_progress(site, slopes.optimality)
                if taken and isinstance(model, _OrthantModel):
                    model.measure_afresh()

            new, length = cost.search_line(site, step, slope, self._reach(site, step))
            is_stuck = is_idle or not (new or model.pairs)
            if not self.is_nonsmooth and self._finds_kinks(site, new, length, is_stuck):
                return _Outcome(new or site, _Stop.NONSMOOTH, math.inf)
            if is_stuck:
                stop = _Stop.NONSMOOTH if self.is_nonsmooth else _Stop.STALLED
                return _Outcome(site, stop, slopes.optimality)
            if not new:
                model.pairs.clear()
                continue

            # Compare slopes on the side where the step was, so that no kink enters the model.
            old = slopes
            slopes = self.slopes_at(new)
            is_below = site.y + new.y < 0
            change = np.where(is_below, slopes.below - old.below, slopes.above - old.above)
            model.learn(new.y - site.y, new.Cy - site.Cy, change)
            site = new
        return _Outcome(site, _Stop.ITERATION_LIMIT, slopes.optimality)

    def _cost_scale(self, site: _Site) -> float:
        return max(abs(float(site.y @ site.G)), self.goal * self.cost.floor * float(norm(site.y)))

    def _look_at_progress(self, site: _Site, optimality: float) -> bool:
        """Say whether it has stalled. Steps within rounding are accepted, so that takes many."""
        least_gain = self.cost.rounding(site)
        if self.is_nonsmooth:
            least_gain += _CRAWL * self._cost_scale(site)
        is_idle = site.E > self.earlier_E - least_gain and optimality > self.earlier_optimality / 2
        self.earlier_E = site.E
        self.earlier_optimality = optimality
        return is_idle

    def _reach(self, site: _Site, step: Array) -> float:
        """Return the longest multiple of the step. Among kinks, no weight may change its sign."""
        if not self.is_nonsmooth:
            return _LONGEST_STEP
        return np.min(-site.y / step, initial=_LONGEST_STEP, where=site.y * step < 0)

    def _finds_kinks(self, site: _Site, new: _Site | None, length: float, is_stuck: bool) -> bool:
        """Test for kinks if it is stuck, and once when steps across a zero keep falling short."""
        fell_short = length < 1 and (not new or (new.y * site.y <= 0).any())
        if fell_short:
            self.short_steps += 1
        is_suspect = is_stuck or (fell_short and self.short_steps == _SHORT_STEPS)
        return bool(is_suspect) and self.cost.has_kinks(site)


class _Pair(NamedTuple):
    step: Array
    C_step: Array
    change: Array  # In the slopes.
    curvature: float


def _pair(step: Array, C_step: Array, change: Array) -> _Pair | None:
    """Return the pair, unless it shows no clear curvature."""
    curvature = float(step @ change)
    if curvature > _LEAST_CURVATURE * norm(step) * norm(change):
        return _Pair(step, C_step, change, curvature)
    return None


def _two_loop(X: Array, pairs: Sequence[_Pair], solve: _Solver) -> Array:
    """Multiply the rows of X by the inverse Hessian of BFGS, which starts from a scaled `solve`."""
    if not pairs:  # Nothing is known of the curvature, so go half way round to the far side.
        solved = solve(X)
        return solved / math.sqrt(max(X[0] @ solved[0], _TINY))
    weights = []
    for pair in reversed(pairs):
        weight = X @ pair.step / pair.curvature
        X = X - weight[:, None] * pair.change
        weights.append(weight)
    last = pairs[-1]
    solved = solve(np.vstack([X, last.change]))
    X = solved[:-1] * (last.curvature / (last.change @ solved[-1]))
    for pair, weight in zip(pairs, reversed(weights), strict=True):
        X += (weight - X @ pair.change / pair.curvature)[:, None] * pair.step
    return X


class _Memory:
    """The recent steps of a descent."""

    def __init__(self, cost: _BlackBox) -> None:
        self.cost = cost
        self.normals = cost.normals
        self.pairs: deque[_Pair] = deque(maxlen=_MEMORY)

    def learn(self, step: Array, C_step: Array, change: Array) -> None:
        pair = _pair(step, _project(C_step, self.normals), change)
        if pair:
            self.pairs.append(pair)


class _SmoothModel(_Memory):
    """All the weights move, in a metric whose ridge is fitted to the steps."""

    def __init__(self, cost: _BlackBox) -> None:
        super().__init__(cost)
        self.factoriser = _Factoriser(cost.problem)
        self.learnt = 0
        self.ridge = _LEAST_RIDGE
        self.solve = self._solver(self.ridge)

    def step(self, site: _Site, slopes: Array) -> Array:
        (step,) = -_two_loop(slopes[None], self.pairs, self.solve)
        return _project(step - (site.Cy @ step) * site.y, self.normals)

    def learn(self, step: Array, C_step: Array, change: Array) -> None:
        super().learn(step, C_step, change)
        self.learnt += 1
        has_doubled = self.learnt >= _FIRST_FIT and self.learnt.bit_count() == 1
        if not (has_doubled and self.pairs):
            return
        ridge = self._fitted_ridge()
        if self.ridge / _REFACTOR < ridge < self.ridge * _REFACTOR:
            return
        solve = self._solver(ridge)
        if self._misfit(ridge, solve) < self._misfit(self.ridge, self.solve):
            self.ridge = ridge
            self.solve = solve

    def _misfit(self, ridge: float, solve: _Solver) -> float:
        """The mean log of 1 / cos^2 between step and change, in the metric. 0 is a perfect fit."""
        steps, C_steps, changes, curvatures = map(np.array, zip(*self.pairs, strict=True))
        step_squares = ((C_steps + ridge * steps) * steps).sum(axis=1)
        change_squares = (solve(changes) * changes).sum(axis=1)
        return float(np.log(step_squares * change_squares / curvatures**2).mean())

    def _fitted_ridge(self) -> float:
        """Fit each recent change as a * C step + b * step, and return the median of b / a."""
        ridges = []
        for step, C_step, change, _ in list(self.pairs)[len(self.pairs) // 2 :]:
            a, b = _least_squares(np.array([C_step, step]).T, change)
            ridges.append(b / a if a > 0 else _MOST_RIDGE)
        return min(max(float(np.median(ridges)), _LEAST_RIDGE), _MOST_RIDGE)

    def _solver(self, ridge: float) -> _Solver:
        """Return a solver for C + ridge * I, or for I where a factor would cost too much."""
        if self.factoriser.cost > _FACTOR_STEPS:
            return lambda X: _project(X, self.normals)
        while True:
            solve = self.factoriser.solver(1.0, ridge, with_D=False)
            if solve:
                return _within(solve, self.normals)
            ridge *= _RIDGE_GROWTH
            if ridge > 1:
                raise _not_definite(self.cost.problem.D, "w'Cw is negative for some w")


class _OrthantModel(_Memory):
    """Some weights move, and none changes its sign."""

    def __init__(self, cost: _BlackBox) -> None:
        super().__init__(cost)
        self.hessian: _MeasuredHessian | None = None

    def measure_afresh(self) -> None:
        """A long descent shows that C is a poor guess at the curvature, so pay for the Hessian."""
        self.hessian = _MeasuredHessian(self.cost)
        while len(self.pairs) > 1:
            self.pairs.popleft()

    def step(self, site: _Site, slopes: Array) -> Array:
        """Go towards the model's minimum, and stop each weight that reaches zero on the way."""
        free = self._free_weights(site, slopes)
        frame = _orthonormal(np.vstack([self.normals[:, free], _unit_rows(site.y[None, free])]))
        y = site.y[free]
        signs = np.sign(np.where(y != 0, y, -slopes[free]))
        inverse = self._inverse(site, free, signs, frame)
        step, is_stopped = _stopping_step(y, signs, slopes[free], inverse)

        # Rounding in the model must not move the stopped weights, or spoil the constraints.
        step[is_stopped] = -y[is_stopped]
        step[~is_stopped] -= _least_squares(frame[:, ~is_stopped], frame @ step, _DEPENDENT)
        is_admissible = norm(frame @ step) < _CANCELLED * norm(step)
        if not (is_admissible and norm(step) > _CANCELLED * norm(y)):
            return np.zeros(len(slopes))
        return _embed(step, free, len(slopes))

    def _free_weights(self, site: _Site, slopes: Array) -> Array:
        """Only the steepest zeros enter. With no pairs all do, which is sure to descend."""
        sizes = np.abs(slopes)
        support = np.flatnonzero(site.y)
        if self.pairs:
            steep = np.where(sizes > sizes[support].max(), sizes, 0)
            sizes = _keep_largest(steep, sizes, len(support) + 2)
        return np.union1d(support, np.flatnonzero(sizes))

    def _inverse(self, site: _Site, free: Array, signs: Array, frame: Array) -> _Solver:
        """Return the inverse Hessian on the free weights, within the constraints."""
        if not self.pairs:
            return partial(_two_loop, pairs=[], solve=_within(np.copy, frame))
        kept = [p for p in self.pairs if norm(p.step[free]) >= _SAME_FACE * norm(p.step)]
        rows = np.array([[p.step[free], p.change[free]] for p in kept or [self.pairs[-1]]])
        on_face = (_pair(step, step, change) for step, change in _project(rows, frame))
        solve = self._first_guess(site, free, signs, frame)
        return partial(_two_loop, pairs=[pair for pair in on_face if pair], solve=solve)

    def _first_guess(self, site: _Site, free: Array, signs: Array, frame: Array) -> _Solver:
        """Return a solver for the Hessian that the pairs then correct."""
        if self.hessian and len(frame) < len(free) <= _MAX_MEASURED:
            Z = _complement(np.vstack([self.normals[:, free], _unit_rows(site.Cy[None, free])]))
            values, vectors = np.linalg.eigh(Z @ self.hessian.on(site, free, signs) @ Z.T)
            values = np.abs(values) + _LEAST_EIGENVALUE * np.abs(values).max() + _TINY
            axes = _project(vectors.T @ Z, frame)
            inverse = axes.T / values @ axes
            return lambda X: X @ inverse
        if len(free) <= _NARROW_SUPPORT:
            C, _ = self.cost.problem.blocks(free, free)
            inverse = np.linalg.inv(C + _SUPPORT_RIDGE * np.eye(len(free)))
            return _within(lambda X: X @ inverse, frame)
        return _within(np.copy, frame)


def _stopping_step(y: Array, signs: Array, slopes: Array, inverse: _Solver) -> tuple[Array, Array]:
    """Follow the Newton step. Where a weight reaches zero, hold it there and turn.

    Return the step, and which weights it stopped.
    """
    (move,) = -inverse(slopes[None])
    at_risk = _largest(-signs * move / (np.abs(y) + _TINY), _MOST_STOPS)
    if not (signs * (y + move) < 0).any():
        at_risk = at_risk[:1]
    columns = inverse(_unit(at_risk, len(y)))
    step = np.zeros(len(y))
    is_stopped = np.full(len(y), False)
    for _ in range(len(at_risk) + 1):
        is_shrinking = (signs * move < 0) & ~is_stopped
        reaches = np.where(is_shrinking, np.maximum(-(y + step) / move, 0), math.inf)
        j = reaches.argmin()
        step += min(reaches[j], 1) * move
        if reaches[j] >= 1:
            break
        is_stopped[j] = True
        column = columns[at_risk == j].ravel()
        if not len(column) or not column[j] > 0:
            break
        move = (1 - reaches[j]) * (move - move[j] / column[j] * column)
        columns = columns - np.outer(columns[:, j] / column[j], column)
    return step, is_stopped


class _MeasuredHessian:
    """The cost's Hessian within an orthant, from differences of gradients, a row at a time."""

    def __init__(self, cost: _BlackBox) -> None:
        self.cost = cost
        self.points = np.empty(0, np.intp)
        self.block = np.empty((0, 0))

    def on(self, site: _Site, free: Array, signs: Array) -> Array:
        """Return the Hessian of the Lagrangian on the free weights, which have these signs."""
        is_new = ~np.isin(free, self.points)
        if is_new.any():
            y = site.y.copy()
            y[free] += _HAIR * signs
            self._measure(y, free[is_new])
        order = np.argsort(self.points)
        places = order[np.searchsorted(self.points, free, sorter=order)]
        C, _ = self.cost.problem.blocks(free, free)
        return self.block[np.ix_(places, places)] - (site.y @ site.G) * C

    def _measure(self, y: Array, new: Array) -> None:
        self.points = np.append(self.points, new)
        _, G = self.cost.evaluate(y)
        rows = np.empty((len(new), len(self.points)))
        for row, j in zip(rows, new, strict=True):
            step = math.copysign(_DIFFERENCE * np.abs(y).max(), y[j])
            _, moved = self.cost.evaluate(y + step * _unit(j, len(y)))
            row[:] = (moved - G)[self.points] / step
        (self.block,) = _bordered([self.block], rows[None])


# ---- 7. be > 0: the search among local minima ---------------------------------------------------
#
# The cost has many local minima. This is a multistart local search for one with a low merit: the
# cost, plus a price for each non-zero and for weights that cancel. Cheap descents run on a working
# set of points. They start in turn from the most promising pair of points, and from a perturbation
# of the best minimum so far. The best minimum is then polished, and the working set revised until
# no point outside it wants to enter. `reduction` prunes that minimum by backward elimination.

_STATIONARY = 1e-6  # The optimality that counts as converged.
_ROUGH = 0.01  # The optimality at which minima are ranked. A looser one ranks them wrongly.
_AIM_MARGIN = 0.01  # A last descent aims at this share of the goal, so that the check agrees.
_NUDGE = 0.01  # A start is moved by this share, in case it is a saddle.

# Prices, as multiples of be. A long tail of small weights can lower the cost a little and triple
# the support. Large weights that cancel on close points make such a tail nearly free.
_NONZERO_PRICE = 0.1  # For each non-zero. A raised effort divides it, to lean to the lowest cost.
_REDUCED_PRICE = 0.25  # The same under `reduction`, which keeps fewer weights than "classic" does,
_REDUCED_PRICE_UNDER_W = 0.45  # and with constraints, where "classic" keeps fewer still.
_CANCELLATION_PRICE = 10.0  # For each decade beyond the free ratio: more than cancelling can gain.
_GENERIC_SHARE = 0.1  # This share of a generic vector's cancellation is free, if that is larger.
_HEADROOM = 100.0  # The free cancellation stays this far below where noise would stop a descent.
_SUSPECT = 30.0  # The search abandons a descent at this multiple of the free cancellation.

# Work is counted in multiply-adds, so that the same input always gives the same output.
_SEARCH_WORK = 4e7  # About 8 ms, for each unit of effort, where a search has most to gain.
_FULL_SIZE = 300  # A smaller problem has fewer minima, and gets less in proportion.
_TRIAL_WORK = 1.5e5  # What the Python around a descent costs.
_LEAST_GAP = 0.05  # Added to the gap that a search could close, as its lower end is rough.
_RITZ_VECTORS = 2  # They point out the first starts. One alone is easily caught by a lone variable.
_FIRST_SET = 96  # Points in the first working set, whose descents then take microseconds,
_SET_PER_CONSTRAINT = 3  # and more for each constraint, to give its basic weight a choice.
_CHEAPEST_SHARE = 0.4  # Of a working set's size, so many of the cheapest single points are added.
_WORK_PER_ENTRY = 300  # The second set has an entry for this much work, so gathering takes a tenth.
_MAX_SEARCH_SET = 1536  # Its blocks take 38 MB, and no longer stay in the cache.
_RECRUITS = 64  # A revision takes in this many points, and as many as the support has.
_NEARNESS = 1e-6  # Among recruits with no slope, this breaks the tie for those near the support.
_KEPT_MINIMA = 64  # Under W, `reduction` may need so many to find one with no small weight.
_FINALISTS = 4  # So many of them are polished in turn, if the best ones run away.
_CORRECTION = 0.6  # The l1 norm that a typical point needs to meet one constraint, roughly.
_JUMPS = (0.6, -0.6, 1e6)  # Weights that a perturbation tries, as multiples of |w|_2,
_LEAST_JUMP = 0.15  # and the least that it accepts. A smaller one would descend straight back.
_REPLACED_BASICS = 4  # It also tries to replace each of so many of the largest basic weights.

_GROWING = 0.3  # The optimality that will do while a wide support still grows.
_WIDE = 40  # Past this many weights, a Newton step costs more than a revision.
_GROWING_SHARE = 0.1  # A support still grows while this share of its size wants to enter.
_PRUNED_SHARE = 0.1  # Of the weights, in each round of `reduction`. More would lose sparse minima.
_FINE_PRUNING = 128  # A round also drops half of the weights beyond this many, as steps are dear.
_PRUNING_GOAL = 0.1  # The optimality at which the rounds are ranked.
_SALIENCY_RIDGE = 1e-12  # Keeps the Hessian behind the saliencies invertible.
_SALIENCY_SLACK = 1e-6  # The constraints are held there by a penalty with this slack.


def _minimise_sparse(ellipsoid: _Ellipsoid, start: _Point, given: Array, options: _Options) -> _Log:
    """`start` is admissible. `given` is the caller's, and is descended from if it is sparse."""
    problem = ellipsoid.problem
    if not problem.is_distinct.all():
        change = problem.on_distinct(start.y) - start.y  # Its product reads only a few rows.
        start = start.plus(problem.point(change)).normalised()
    outcome = _Search(ellipsoid, given, options).best_minimum(start)

    precision = problem.precision
    if outcome.stop is _Stop.RUNAWAY and precision.entries > precision.arithmetic:
        # Noise in C lets weights gain by cancelling. Charge for it, as Davidson's method does.
        charged = replace(problem, ridge=precision.noise_C * abs(problem.cost_of(outcome.point)))
        search = _Search(replace(ellipsoid, problem=charged), given, options)
        outcome = search.best_minimum(charged.on_ellipsoid(start.y))
        outcome = outcome._replace(point=problem.on_ellipsoid(outcome.point.y))

    _require_digits(problem, outcome.point)
    log = _log_of(problem, start, outcome.point, options)
    return log.close(outcome.stop, outcome.optimality, reduced=options.reduction)


def _first_sound(outcomes: Iterable[_Outcome[_Point]]) -> _Outcome[_Point]:
    """Return the first outcome that another start could not mend, or else the very first."""
    failures = []
    for outcome in outcomes:
        if outcome.stop not in (_Stop.RUNAWAY, _Stop.STALLED, _Stop.SMALL_WEIGHTS):
            return outcome
        failures.append(outcome)
    return failures[0]


class _Minimum(NamedTuple):
    """Where a rough descent on the working set ended."""

    merit: float
    iterate: _Iterate
    perturbations: Iterator[_Iterate]


class _Round(NamedTuple):
    """Where a round of pruning ended. The fields are in the order that ranks the rounds."""

    has_small: bool
    merit: float
    size: int
    iterate: _Iterate


class _Search:
    """The best minima so far, and the working set that they are on."""

    def __init__(self, ellipsoid: _Ellipsoid, given: Array, options: _Options) -> None:
        self.ellipsoid = ellipsoid
        self.problem = problem = ellipsoid.problem
        self.options = options
        M = len(ellipsoid.normals)
        leaning = max(options.effort, 1)
        self.price = _NONZERO_PRICE / leaning
        self.reduced_price = (_REDUCED_PRICE_UNDER_W if M else _REDUCED_PRICE) / leaning

        subspace = _Subspace(ellipsoid, _RITZ_VECTORS)
        self.lowest, self.ritz = subspace.sketch()
        self.is_unbounded = subspace.is_unbounded
        has_length = problem.c > problem.precision.entries
        self.single_costs = np.where(has_length, problem.d / problem.c, math.inf)
        self.corrections = _CORRECTION * math.sqrt(problem.N) * ellipsoid.normals
        self.starts = self._first_starts(given)

        basis = _first_basis(ellipsoid.normals, problem.is_distinct)
        blocks = problem.blocks(basis.points, basis.points)
        wanted = np.any([self._candidates(_FIRST_SET + _SET_PER_CONSTRAINT * M), *self.starts], 0)
        self.working_set = _WorkingSet(problem, basis, basis.points, blocks).revised(wanted)
        self.free = self._free_cancellation()
        self.limit = min(_RUNAWAY * self.free, problem.precision.most_cancellation)
        self.minima: list[_Minimum] = []  # The best first.
        self.work = 0.0

    def best_minimum(self, start: _Point) -> _Outcome[_Point]:
        """Search, and finish the best of what is found. It costs no more than the `start`."""
        problem = self.problem
        self._explore()
        found = (self.working_set.embed(minimum.iterate.y) for minimum in self.minima)
        finalists = list(itertools.islice(found, _FINALISTS))  # The others stay in `found`.
        ritz = self.ritz[0]  # With a small be, this may be better than any sparse point.
        is_trusted = problem.cancellation(ritz.y) < _SUSPECT * self.free
        if is_trusted and (not finalists or self._merit_of(ritz) < self.minima[0].merit):
            finalists.insert(0, ritz.y)

        outcome = _first_sound(map(self._polish, finalists or [start.y]))
        for rival in (self._best_single(), start):
            if rival and problem.undercuts(rival, outcome.point):
                outcome = self._polish(rival.y)
        if self.options.reduction and outcome.stop is not _Stop.TOO_WIDE:
            in_turn = itertools.chain([outcome.point.y], finalists[1:], found)
            outcome = _first_sound(map(self._prune, in_turn))
        return outcome._replace(stop=_Stop.UNBOUNDED) if self.is_unbounded else outcome

    def _merit(self, cost: float, cancellation: float, y: Array, price: float) -> float:
        """The one measure by which minima are ranked, for a `price` on each non-zero of y."""
        decades = math.log10(max(cancellation / self.free, 1.0))
        size = int(np.count_nonzero(y))
        return cost + self.problem.be * (price * size + _CANCELLATION_PRICE * decades)

    def _merit_of(self, point: _Point) -> float:
        cancellation = self.problem.cancellation(point.y)
        return self._merit(self.problem.cost_of(point), cancellation, point.y, self.price)

    # Exploring.

    def _first_starts(self, given: Array) -> list[Array]:
        """Return the caller's start if it is sparse, and the point where each Ritz vector peaks."""
        problem = self.problem
        starts = []
        if _is_sparse(given):
            given = _as_start(problem, given)
            if 0 < np.count_nonzero(given) <= _MAX_SUPPORT:
                starts.append(given)
        is_eligible = problem.is_distinct & (self.single_costs < math.inf)
        heights = np.where(is_eligible, self.ritz.Cy**2 / problem.c, 0)
        starts.extend(_unit(heights.argmax(axis=1), problem.N))
        return starts if self.options.effort else starts[:1]

    def _explore(self) -> None:
        """Descend from the starts, and then spend what the effort allows on a larger set."""
        for y in self.starts:
            self._try(self.working_set.enter(y))
        allowance = self._allowance()
        if self.work < allowance:
            largest = _MAX_SEARCH_SET if self.problem.is_stored else 0  # A row costs a product.
            self._widen(min(int(math.sqrt(allowance / _WORK_PER_ENTRY)), largest))
        pairs = self.working_set.pairs(self.corrections, self.lowest, self.free)
        while self.work < allowance:
            self._try(next(pairs))
            if self.minima and self.work < allowance:
                self._try(next(self.minima[0].perturbations))

    def _allowance(self) -> float:
        """No merit is below the lowest eigenvalue, so the gap to it is the most to be gained."""
        effort = self.options.effort
        merit = self.minima[0].merit if self.minima else math.inf
        gap = min(1, _LEAST_GAP + (merit - self.lowest) / max(abs(merit), abs(self.lowest)))
        return _SEARCH_WORK * min(self.problem.N / _FULL_SIZE, 1) * max(effort * gap, effort - 1)

    def _try(self, iterate: _Iterate) -> None:
        """Descend roughly, and keep the minimum if it is new and among the best."""
        limit = min(_SUSPECT * self.free, self.limit)
        end = self.working_set.descend(iterate, _ROUGH, self.options.Nit_inner, limit)
        self.work += end.work + _TRIAL_WORK
        price = self.price
        if end.stop in (_Stop.RUNAWAY, _Stop.STALLED):
            price += 1  # It found no minimum, and pays the most that the penalty could be.
        merit = self._merit(end.cost, end.cancellation, iterate.y, price)
        same = _ROUGH**2 * max(abs(merit), self.problem.be)  # What a rough descent leaves.
        if merit < math.inf and all(abs(merit - known.merit) > same for known in self.minima):
            new = _Minimum(merit, iterate, self.working_set.perturbations(iterate, self.free))
            self.minima = sorted([*self.minima, new], key=lambda kept: kept.merit)
            del self.minima[_KEPT_MINIMA:]

    def _candidates(self, size: int) -> Array:
        """Mark about `size` points that could serve a new minimum."""
        problem = self.problem
        penalties = _corrected(1, _lengths(self.corrections.T) ** 2, len(self.corrections))
        estimates = np.maximum(self.single_costs, self.lowest) + problem.be * penalties
        wanted = np.full(problem.N, False)
        wanted[_largest(-estimates, int(_CHEAPEST_SHARE * size))] = True
        wanted[_shortlist(problem, self.ritz.Cy, size)] = True
        return wanted

    def _widen(self, size: int) -> None:
        """Add the best minimum's steepest points and `size` candidates, and descend again."""
        old = self.working_set
        if len(old.members) == self.problem.N or not self.minima:
            return
        best = self.minima[0].iterate
        y = old.embed(best.y)
        signs = old.embed(best.signs)
        excesses = _excesses(self.ellipsoid, self.problem.on_ellipsoid(y), signs)
        wanted = _recruit(signs != 0, excesses) | self._candidates(max(size, _FIRST_SET))
        wanted[old.members] = True
        self.working_set = old.revised(wanted)
        self.minima = []
        self._try(self.working_set.enter(y))

    def _free_cancellation(self) -> float:
        """Allow for the starts, and for a generic admissible vector clear of C's main direction.

        The latter's ratio is huge for data far from the origin, where useful weights must cancel.
        """
        C = self.working_set.blocks.C
        members = self.working_set.members

        def ratio(y: Array) -> float:
            return C.diagonal() @ y**2 / max(y @ C @ y, _TINY)

        normals = _orthonormal(self.ellipsoid.normals[:, members])
        (generic,) = base.generic_vectors(1, len(C))
        generic = _project(generic, normals)
        generic = _project(generic, _orthonormal(_unit_rows((C @ generic)[None]), normals))
        needed = max(_GENERIC_SHARE * ratio(generic), *(ratio(y[members]) for y in self.starts))
        # Keep seven digits of y'Cy, and room for descents below where noise would stop them.
        room = self.problem.precision.most_cancellation / _HEADROOM
        return max(min(needed, _CONSTRAINT_ERROR / base.EPS, room), _FREE_CANCELLATION)

    # Finishing.

    def _best_single(self) -> _Point | None:
        """Return the cheapest single variable that is admissible, if any is."""
        is_admissible = _lengths(self.ellipsoid.normals.T) < _DEPENDENT
        costs = np.where(is_admissible, self.single_costs, math.inf)
        if costs.min() < math.inf:
            return self.problem.on_ellipsoid(_unit(costs.argmin(), self.problem.N))
        return None

    def _polish(self, start: Array) -> _Outcome[_Point]:
        """Descend, and revise the working set until no point outside it wants to enter.

        Under `reduction` it ends sooner, once more weights no longer pay.
        """
        problem = self.problem
        options = self.options
        goal = options.goal(_STATIONARY)
        limit = max(self.limit, 2 * problem.cancellation(start))
        y = _as_start(problem, start)
        # Newton's method would rest on a symmetric saddle, so begin a little to one side.
        y *= 1 + _NUDGE / max(math.sqrt(y @ y), 1) * np.sin(np.arange(problem.N))
        working_set = self.working_set
        wanted = y != 0
        is_growing = np.count_nonzero(y) > _WIDE and options.Nit > 1
        has_stalled = False
        last_merit = math.inf

        for _ in range(options.Nit):
            if np.count_nonzero(y) > _MAX_SUPPORT:
                return self._checked(y, _Stop.TOO_WIDE)
            if wanted[working_set.members].sum() < wanted.sum():
                working_set = working_set.revised(wanted)
            iterate = working_set.enter(y)
            aim = _GROWING if is_growing else _AIM_MARGIN * goal
            end = working_set.descend(iterate, aim, options.Nit_inner, limit)
            if end.stop is not _Stop.STATIONARY:  # Noise in C may be the cause.
                _check_precision(problem, working_set.blocks.C)
            if end.stop is _Stop.RUNAWAY:
                return self._checked(start, end.stop)
            _remove_perturbation(iterate, problem.be)
            y = working_set.embed(iterate.y)
            if options.reduction:
                merit = self._merit(end.cost, end.cancellation, y, self.reduced_price)
                if merit > last_merit:
                    break
                last_merit = merit

            point = problem.on_ellipsoid(y)
            signs = working_set.embed(iterate.signs)
            excesses = _excesses(self.ellipsoid, point, signs)
            optimality = excesses.max(initial=0)
            excesses[working_set.members] = np.minimum(excesses[working_set.members], 0)
            if excesses.max() > goal:
                wanted = _recruit(signs != 0, excesses)
                size = np.count_nonzero(y)
                is_growing = size > _WIDE and np.sum(excesses > aim) > _GROWING_SHARE * size
            elif is_growing:
                if options.reduction:
                    break
                is_growing = False
            elif end.stop is not _Stop.ITERATION_LIMIT:
                if optimality <= _STATIONARY:
                    return _Outcome(point, _Stop.STATIONARY, optimality)
                if has_stalled:
                    return _Outcome(point, _Stop.STALLED, optimality)
                has_stalled = True  # The first failure may come from removing the perturbation.
        return self._checked(y, _Stop.ITERATION_LIMIT)

    def _checked(self, y: Array, stop: _Stop) -> _Outcome[_Point]:
        point = self.problem.on_ellipsoid(y)
        return _Outcome(point, stop, _excesses(self.ellipsoid, point, np.sign(y)).max(initial=0))

    def _prune(self, y: Array) -> _Outcome[_Point]:
        """Drop the least useful weights in rounds, descend on the rest, and return the best."""
        problem = self.problem
        working_set = self.working_set.revised(y != 0)
        limit = max(self.limit, 2 * problem.cancellation(y))

        def settle(iterate: _Iterate, goal: float) -> tuple[_Descent, bool]:
            end = working_set.descend(iterate, goal, self.options.Nit_inner, limit, admit=False)
            _remove_perturbation(iterate, problem.be)
            w = iterate.y * working_set.blocks.scale
            return end, _has_small(w, self.options.tol.reduction)

        rounds: list[_Round] = []
        while y.any():
            iterate = working_set.enter(y)
            end, has_small = settle(iterate, _PRUNING_GOAL)
            size = int(np.count_nonzero(iterate.y))
            if rounds and size >= rounds[-1].size:  # The constraints need all that are left.
                break
            merit = self._merit(end.cost, end.cancellation, iterate.y, self.reduced_price)
            rounds.append(_Round(has_small, merit, size, iterate))
            # Later rounds will cost more than this one, and pay for a weight beyond the basis.
            least_merit = end.cost + problem.be * self.reduced_price * (len(iterate.basis) + 1)
            best = min(rounds)
            if not best.has_small and best.merit < least_merit:
                break
            kept = int((1 - _PRUNED_SHARE) * size) - max(size - _FINE_PRUNING, 0) // 2
            saliencies = working_set.saliencies(iterate, self.lowest)
            y = working_set.embed(_keep_largest(iterate.y, saliencies, kept))

        for chosen in sorted(rounds):  # The last digits can take a weight below the threshold.
            _, has_small = settle(chosen.iterate, _AIM_MARGIN * self.options.goal(_STATIONARY))
            if not has_small or min(rounds).has_small:
                break
        point = problem.on_ellipsoid(working_set.embed(chosen.iterate.y))
        excesses = _excesses(self.ellipsoid, point, working_set.embed(chosen.iterate.signs))
        optimality = excesses[point.y != 0].max(initial=0)
        stop = _Stop.STATIONARY if optimality <= _STATIONARY else _Stop.STALLED
        return _Outcome(point, _Stop.SMALL_WEIGHTS if has_small else stop, optimality)


def _as_start(problem: _Problem, y: Array) -> Array:
    """Move the weights to distinct points, and choose a sign, so that -y takes the same path."""
    y = problem.on_distinct(y)
    return y * np.sign(y[np.abs(y).argmax()])


def _recruit(in_support: Array, excesses: Array) -> Array:
    """Mark the support, and beside it the points with the steepest slopes."""
    count = _RECRUITS + int(in_support.sum())
    has_slope = excesses > _CANCELLED - 1
    if np.count_nonzero(has_slope & ~in_support) < count:
        # Banded matrices show no slope beyond the support's edge, so guess by index.
        index = np.arange(len(in_support))
        support = np.flatnonzero(in_support)
        nearest = support[np.searchsorted((support[1:] + support[:-1]) / 2, index)]
        excesses = np.maximum(excesses, -1) + _NEARNESS / (1 + np.abs(index - nearest))
    wanted = in_support.copy()
    wanted[_largest(np.where(in_support, -math.inf, excesses), count)] = True
    return wanted


class _Descent(NamedTuple):
    """How a descent ended, and the work that it took."""

    stop: _Stop
    cost: float
    cancellation: float
    work: float


class _WorkingSet:
    """The problem on some of the points, its members, held dense."""

    def __init__(self, problem: _Problem, basis: _Basis, members: Array, blocks: Array) -> None:
        self.problem = problem
        self.basis = basis  # Of the whole problem.
        self.members = members
        C, D = blocks
        self.blocks = _Blocks(C, D, problem.scale[members], problem.be, problem.precision.products)
        # The basic points are the first members, and stay there in every revision.
        self.origin = _Basis(np.arange(len(basis.points)), basis.tableau.take(members, axis=1))

    def revised(self, wanted: Array) -> _WorkingSet:
        """Return the set for the marked points. Those held already come first, and are not read."""
        is_new = self.problem.on_distinct(wanted) > 0
        is_new[self.basis.points] = True
        held = np.flatnonzero(is_new[self.members])
        is_new[self.members] = False
        new = np.flatnonzero(is_new)
        members = np.append(self.members[held], new)
        known = [A.take(held, axis=0).take(held, axis=1) for A in (self.blocks.C, self.blocks.D)]
        blocks = _bordered(known, self.problem.blocks(new, members))
        return _WorkingSet(self.problem, self.basis, members, blocks)

    def embed(self, values: Array) -> Array:
        """Spread the members' values over all the points."""
        return _embed(values, self.members, self.problem.N)

    def enter(self, y: Array) -> _Iterate:
        """Make an iterate of weights on all the points."""
        return _enter(self.origin, y[self.members])

    def descend(
        self, iterate: _Iterate, goal: float, steps: int, limit: float, admit: bool = True
    ) -> _Descent:
        """Move the iterate in place. Unless it may `admit` points, its support can only shrink."""
        total_work = 0.0
        while True:
            _restore_basic_weights(iterate)
            ending, cost, cancellation, taken, work = _newton_descent(
                self.blocks, iterate, float(goal), float(limit), admit, steps
            )
            steps -= taken
            total_work += work
            if ending != _PAUSED or not steps:
                break
        stops = {
            _ARRIVED: _Stop.STATIONARY,
            _PAUSED: _Stop.ITERATION_LIMIT,
            _STALLED: _Stop.STALLED,
            _RAN_AWAY: _Stop.RUNAWAY,
        }
        return _Descent(stops[ending], cost, cancellation, total_work)

    def saliencies(self, iterate: _Iterate, lowest: float) -> Array:
        """Estimate what w'Dw would lose without each weight, once the others made up for it."""
        support = np.flatnonzero(iterate.y)
        y = iterate.y[support]
        C = self.blocks.C[support][:, support]
        D = self.blocks.D[support][:, support]
        hessian = D - min(lowest, y @ D @ y) * C + _SALIENCY_RIDGE * np.eye(len(y))
        held = _unit_rows(np.vstack([iterate.tableau[:, support], C @ y]))
        hessian += held.T @ held * np.abs(hessian).max() / _SALIENCY_SLACK
        saliencies = y**2 / np.abs(np.linalg.inv(hessian).diagonal())
        saliencies[np.abs(y).argmax()] = math.inf
        return _embed(saliencies, support, len(iterate.y))

    def pairs(self, corrections: Array, lowest: float, free: float) -> Iterator[_Iterate]:
        """Yield, without end, each point with its best earlier partner, the cheapest pair first.

        The weights that restore the constraints bring w'Dw up to the `lowest` eigenvalue at least.
        """
        C, D, _, be, _ = self.blocks
        M = len(corrections)
        size = len(C)
        gram = corrections[:, self.members].T @ corrections[:, self.members]
        costs = np.empty(size)
        partners = np.zeros(size, np.intp)
        signs = np.zeros(size)
        _price_pairs(C, D, gram, be, M, float(lowest), float(free), costs, partners, signs)
        for point in itertools.cycle(np.argsort(costs)):
            y = np.zeros(size)
            y[partners[point]] = signs[point]
            y[point] = 1.0
            yield _enter(self.origin, y)

    def perturbations(self, iterate: _Iterate, free: float) -> Iterator[_Iterate]:
        """Yield, without end, the iterate with one more large weight, the cheapest first."""
        y, _, basis, tableau = iterate
        scale = self.blocks.scale
        w = y * scale
        # A row for each kind of jump: a set length, or as far as a large basic weight's zero.
        rows = np.argsort(-np.abs(w[basis]))[:_REPLACED_BASICS]
        jumps = np.vstack([np.outer(_JUMPS, norm(w) / scale), y[basis[rows], None] / tableau[rows]])

        new = np.abs(jumps * scale)
        is_far = (new > _LEAST_JUMP * norm(w)) & (y == 0)
        basic = np.abs(w[basis, None] - jumps[:, None] * (tableau * scale[basis, None]))
        w[basis] = 0
        l1 = np.abs(w).sum() + new + basic.sum(axis=1)
        l2 = w @ w + new**2 + (basic**2).sum(axis=1)
        squares = _forms_after_jumps(self.blocks.C, iterate, jumps)
        costs = _forms_after_jumps(self.blocks.D, iterate, jumps) / squares
        costs += self.blocks.be * l1**2 / l2
        costs[~(is_far & (squares * free > jumps**2))] = math.inf

        for point in itertools.cycle(np.argsort(costs.min(axis=0))):
            moved = _Iterate(*(part.copy() for part in iterate))
            moved.y[point] = jumps[costs[:, point].argmin(), point]
            yield moved


def _forms_after_jumps(A: Array, iterate: _Iterate, jumps: Array) -> Array:
    """Return y'Ay after each point's weight has jumped, and the basic weights have followed."""
    y, _, basis, T = iterate
    support = np.flatnonzero(y)
    Ay = y[support] @ A[support]
    slopes = Ay - Ay[basis] @ T
    curvatures = A.diagonal() + (T * (A[basis][:, basis] @ T - 2 * A[basis])).sum(axis=0)
    return y @ Ay + jumps * (2 * slopes + jumps * curvatures)


@base.inner
def _corrected[T: (float, Array)](count: int, square: T, M: int) -> T:
    """The penalty of `count` unit weights, and M small ones whose l1 norm has this square."""
    l1 = count + np.sqrt(np.abs(square))
    return l1 * l1 / (count + square / max(M, 1))


@base.jit
def _price_pairs(
    C: Array,
    D: Array,
    gram: Array,
    be: float,
    M: int,
    lowest: float,
    free: float,
    costs: Array,
    partners: Array,
    signs: Array,
) -> None:
    """For each point i, fill in the cheapest y = e_i + sign * e_j with j < i. The sign may be 0."""
    for i in range(len(C)):
        costs[i] = max(D[i, i] / C[i, i], lowest) + be * _corrected(1, gram[i, i], M)
        for j in range(i):
            for sign in (1.0, -1.0):
                apart = C[i, i] + C[j, j]
                square = apart + 2 * sign * C[i, j]
                cost = max((D[i, i] + D[j, j] + 2 * sign * D[i, j]) / square, lowest)
                if cost + be < costs[i] and square * free > apart:  # No penalty is below 1.
                    correction = gram[i, i] + gram[j, j] + 2 * sign * gram[i, j]
                    cost += be * _corrected(2, correction, M)
                    if cost < costs[i]:
                        costs[i] = cost
                        partners[i] = j
                        signs[i] = sign


# ---- 8. be > 0: the active-set Newton descent ---------------------------------------------------
#
# An active-set Newton method on the reduced gradient. It moves any weights on a working set to a
# local minimum, with exact zeros, and never raises the cost. docs/algorithms.md derives the model,
# with the same symbols: q = y'Dy, rho = |w|_1 / |w|_2^2, and the vectors b and u.
#
# With the signs held, the cost is smooth. The weights that have a sign are the active set. As in
# the simplex method, one of them for each constraint is basic: it follows from the others through
# the tableau. So each other point has a direction along which the constraints hold. A step admits
# the zero weights with the steepest slopes, builds a convex model along the active directions, and
# makes a projected search towards its minimum, which stops each weight that reaches zero.
#
# The kernels spell out their loops, since numba compiles array expressions slowly.

_LEAST_PIVOT = 1e-9  # A smaller entry of the tableau may be rounding.
_WORST_TABLEAU = 30.0  # A larger entry on an active point shows that it would make a better basis.
_PERTURBATION = 1e-9  # A basic weight is never zero, but this times be, so that no steps can cycle.
_PERTURBATION_SPREAD = 100.0  # Pivots pass that on to other weights, up to this much larger.
_SHIFT_GROWTH = 4.0  # The factor between tries at making the model convex,
_FIRST_SHIFT = _SHIFT_GROWTH**-3  # from this share of its concave part on.
_LONGEST_STEP = 256.0  # The most that a step is stretched.
_LINE_TRIALS = 60  # Step lengths are halved or doubled, so this spans all of float64's digits.
_LEAST_SQUARE_LEFT = 0.5  # A step that takes y'Cy below this has left the model far behind.
_IDLE_STEPS = 10  # It stalls after so many steps that gain only rounding,
_IDLE_PER_CONSTRAINT = 3  # and more for each constraint, whose pivots may gain nothing.
_STEP_OVERHEAD = 1e4  # What a step costs beside its loops, in multiply-adds,
_GATHER_WORK = 12  # and what an entry of the model does.
_FACTOR_SPEED = 12  # A factorisation's work is the cube of its size over this, as it vectorises.
_PAUSE_WORK = 1e9  # After this much work, about 0.2 s, a descent returns to let Ctrl-C in.

# Large weights that cancel on close points lower the penalty without making w sparse. They show
# in the cancellation ratio, sum(C_ii y_i^2), which is near y'Cy = 1 without that.
_FREE_CANCELLATION = 100.0  # A ratio that the merit accepts: opposite weights of about 7.
_RUNAWAY = 2e4  # At this multiple of it, a descent is stopped. y'Cy still has nine digits.
_PLUNGE = 2e4  # So is one whose cost falls this far beyond that limit, where C is null.

_ARRIVED, _PAUSED, _STALLED, _RAN_AWAY = range(4)  # How a kernel's descent can end.


class _Blocks(NamedTuple):
    """The scaled problem on a working set."""

    C: Array
    D: Array
    scale: Array
    be: float
    rounding: float  # In a product.


class _Basis(NamedTuple):
    """The constraints are ``tableau @ y = 0``, where ``tableau[:, points]`` is the identity."""

    points: Array
    tableau: Array


class _Iterate(NamedTuple):
    """Weights on a working set, the signs that they are held to, and their own basis."""

    y: Array
    signs: Array
    basis: Array
    tableau: Array


for _kind in (_Blocks, _Iterate):  # numba's fast dispatch tells tuples apart by their names alone.
    _kind.__name__ += f" of {__name__}"


class _Terms(NamedTuple):
    """The cost's ingredients at an iterate that has y'Cy = 1."""

    Cy: Array
    Dy: Array
    gradient: Array  # `_reduce_gradient` fills it in.
    n_active: int
    q: float
    l1: float
    l2: float  # Squared.
    cancellation: float


class _Model(NamedTuple):
    """Half the Hessian along the directions of the active weights that are not basic."""

    hessian: Array  # The lower triangle.
    concavity: Array  # The diagonal of the penalty's concave part.
    normal: Array  # Cy along the directions.
    followers: Array  # How each basic weight moves along each direction.


def _first_basis(normals: Array, is_eligible: Array) -> _Basis:
    points = np.zeros(len(normals), np.intp)
    tableau = normals.copy()
    for row, entries in enumerate(tableau):
        _pivot(tableau, points, row, np.where(is_eligible, np.abs(entries), 0).argmax())
    return _Basis(points, tableau)


def _enter(origin: _Basis, y: Array) -> _Iterate:
    """Make an iterate of y. A descent will set its basic weights to meet the constraints."""
    basis = origin.points.copy()
    tableau = origin.tableau.copy()
    if len(basis):
        largest = np.abs(y).argmax()  # That weight is kept, so it must not be basic.
        is_other = np.arange(len(y)) != largest
        for row in np.flatnonzero(basis == largest).tolist():
            _pivot_among(tableau, basis, row, is_other, _LEAST_PIVOT)
        is_other &= y != 0
        if is_other.sum() >= len(basis):  # The support may be able to meet the constraints itself.
            for row in np.flatnonzero(y[basis] == 0).tolist():
                _pivot_among(tableau, basis, row, is_other, 1 / _WORST_TABLEAU)
    return _Iterate(y, np.empty(len(y)), basis, tableau)


def _pivot_among(tableau: Array, basis: Array, row: int, is_eligible: Array, least: float) -> None:
    sizes = np.where(is_eligible, np.abs(tableau[row]), 0)
    if sizes.max() > least:
        _pivot(tableau, basis, row, sizes.argmax())


def _restore_basic_weights(iterate: _Iterate) -> None:
    """Set the basic weights so that the constraints hold, with zeros in place of rounding."""
    y, _, basis, tableau = iterate
    if len(basis):
        y[basis] = 0.0
        weights = -(tableau @ y)
        weights[weights**2 <= _CANCELLED**2 * (y @ y)] = 0.0
        y[basis] = weights


def _remove_perturbation(iterate: _Iterate, be: float) -> None:
    """Meet the constraints exactly, with zeros where only the perturbation left a weight."""
    y, signs, basis, tableau = iterate
    _restore_basic_weights(iterate)
    share = _PERTURBATION_SPREAD * _PERTURBATION * min(be, 1)
    least = max(share, base.EPS) * norm(y)
    keep = np.abs(y) > least
    if len(basis) and y[~keep].any():
        cleaned = _project(y[keep], _orthonormal(tableau[:, keep]))
        if norm(cleaned - y[keep]) < least:  # Otherwise the constraints need those weights.
            y[~keep] = 0.0
            y[keep] = cleaned
    np.sign(y, out=signs, where=y != 0)


@base.jit
def _newton_descent(
    blocks: _Blocks, iterate: _Iterate, goal: float, limit: float, admit: bool, steps: int
) -> tuple[int, float, float, int, float]:
    """Descend to the optimality `goal`, within a `limit` of cancellation, from an admissible y.

    Return how it ended, the cost and cancellation there, and the steps and work taken.
    """
    y, signs, basis, _ = iterate
    size = len(y)
    M = len(basis)
    last_y = np.empty(size)
    order = np.empty(size, np.intp)  # The active set comes first in it.
    cost = cancellation = math.inf
    taken = idle = 0
    work = shift = 0.0
    for j in range(size):
        signs[j] = np.sign(y[j])
        last_y[j] = y[j]

    while True:
        count = _settle_active_set(iterate, order, blocks.be)
        terms = _normalise(blocks, y, order[:count])
        if not (0 < terms.cancellation < limit and -terms.q < _PLUNGE * limit):
            for j in range(size):
                y[j] = last_y[j]
                signs[j] = np.sign(last_y[j])
            return _RAN_AWAY, cost, cancellation, taken, work
        cost = terms.q + blocks.be * terms.l1**2 / terms.l2
        cancellation = terms.cancellation
        for j in range(size):
            last_y[j] = y[j]
        if idle > _IDLE_STEPS + _IDLE_PER_CONSTRAINT * M:
            return _STALLED, cost, cancellation, taken, work
        if taken == steps or work > _PAUSE_WORK:
            return _PAUSED, cost, cancellation, taken, work

        _reduce_gradient(blocks, iterate, order[:count], terms)
        active = order[: _admit(blocks, iterate, order, terms, goal, admit)]
        if not len(active):
            return _ARRIVED, cost, cancellation, taken, work

        model = _newton_model(blocks, iterate, active, terms)
        free = len(model.normal)
        factor = np.empty((free, free))
        shift = shift / _SHIFT_GROWTH if shift > _FIRST_SHIFT else 0.0
        while shift < math.inf and not _factorise(model.hessian, shift, model.concavity, factor):
            shift = max(shift * _SHIFT_GROWTH, _FIRST_SHIFT)
        step = np.empty(len(active))
        stops = _projected_search(model, factor, iterate, active, terms.gradient, step)
        gain = _search_line(blocks, iterate, active, terms, step)

        noise = blocks.rounding * (1 + abs(terms.q)) * terms.cancellation
        idle = 0 if gain > noise else idle + 1
        taken += 1
        work += _STEP_OVERHEAD + size * (2 * count + (2 + stops) * M + _GATHER_WORK)
        work += _GATHER_WORK * len(active) ** 2 + free**2 * (free / _FACTOR_SPEED + 3 * stops)


@base.jit
def _pivot(tableau: Array, basis: Array, row: int, column: np.intp) -> None:
    """Make that column's point the basic one of the row."""
    inverse = 1 / tableau[row, column]
    for j in range(tableau.shape[1]):
        tableau[row, j] *= inverse
    for other in range(len(tableau)):
        if other != row and tableau[other, column] != 0:
            _add(tableau[other], -tableau[other, column], tableau[row])
    basis[row] = column


@base.inner
def _settle_active_set(iterate: _Iterate, order: Array, be: float) -> int:
    """List the active set in `order`, the basis first, and return its size.

    A weight that has reached zero leaves. If it is basic, an active point takes its place. Where
    none can, it stays, and passes through zero to a tiny weight of the other sign.
    """
    y, signs, basis, tableau = iterate
    M = count = len(basis)
    tiny = _PERTURBATION * min(be, 1.0) * math.sqrt(_dot(y, y))
    for row in range(M):
        order[row] = basis[row]
    for j in range(len(y)):
        if y[j] != 0:
            for i in basis:
                if i == j:
                    break
            else:
                order[count] = j
                count += 1

    for row in range(M):
        basic = order[row]
        best = row
        pivot = _WORST_TABLEAU if y[basic] else _LEAST_PIVOT
        for place in range(M, count):
            if abs(tableau[row, order[place]]) > pivot:
                best = place
                pivot = abs(tableau[row, order[place]])
        if best != row:
            _pivot(tableau, basis, row, order[best])
            order[row] = order[best]
            order[best] = basic
            if y[basic] == 0:
                count -= 1
                order[best] = order[count]
        elif y[basic] == 0:
            y[basic] = math.copysign(tiny * (1 + basic * _GOLDEN % 1), -signs[basic])
    for j in range(len(y)):
        signs[j] = np.sign(y[j])
    return count


@base.inner
def _normalise(blocks: _Blocks, y: Array, active: Array) -> _Terms:
    """Scale y on to the ellipsoid, and take its products."""
    Cy = np.empty(len(y))
    Dy = np.empty(len(y))
    for j in range(len(y)):
        Cy[j] = Dy[j] = 0.0
    for i in active:
        _add(Cy, y[i], blocks.C[i])
        _add(Dy, y[i], blocks.D[i])
    factor = 1 / np.sqrt(_dot(y, Cy))
    for j in range(len(y)):
        y[j] *= factor
        Cy[j] *= factor
        Dy[j] *= factor
    q = l1 = l2 = cancellation = 0.0
    for i in active:
        q += y[i] * Dy[i]
        l1 += abs(blocks.scale[i] * y[i])
        l2 += (blocks.scale[i] * y[i]) ** 2
        cancellation += blocks.C[i, i] * y[i] ** 2
    return _Terms(Cy, Dy, np.empty(len(y)), len(active), q, l1, l2, cancellation)


@base.inner
def _reduce_gradient(blocks: _Blocks, iterate: _Iterate, active: Array, terms: _Terms) -> None:
    """Fill in half the slope along each direction. A zero weight's own l1 term is left out."""
    y, signs, basis, tableau = iterate
    scale = blocks.scale
    Cy = terms.Cy
    gradient = terms.gradient
    rho = terms.l1 / terms.l2
    for j in range(len(y)):
        pull = blocks.be * rho * scale[j] * (signs[j] - rho * scale[j] * y[j])
        gradient[j] = terms.Dy[j] - terms.q * Cy[j] + pull

    # Rounding in y'Dy leaves a multiple of Cy, which is large if the weights cancel. Fit it.
    along = square = 0.0
    for j in active[len(basis) :]:
        slope = gradient[j]
        normal = Cy[j]
        for row in range(len(basis)):
            slope -= tableau[row, j] * gradient[basis[row]]
            normal -= tableau[row, j] * Cy[basis[row]]
        along += slope * normal
        square += normal * normal
    _add(gradient, -along / square, Cy)
    for row in range(len(basis)):
        _add(gradient, -gradient[basis[row]], tableau[row])


@base.inner
def _admit(
    blocks: _Blocks, iterate: _Iterate, order: Array, terms: _Terms, goal: float, admit: bool
) -> int:
    """Give signs to the zero weights with the steepest slopes, and list them after the active ones.

    Return the new size of the active set, or 0 if the point is stationary.
    """
    y, signs, basis, tableau = iterate
    scale = blocks.scale
    gradient = terms.gradient
    M = len(basis)
    count = terms.n_active
    threshold = blocks.be * terms.l1 / terms.l2
    noise = residual = 0.0
    for i in order[:count]:
        noise += blocks.rounding * (1 + abs(terms.q)) * abs(y[i])
    for i in order[M:count]:
        residual = max(residual, (abs(gradient[i]) - noise) / (threshold * scale[i]))

    # A point enters only if its slope is steeper than those that the active set has left.
    bar = threshold * (1 + max(goal, residual))
    gains = np.empty(len(y))
    end = count
    for j in range(len(y)):
        if admit and abs(gradient[j]) > bar * scale[j] + noise and signs[j] == 0:
            length = scale[j] ** 2
            for row in range(M):
                length += (tableau[row, j] * scale[order[row]]) ** 2
            order[end] = j
            gains[end] = (abs(gradient[j]) - threshold * scale[j]) ** 2 / length
            end += 1
    if end == count and residual <= goal:
        return 0

    size = min(end, count + 2 + (count - M) // 3)  # More at once only makes more leave again.
    for place in range(count, size):
        best = place
        for other in range(place, end):
            if gains[other] > gains[best]:
                best = other
        j = order[best]
        order[best] = order[place]
        gains[best] = gains[place]
        order[place] = j
        signs[j] = -np.sign(gradient[j])
        gradient[j] += signs[j] * threshold * scale[j]
    return size


@base.inner
def _newton_model(blocks: _Blocks, iterate: _Iterate, active: Array, terms: _Terms) -> _Model:
    """The model is exact for steps with c'step = 0, and has positive curvature along y.

    Here i and j are places in the active set, where the M basic weights come first.
    """
    C, D, scale, be, _ = blocks
    q = terms.q
    rho = terms.l1 / terms.l2
    size = len(active)
    M = len(iterate.basis)
    b = np.empty(size)
    c = np.empty(size)
    u = np.empty(size)
    for i in range(size):
        point = active[i]
        sigma = iterate.signs[point]
        w = scale[point] * iterate.y[point]
        b[i] = scale[point] * (sigma - 2 * rho * w)
        c[i] = terms.Cy[point]
        u[i] = terms.Dy[point] - q * c[i] - be * rho * scale[point] * (sigma - rho * w)

    H = np.empty((size, size))
    for i in range(size):
        point = active[i]
        bend = be / terms.l2 * b[i]
        for j in range(size if M else i + 1):  # With no basis, the lower triangle will do.
            other = np.uintp(active[j])  # An unsigned index needs no test for wrapping round.
            smooth = D[point, other] - q * C[point, other]
            H[i, j] = smooth + bend * b[j] - u[i] * c[j] - c[i] * u[j]
        H[i, i] -= be * (rho * scale[point]) ** 2

    # Take the rows of H, and then its columns, along the directions.
    free = size - M
    hessian = np.empty((free, free))
    followers = np.empty((M, free))
    concavity = np.empty(free)
    normal = np.empty(free)
    stiffest = 0.0
    for i in range(free):
        row = H[M + i]
        length = scale[active[M + i]] ** 2
        normal[i] = c[M + i]
        for basic in range(M):
            followers[basic, i] = -iterate.tableau[basic, active[M + i]]
            normal[i] += followers[basic, i] * c[basic]
            length += (followers[basic, i] * scale[active[basic]]) ** 2
            _add(row, followers[basic, i], H[basic])
        for j in range(i + 1):
            hessian[i, j] = row[M + j]
        for basic in range(M):
            for j in range(i + 1):
                hessian[i, j] += row[basic] * followers[basic, j]
        concavity[i] = be * rho**2 * length
        stiffest = max(stiffest, abs(hessian[i, i]) + concavity[i])

    # Add a multiple of cc', as stiff as the stiffest direction.
    stiffest /= _dot(normal, normal)
    for i in range(free):
        weight = stiffest * normal[i]
        for j in range(i + 1):
            hessian[i, j] += weight * normal[j]
    return _Model(hessian, concavity, normal, followers)


@base.inner
def _projected_search(
    model: _Model, factor: Array, iterate: _Iterate, active: Array, gradient: Array, step: Array
) -> int:
    """Fill in a step towards the model's minimum that stops each weight that reaches zero.

    In the coordinates of the Cholesky factor a stop is one more projection, so one factorisation
    serves any number of them. The first keeps the step tangent. Return how many there were.
    """
    y, signs, _, _ = iterate
    M, free = model.followers.shape
    most = min(free, 2 + int(_PAUSE_WORK / free**2))
    stops = np.empty((most, free))  # The normal of each.
    rest = np.empty(free)  # What is left of the Newton step, in the factor's coordinates.
    move = np.empty(M + free)  # The same on the active weights.
    free_move = move[M:]
    freedom = np.empty(M + free)  # It is 1 for each weight, and 0 once that has stopped.
    for i in range(M + free):
        step[i] = 0.0
        freedom[i] = 1.0
    for i in range(free):
        stops[0, i] = model.normal[i]
        rest[i] = -gradient[active[M + i]]
    _solve_lower(factor, rest)

    for count in range(1, most):
        stop = stops[count - 1]
        _solve_lower(factor, stop)
        for earlier in range(2 * count - 2):  # Twice, in case the first round cancels.
            row = stops[earlier % (count - 1)]
            _add(stop, -_dot(row, stop) / (_dot(row, row) + _TINY), row)
        _add(rest, -_dot(stop, rest) / (_dot(stop, stop) + _TINY), stop)

        # Solve with the factor's transpose, to leave its coordinates.
        for i in range(free):
            free_move[i] = rest[i]
        for i in range(free - 1, -1, -1):
            free_move[i] *= freedom[M + i] / factor[i, i]
            solved = free_move[i]
            for j in range(i):
                free_move[j] -= solved * factor[i, j]
        for basic in range(M):
            move[basic] = freedom[basic] * _dot(model.followers[basic], free_move)

        blocking = 0
        reach = 1.0
        for i in range(M + free):
            sign = signs[active[i]]
            weight = y[active[i]] + step[i]
            if sign * move[i] < 0 and sign * (weight + reach * move[i]) < 0:
                blocking = i
                reach = max(-weight / move[i], 0.0)
        _add(step, reach, move)
        if reach == 1:
            return count

        freedom[blocking] = 0.0
        step[blocking] = -y[active[blocking]]
        for i in range(free):
            rest[i] *= 1 - reach
            stops[count, i] = model.followers[blocking, i] if blocking < M else 0.0
        if blocking >= M:
            stops[count, blocking - M] = 1.0
    return most


@base.inner
def _solve_lower(L: Array, v: Array) -> None:
    """Solve with a lower triangle, in place."""
    for i in range(len(v)):
        rest = v[i]
        for j in range(i):
            rest -= L[i, j] * v[j]
        v[i] = rest / L[i, i]


@base.inner
def _search_line(
    blocks: _Blocks, iterate: _Iterate, active: Array, terms: _Terms, step: Array
) -> float:
    """Move by the best multiple of the step that keeps the signs, and return the gain."""
    C, D, scale, be, _ = blocks
    y, signs, _, _ = iterate
    # The slope and curvature along the step of y'Cy, y'Dy, |w|_1 and |w|_2^2.
    slope_C = slope_D = slope_l1 = slope_l2 = 0.0
    curve_C = curve_D = curve_l2 = 0.0
    reach = _LONGEST_STEP
    for i in range(len(active)):
        point = active[i]
        d = step[i]
        Cd = C[point, point] * d / 2
        Dd = D[point, point] * d / 2
        for j in range(i):
            other = np.uintp(active[j])
            Cd += C[point, other] * step[j]
            Dd += D[point, other] * step[j]
        slope_C += 2 * d * terms.Cy[point]
        curve_C += 2 * d * Cd
        slope_D += 2 * d * terms.Dy[point]
        curve_D += 2 * d * Dd
        slope_l2 += 2 * d * y[point] * scale[point] ** 2
        curve_l2 += (d * scale[point]) ** 2
        slope_l1 += d * scale[point] * signs[point]
        if signs[point] * d < 0:
            reach = min(reach, -y[point] / d)

    # The change in cost is a sum of two ratios of quadratics, free of cancellation.
    q = terms.q
    penalty = terms.l1**2 / terms.l2
    t = min(reach, 1.0)
    length = gain = 0.0
    for _ in range(_LINE_TRIALS):
        square = 1 + t * (slope_C + t * curve_C)
        change = t * (slope_D - q * slope_C + t * (curve_D - q * curve_C)) / square
        rise = 2 * terms.l1 * slope_l1 - penalty * slope_l2 + t * (slope_l1**2 - penalty * curve_l2)
        change += be * t * rise / (terms.l2 + t * (slope_l2 + t * curve_l2))
        if -change > gain and square > _LEAST_SQUARE_LEFT:
            length = t
            gain = -change
            t = min(2 * t, reach)
        elif length:
            break
        else:
            t /= 2

    for i in range(len(active)):
        point = active[i]
        moved = y[point] + length * step[i]
        y[point] = moved if signs[point] * moved > _CANCELLED * abs(y[point]) else 0.0
    return gain


# ---- 9. be = 0: Davidson's method ---------------------------------------------------------------
#
# The block Davidson method for the lowest eigenvectors of D and C, where C may be singular. It
# solves the problem in a small admissible basis (Rayleigh-Ritz), and extends that by the residuals.
# If they shrink too slowly, a Cholesky factor of D - sigma * C preconditions them. It never starts
# from the caller's vector, which might be another eigenvector.

_EIGENVECTOR = 1e-9  # The relative residual that counts as converged.
_DIRECT = 100  # LAPACK is as quick with this few free dimensions, and needs no factor,
_DIRECT_SHARE = 25  # or if one eigenvector in so many is wanted.
_BLOCK_STEPS = 48  # Extensions in one iteration.
_SPARE_ROWS = 8  # A restart keeps two rows for each wanted vector, and this many,
_RESTART_GROWTH = 3  # once the basis has grown to this multiple of that.
_LOST_GAIN = 1e-5  # A residual may stay if it promises under this share of the eigenvalue.
_SKETCH_SIZE = 16  # A sketch starts from so many points, and more if N is large.
_SKETCH_STEPS = 16  # It takes at most so many steps, each a pass over C and D.
_SKETCH_ERROR = 0.2  # The relative residual at which it stops.
_PEAKS_SHARE = 0.4  # Of a shortlist of points, where some vectors peak. The rest is from all over.
_RATE_STEPS = 3  # The rate of convergence is measured over so many.
_CHEAP_FACTOR = 300  # Up to this size a dense factor costs no more than a step's Python,
_CHEAP_STEPS = 3  # so sigma moves up to the eigenvalue after every so many steps.
_SECOND_FACTOR = 4.0  # Convergence speeds up after a factor, so the next must save this much more.
_SIGMA_GROWTH = 8.0  # While D - sigma * C is not definite, sigma moves this much further down,
_SIGMA_TRIALS = 24  # up to so many times, which spans all of float64's digits.
_MAX_FACTOR = 12_000  # The largest dense factor: 1.2 GB.
_MAX_OPERATOR_FACTOR = 2048  # For operators, each row also costs a product.
_MAX_BANDWIDTH = 4000  # A sparse factor fills about the square of its bandwidth densely.
_FACTOR_OVERHEAD = 3  # Any factor costs as much as so many steps, to build and to use.
_ROWS_PER_STEP = 100  # A dense one costs a further step for so many rows.
_ROW_WORK = 100  # A sparse step's multiply-adds for each row,
_STEP_WORK = 1e6  # and what its Python costs.


def _minimise_davidson(ellipsoid: _Ellipsoid, start: _Point, options: _Options) -> _Log:
    problem = ellipsoid.problem
    subspace = _Subspace(ellipsoid, 1)
    points, stop = subspace.converge(options)
    point = points[0] if len(points) and stop is not _Stop.UNBOUNDED else start
    # A start that is as low is an answer too, even if the eigenvalue is repeated.
    is_answer = subspace.error(start) <= options.goal(_EIGENVECTOR)
    if problem.undercuts(start, point) or (is_answer and not problem.undercuts(point, start)):
        point = start
    if stop is not _Stop.UNBOUNDED:
        _require_digits(problem, point)
    return _closed(_log_of(problem, start, point, options), stop, subspace.error(point))


def _lowest_components(ellipsoid: _Ellipsoid, starts: Array, options: _Options) -> list[_Log]:
    """Find all the eigenvectors together, with the starts' signs, unless the cost is unbounded."""
    problem = ellipsoid.problem
    subspace = _Subspace(ellipsoid, len(starts))
    points, stop = subspace.converge(options)
    if stop is _Stop.UNBOUNDED:
        return []
    if len(points) < len(starts):
        raise _rank_error(problem, len(starts), len(points))
    logs = []
    largest_cost = abs(problem.cost_of(points[0]))
    for k, error in enumerate(subspace.errors(points)):
        point = points[k]
        _require_digits(problem, point, largest_cost)
        side = math.copysign(1, starts[k] / problem.scale @ point.Cy)
        w = _without_minus_zeros(point.y * problem.scale * side)
        logs.append(_closed(_Log(w, problem.cost_of(point) * problem.unit, options), stop, error))
    return logs


def _closed(log: _Log, stop: _Stop, error: float) -> _Log:
    """The check on the point that is returned has the last word."""
    is_converged = error <= _EIGENVECTOR and stop is not _Stop.UNBOUNDED
    return log.close(_Stop.STATIONARY if is_converged else stop, error)


class _Ritz(NamedTuple):
    """The lowest eigenpairs in a basis, found with D + shift * C + ridge * I as the metric."""

    values: Array
    weights: Array
    shift: float
    ridge: float

    @property
    def lowest(self) -> float:
        return self.values[0]


class _Subspace:
    """A search space for the `wanted` lowest admissible eigenvectors, and their Ritz pairs."""

    def __init__(self, ellipsoid: _Ellipsoid, wanted: int) -> None:
        self.problem = ellipsoid.problem
        self.normals = ellipsoid.normals
        self.wanted = wanted
        self.basis = _Points.none(self.problem.N)
        self.projected = np.empty((3, 0, 0))  # The diagonal of C, then C and D, in the basis.
        self.ritz = self.previous = _Ritz(np.empty(0), np.empty((0, 0)), _LEAST_SHIFT, 0.0)
        self.factoriser = _Factoriser(self.problem)
        self.solve: _Solver | None = None  # The preconditioner.
        self.history: list[float] = []  # Errors over their goal, since the last factorisation.

    @property
    def is_unbounded(self) -> bool:
        return self.ritz.shift > self.problem.precision.largest_shift

    def sketch(self) -> tuple[float, _Points]:
        """Return the lowest eigenvalue and the wanted points, roughly. They show what matters."""
        problem = self.problem
        probe = problem.probe
        size = _SKETCH_SIZE + math.isqrt(problem.N) // 2 + 2 * (self.wanted + len(self.normals))
        self._seed(size)
        if problem.C_is_nearly_diagonal:
            self._add_krylov_space()
        if not len(self.ritz.values):
            point = problem.on_ellipsoid(_project(probe.y, self.normals))
            return point.q, _Points.of(point)

        typical = probe.y @ probe.Dy / max(probe.y @ probe.Cy, _TINY)
        may_factorise = self.factoriser.is_sparse  # A dense factor would outweigh the search.
        for _ in range(_SKETCH_STEPS):
            lowest = self.ritz.lowest
            points = self.basis.combined(self.ritz.weights)
            residuals = _project(points.Dy - self.ritz.values[:, None] * points.Cy, self.normals)
            tolerance = _SKETCH_ERROR * max(problem.be, min(abs(lowest), typical - lowest))
            excess = _uncertainty(residuals, points) / tolerance
            if excess <= 1 or not self._expand(residuals, points, excess, may_factorise):
                break
        return lowest, points

    def converge(self, options: _Options) -> tuple[_Points, _Stop]:
        """Return the eigenvectors, with fresh products, and why it went no further."""
        problem = self.problem
        goal = options.goal(_EIGENVECTOR)
        free = problem.N - len(self.normals)
        wants_many = _DIRECT_SHARE * self.wanted >= free and self.factoriser.fits_densely
        self._seed(problem.N if free <= _DIRECT or wants_many else 0)
        record = math.inf
        for _ in range(options.Nit):
            is_exhausted = self._refine(goal / 2, min(options.Nit_inner, _BLOCK_STEPS))
            points = problem.multiply(self.ritz.weights @ self.basis.y)
            if not len(points):
                return points, _Stop.UNBOUNDED if self.is_unbounded else _Stop.STALLED
            points = points.combined(np.linalg.inv(np.linalg.cholesky(points.y @ points.Cy.T)))
            error = self.errors(points).max()
            if error <= goal or is_exhausted or record <= error <= _EIGENVECTOR:
                return points, _Stop.STALLED
            record = min(record, error)
        return points, _Stop.ITERATION_LIMIT

    def error(self, point: _Point) -> float:
        return self.errors(_Points.of(point)).item()

    def errors(self, points: _Points) -> Array:
        """Return each relative residual, or less if it promises no gain beyond rounding.

        Where D - sigma * C is singular, its solver magnifies rounding, and residuals have a floor.
        """
        noise = self.problem.precision.product_noise(self.ritz.shift)
        residuals, errors = self._residuals(points, noise)
        if self.solve and errors.max() > _EIGENVECTOR:
            sizes = np.abs(np.vecdot(points.y, points.Dy))
            # The solver is for the lowest eigenvalue, and understates gains on smaller ones.
            gains = np.abs(np.vecdot(residuals, self.solve(residuals)))
            gains *= np.maximum(sizes[0] / sizes, 1)
            lost = np.minimum(noise * _lengths(points.y) ** 2, _LOST_GAIN * sizes)
            errors = np.fmin(errors, gains / lost * _EIGENVECTOR)
        return errors

    def _refine(self, goal: float, steps: int) -> bool:
        """Expand until the wanted vectors reach the goal. Say whether no expansion is left."""
        for _ in range(steps):
            points = self.basis.combined(self.ritz.weights)
            residuals, errors = self._residuals(points, 0.0)
            is_open = errors > goal
            if not is_open.any():
                break
            if self.solve and self._is_slow() and self.errors(points).max() <= _EIGENVECTOR:
                return True
            excess = errors.max() / goal
            if not self._expand(residuals[is_open], points.only(is_open), excess, True):
                return True
        return False

    def _residuals(self, points: _Points, noise: float) -> tuple[Array, Array]:
        """Return the projected residuals, and their sizes beside the terms and their rounding.

        That is the usual rounding, plus this `noise` for each unit of a point's length.
        """
        precision = self.problem.precision
        Y, CY, DY = points.stack
        DY = DY + self.ritz.ridge * Y
        values = np.vecdot(Y, DY)
        residuals, along = _project(np.array([DY - values[:, None] * CY, CY]), self.normals)
        # Each point is held to y'Cy = 1 and C-orthogonal to those before it, so multiples of their
        # Cy do not count. Rounding leaves large ones if the weights cancel.
        rest = residuals - _along_earlier(residuals, along)
        length_Y, length_CY, length_DY, length = _lengths(np.array([Y, CY, DY, rest]))
        terms = length_DY + np.abs(values) * length_CY
        rounding = (precision.size_D + self.ritz.shift) * length_Y
        rounding += precision.size_C * abs(values) * np.sqrt(self.problem.cancellations(Y))
        rounding *= _ROUNDINGS * precision.products
        rounding += noise * length_Y
        return residuals, length / (terms + rounding / _EIGENVECTOR)

    def _seed(self, size: int) -> None:
        """Start from the eigenvectors of a sample of `size` points, or else from generic vectors.

        A kernel's eigenvectors are close to those of a sample, which cost no full product.
        """
        problem = self.problem
        if size:
            index = _shortlist(problem, problem.probe.Dy[None], size)
            stack = np.array([np.diag(problem.c[index]), *problem.blocks(index, index)])
            Z = _complement(self.normals.take(index, axis=1))
            if len(self.normals):
                stack = Z @ stack @ Z.T
            sample = _rayleigh_ritz(problem, stack, self.wanted, _LEAST_SHIFT)
            self.ritz = self.ritz._replace(shift=sample.shift)
            self._append(_embed(_orthonormal(_unit_rows(sample.weights @ Z)), index, problem.N))
        if not len(self.basis) and size < problem.N:
            self._extend(base.generic_vectors(self.wanted, problem.N, seed=1))

    def _add_krylov_space(self) -> None:
        """A sample is blind to points that C does not tie to it. Powers of D reach them all.

        A cluster holds 1 / N of a generic vector, so the powers needed go as the logarithm of N.
        """
        problem = self.problem
        powers = np.empty((0, problem.N))
        vector = problem.probe.y
        for _ in range(math.ceil(math.log(problem.N))):
            row = _orthonormal(_unit_rows(problem.on_live(vector[None])), self.normals, powers)
            if not len(row):
                break
            powers = np.concatenate([powers, row])
            vector = problem.multiply(row).Dy.ravel() / np.maximum(problem.c, _TINY)
        self._extend(powers)

    def _is_slow(self) -> bool:
        """Whether reaching the goal at the recent rate would cost more than a factor."""
        history = self.history
        if self.factoriser.is_cheap:
            return len(history) >= _CHEAP_STEPS
        # A definite D nearly always needs a first factor, whereas kernel PCA only starts slowly.
        steps = _RATE_STEPS if self.ritz.lowest < 0 or self.solve else 1
        if len(history) < steps + 2:
            return False
        rate = math.log(min(history[:-steps]) / min(history)) / steps
        cost = self.factoriser.cost * (_SECOND_FACTOR if self.solve else 1)
        return math.log(history[-1]) > cost * (rate + _TINY)

    def _factorise(self, value: float, distance: float) -> None:
        """The lowest eigenvalue is below `value`, and probably within `distance` of it."""
        precision = self.problem.precision
        shift = self.ritz.shift
        self.history = []
        distance = max(distance, precision.ridge(shift))
        if not self.solve and not self.factoriser.is_cheap:
            distance = abs(value) or distance  # It keeps clear of failing, and suits a definite D.
        for sigma in value - distance * _SIGMA_GROWTH ** np.arange(_SIGMA_TRIALS):
            ridge = precision.ridge(max(shift, abs(sigma)))
            solve = self.factoriser.solver(-sigma, ridge, with_D=True)
            if solve:
                self.solve = _within(solve, self.normals)
                return

    def _expand(
        self, residuals: Array, points: _Points, excess: float, may_factorise: bool
    ) -> bool:
        """Extend the basis by the preconditioned residuals. Say whether that added anything."""
        self.history.append(excess)
        if may_factorise and self._is_slow():
            self._factorise(self.ritz.lowest, _uncertainty(residuals, points))
        if self.solve:
            residuals = self.solve(residuals)
        elif self.ritz.lowest < 0 and not self.factoriser.is_sparse:
            residuals = np.concatenate([residuals, self._misfits(points)])
        kept = 2 * self.wanted + _SPARE_ROWS
        if len(self.basis) > _RESTART_GROWTH * kept:
            self._restart(kept)
        return self._extend(residuals) and len(self.ritz.values) > 0

    def _misfits(self, points: _Points) -> Array:
        """Kernel PCA ends with w = a * Cw + b. The misfit is its residual, preconditioned free."""
        scale = self.problem.scale
        pair = np.array([points.y * scale, points.Cy / scale])
        w, Cw = pair - pair.sum(axis=2, keepdims=True) / len(scale)
        a = np.vecdot(w, Cw) / np.vecdot(Cw, Cw)
        return (w - a[:, None] * Cw) / scale

    def _restart(self, kept: int) -> None:
        # Keeping the previous vectors too preserves the pace of conjugate gradients.
        previous = self.previous.weights
        previous = _embed(previous, slice(previous.shape[1]), len(self.basis))
        lowest = _rayleigh_ritz(self.problem, self.projected, kept, self.ritz.shift).weights
        axes = _orthonormal(_unit_rows(np.vstack([lowest, previous])))
        self.basis = self.basis.combined(axes)
        self.projected = axes @ self.projected @ axes.T
        self.ritz = self.ritz._replace(weights=self.ritz.weights @ axes.T)

    def _extend(self, vectors: Array) -> bool:
        """Add what is new in the vectors, and say whether anything was."""
        rows = _orthonormal(_unit_rows(self.problem.on_live(vectors)), self.normals, self.basis.y)
        self._append(rows)
        return len(rows) > 0

    def _append(self, rows: Array) -> None:
        new = self.problem.multiply(rows)
        self.basis = self.basis.joined(new)
        new.y[:] *= self.problem.c  # So the three rows are products with diag(C), C and D.
        self.projected = _bordered(self.projected, new.stack @ self.basis.y.T)
        self.previous = self.ritz
        self.ritz = _rayleigh_ritz(self.problem, self.projected, self.wanted, self.ritz.shift)


def _uncertainty(residuals: Array, points: _Points) -> float:
    """Return about how far the first point's value may be from an eigenvalue."""
    return norm(residuals[0]) / norm(points[0].Cy)


def _along_earlier(rows: Array, axes: Array) -> Array:
    """Project each row on the span of its own axis and of those before it."""
    if len(rows) == 1:  # A QR factorisation would take a fifth of a small problem's time.
        frame = _unit_rows(axes).T
        return rows @ frame @ frame.T
    frame, _ = np.linalg.qr(axes.T)
    return np.tril(rows @ frame) @ frame.T


def _rayleigh_ritz(problem: _Problem, stack: Array, count: int, shift: float) -> _Ritz:
    """Return the lowest eigenpairs, from the diagonal of C, then C and D, in some basis.

    It solves the inverse problem, of C against D + shift * C, so that C may be singular.
    Vectors whose C-norm is noise are left out, and all are if the cost is unbounded.
    """
    precision = problem.precision
    gram, C, D = (stack + stack.mT) / 2  # Whitening would magnify any asymmetry.
    noise = _NOISE_MARGIN * precision.entries * precision.size_C
    axes = np.eye(len(C))
    is_clear = _cholesky(C, -max(noise, precision.stored * precision.size_C)) is not None
    if not is_clear:
        _check_precision(problem, C, gram)
        # On C's own axes, largest first, whitening keeps its null space's rounding to itself.
        axes = np.linalg.eigh(C).eigenvectors.T[::-1].copy()
        C, D = ((A + A.T) / 2 for A in (axes @ C @ axes.T, axes @ D @ axes.T))

    # The ridge biases the vectors, and needs its margin only where C is close to singular.
    share = 1 / _NOISE_MARGIN if is_clear else 1.0
    # Twice the shift that is just enough keeps the factor clear of being singular.
    while _cholesky(D + shift / 2 * C, share * precision.ridge(shift) / 2) is None:
        shift *= 2
    if shift > precision.largest_shift or not len(C):
        return _Ritz(np.empty(0), C[:0], shift, 0.0)

    ridge = share * precision.ridge(shift)
    whitened, whiten = _whiten(C, np.linalg.cholesky(D + shift * C + ridge * np.eye(len(C))))
    inverses, vectors = np.linalg.eigh(whitened)
    vectors = vectors.T @ whiten @ axes
    is_sound = inverses > noise * (vectors @ gram * vectors).sum(axis=1)
    lowest = np.flatnonzero(is_sound)[::-1][:count]
    weights = vectors[lowest] / np.sqrt(inverses[lowest, None])
    return _Ritz(1 / inverses[lowest] - shift, weights, shift, ridge)


def _within(solve: _Solver, normals: Array) -> _Solver:
    """Make a solver respect the constraints. Projecting afterwards would lose most of its step."""
    if not len(normals):
        return solve
    pulls = solve(normals)
    pulls = np.linalg.pinv(pulls @ normals.T, hermitian=True) @ pulls

    def constrained(X: Array) -> Array:
        solved = solve(X)
        return solved - solved @ normals.T @ pulls

    return constrained


class _Factoriser:
    """Makes solvers for of_C * C + ridge * I, with or without D, where the matrices allow it."""

    def __init__(self, problem: _Problem) -> None:
        self.problem = problem
        self.is_sparse = isinstance(problem.C, base.Sparse) and isinstance(problem.D, base.Sparse)
        largest = _MAX_FACTOR if problem.is_stored else _MAX_OPERATOR_FACTOR
        self.fits_densely = problem.N <= largest
        self.is_cheap = problem.is_stored and not self.is_sparse and problem.N <= _CHEAP_FACTOR

    @cached_property
    def cost(self) -> float:
        """About how many of Davidson's steps a factorisation is worth: inf if out of reach."""
        N = self.problem.N
        if not self.is_sparse:
            return _FACTOR_OVERHEAD + N / _ROWS_PER_STEP if self.fits_densely else math.inf
        C, D = self._sparse
        pattern = abs(C) + abs(D)
        place = np.argsort(reverse_cuthill_mckee(pattern, symmetric_mode=True))
        rows = np.repeat(place, np.diff(pattern.indptr))
        width = float(np.abs(rows - place[pattern.indices]).max(initial=0))
        if width > _MAX_BANDWIDTH:
            return math.inf
        return 2 * (_FACTOR_OVERHEAD + width**3 / (_STEP_WORK + _ROW_WORK * N))  # L and U.

    def solver(self, of_C: float, ridge: float, with_D: bool) -> _Solver | None:
        """Return a function that solves for each row, or None if the matrix is not definite."""
        scale = self.problem.scale
        unit = self.problem.unit
        # The caller's units save two passes over the matrices.
        factorise = self._sparse_solver if self.is_sparse else self._dense_solver
        solve = factorise(of_C * unit, ridge * unit / scale**2, with_D)
        if solve is None:
            return None
        return lambda Y: solve(Y / scale) * (unit / scale)

    def _dense_solver(self, of_C: float, ridges: Array, with_D: bool) -> _Solver | None:
        shifted = self.problem.C.rows(slice(None)) * of_C
        if with_D:
            shifted += self.problem.D.rows(slice(None))
        # The factor takes its place. In Fortran's order, our lower triangle is the upper one.
        if self.is_cheap:
            is_definite = _factorise(shifted, 1.0, ridges, shifted)
        else:
            _diagonals(shifted)[:] += ridges
            _, failure = lapack.dpotrf(shifted.T, clean=0, overwrite_a=1)
            is_definite = failure == 0
        triangle = partial(blas.dtrsv, shifted.T)

        def solve(X: Array) -> Array:
            if len(X) <= 2 or self.is_cheap:  # Then LAPACK's routine is slower than a loop.
                return np.array([triangle(triangle(x, trans=1)) for x in X])
            solved, _ = lapack.dpotrs(shifted.T, X.T)
            return solved.T

        return solve if is_definite else None

    def _sparse_solver(self, of_C: float, ridges: Array, with_D: bool) -> _Solver | None:
        C, D = self._sparse
        shifted = of_C * C + D if with_D else of_C * C
        shifted = (shifted + scipy.sparse.diags_array(ridges)).T.tocsc()
        try:  # With no pivoting it is a Cholesky factorisation, and U shows the inertia.
            lu = splu(shifted, "MMD_AT_PLUS_A", 0.0, options={"SymmetricMode": True})
        except RuntimeError:
            return None
        if np.array_equal(lu.perm_r, lu.perm_c) and lu.U.diagonal().min() > 0:
            return lambda X: lu.solve(X.T).T
        return None

    @cached_property
    def _sparse(self) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
        C = self.problem.C
        D = self.problem.D
        assert isinstance(C, base.Sparse) and isinstance(D, base.Sparse)
        return C.symmetric_part(), D.symmetric_part()


def _shortlist(problem: _Problem, features: Array, size: int) -> Array:
    """Return about `size` points: some where the features peak, the rest from all over."""
    if size >= problem.N:
        return np.arange(problem.N)
    wanted = np.full(problem.N, False)
    wanted[_spread(int((1 - _PEAKS_SHARE) * size), problem.N)] = True
    peaks_of_each = int(_PEAKS_SHARE * size / len(features)) + 1
    for heights in np.abs(features) / np.sqrt(np.maximum(problem.c, _TINY)):
        wanted[_largest(np.where(wanted, -1, heights), peaks_of_each)] = True
    return np.flatnonzero(wanted)


# ---- 10. The check and the record of a run ------------------------------------------------------
#
# The first-order (Karush-Kuhn-Tucker) conditions on fresh products, and what a run reports.

_MAX_SUPPORT = 4000  # Non-zero weights. The working set and Newton model then hold about 1 GB.
_ORTHOGONAL = 1e-9  # A result this close to C-orthogonal to the start takes its sign otherwise.


def _excesses(ellipsoid: _Ellipsoid, point: _Point, signs: Array) -> Array:
    """Return how far each slope exceeds what stationarity and rounding allow.

    Slopes are net of the multipliers, and in units of the l1 threshold. They may be 0 where the
    sign is set, and up to 1 elsewhere. This is the final check, so it shares no state with the
    descent.
    """
    problem = ellipsoid.problem
    y, Cy, Dy = point
    is_active = signs != 0
    w = y * problem.scale
    q = point.q
    rho = np.abs(w).sum() / (w @ w)
    thresholds = problem.be * rho * problem.scale
    slopes = (Dy - q * Cy) / thresholds + signs - rho * w

    frame = np.vstack([ellipsoid.normals, Cy]) / problem.scale
    frame /= np.maximum(norm(frame[:, is_active], axis=1, keepdims=True), _TINY)
    slopes -= _least_squares(frame[:, is_active].T, slopes[is_active], base.EPS) @ frame

    rounding = problem.precision.products * (1 + abs(q)) * np.abs(y).sum()
    excesses = np.abs(slopes) - np.where(is_active, 0, 1) - _ROUNDINGS * rounding / thresholds
    excesses[~problem.is_distinct & ~is_active] = -1  # Duplicates and null points never enter.
    return excesses


class _Stop(enum.Enum):
    """Why a run stopped."""

    STATIONARY = "Converged to a stationary point"
    SMALL_CHANGES = "Stopped because the changes fell below tol"
    ZERO_GRADIENT = "Stopped where the projected gradient is zero"
    ITERATION_LIMIT = "Not converged: reached the iteration limit Nit"
    STALLED = "Not converged: stalled, with no lower point that rounding can tell apart"
    NONSMOOTH = "Not converged: stalled on errfun's kinks. Smooth those like a group lasso's"
    RUNAWAY = (
        "Not converged: the cost falls as weights on nearly dependent points grow and cancel. This "
        "is the best point before that. Add a ridge to D, use max_support, or ask for fewer "
        "components. If C and D came from float32, compute them in float64"
    )
    UNBOUNDED = "Not converged: the cost falls without bound where C is singular. Add a ridge to C"
    TOO_WIDE = f"Not converged: over {_MAX_SUPPORT} weights are not zero. Raise be, or use be = 0"
    SMALL_WEIGHTS = "Not converged: weights below tol[2] are left, as no point can do without them"


class _Outcome[P](NamedTuple):
    """Where a solver ended, and how."""

    point: P
    stop: _Stop
    optimality: float


class _Log:
    """The accepted points of one run, in the caller's units, and how it ended."""

    stop: _Stop
    optimality: float
    message: str

    def __init__(self, w: Array, cost: float, options: _Options) -> None:
        self.points = [w]
        self.costs = [cost]
        self.verbose = options.verbose

    @property
    def w(self) -> Array:
        return self.points[-1]

    @property
    def cost(self) -> float:
        return self.costs[-1]

    @property
    def converged(self) -> bool:
        return self.stop in (_Stop.STATIONARY, _Stop.SMALL_CHANGES, _Stop.ZERO_GRADIENT)

    def add(self, w: Array, cost: float, rounding: Callable[[], float] = lambda: 0.0) -> None:
        """A rise within `rounding()` is logged as no change. Any larger one shows."""
        rise = cost - self.cost
        is_rounding = rise > 0 and rise <= rounding()
        self.costs.append(self.cost if is_rounding else cost)
        self.points.append(w)
        if self.verbose:
            print(f"{len(self.costs) - 1:5d}  {self.summary()}", flush=True)

    def summary(self) -> str:
        return f"cost {self.cost:.10g}, {np.count_nonzero(self.w)} non-zeros"

    def close(self, stop: _Stop, optimality: float, reduced: bool = False) -> Self:
        self.stop = stop
        self.optimality = float(optimality)
        where = ", on the weights left" if reduced else ""
        self.message = f"{stop.value}{where} (optimality {optimality:.1e})."
        return self


def _log_of(problem: _Problem, start: _Point, point: _Point, options: _Options) -> _Log:
    """Log the start and the answer, for the built-in cost, which are both in scaled units."""
    log = _Log(start.y * problem.scale, problem.cost_of(start) * problem.unit, options)
    if point is start:
        return log
    # The cost is even: take the side that the start is on, so that -w gives minus the answer.
    side = point.y @ start.Cy
    if abs(side) < _ORTHOGONAL:
        side = point.y[np.abs(point.y).argmax()] * start.y[np.abs(start.y).argmax()]
    w = _without_minus_zeros(point.y * problem.scale * math.copysign(1, side))
    rounding = (problem.rounding(point) + problem.rounding(start)) * problem.unit
    log.add(w, problem.cost_of(point) * problem.unit, lambda: rounding)
    return log


# ---- 11. The admissible set ---------------------------------------------------------------------
#
# The ellipsoid y'Cy = 1, cut by the subspace that is C-orthogonal to W.

_NULL_COLUMN = 1e-13  # A column of W constrains nothing if CW is this small, beside C and W.
_IN_SPAN = 1e-11  # A start that keeps this share of its length, once projected, was in W's span.
_STALE = 1e-13  # A start's products are taken again if it has moved by this share since.
_LEAST_SQUARE = 1e-12  # `reduction` must leave this much of w'Cw, as in the .m file.


class _NoAdmissiblePoint(ValueError):
    pass


def _rank_error(problem: _Problem, wanted: int, rank: int) -> ValueError:
    message = f"n_components is {wanted}, but the numerical rank of C allows only {max(rank, 0)}"
    return _NoAdmissiblePoint(message + problem.precision.advice)


def _constrain(problem: _Problem, W: Array) -> _Ellipsoid:
    """Return the admissible set for the rows of W, which are in the caller's units."""
    whole = _Ellipsoid(problem, _Points.none(problem.N), np.empty((0, problem.N)))
    return whole.narrowed(problem.multiply(_orthonormal(_unit_rows(W / problem.scale))))


@dataclass(frozen=True, eq=False)
class _Ellipsoid:
    """The y that have y'Cy = 1 and are orthogonal to the `normals`, an orthonormal basis of CW."""

    problem: _Problem
    W: _Points  # There may be none where only the normals are known.
    normals: Array

    @cached_property
    def plain_normals(self) -> Array:
        """The same basis for the caller's units."""
        return _orthonormal(_unit_rows(self.normals / self.problem.scale), floor=0.0)

    def narrowed(self, points: _Points) -> _Ellipsoid:
        """Add the points to W."""
        if not len(points):
            return self
        problem = self.problem
        W = self.W.joined(points)
        # Judge dependence in the scale of C alone, which is the scale of the rounding in CW.
        root = np.sqrt(problem.c)
        rows = W.Cy / np.maximum(_lengths(W.y * root)[:, None] * root, _TINY)
        if len(self.normals) > len(self.W):
            rows = np.vstack([_unit_rows(self.normals / np.maximum(root, _TINY)), rows])
        independent = _orthonormal(rows, floor=_NULL_COLUMN * problem.precision.size_C)
        return _Ellipsoid(problem, W, _orthonormal(_unit_rows(independent * root), floor=0.0))

    def restrict(self, index: Array, starts: Array) -> tuple[_Ellipsoid, _Points]:
        """Return the admissible set on some of the points, and some starts there as points."""
        problem, points = self.problem.restrict(index, starts)
        normals = _orthonormal(self.plain_normals[:, index])
        normals = _orthonormal(_unit_rows(normals * problem.scale), floor=0.0)
        return _Ellipsoid(problem, _Points.none(problem.N), normals), points

    def enter(self, start: _Point) -> _Point:
        """Remove the C-projection on W from a start, and scale it on to the ellipsoid."""
        point = self._admissible(start)
        if point:
            return point
        if self._admissible(self.problem.probe):
            raise _NoAdmissiblePoint(
                "w lies in the span of W, or in the null space of C: start from another vector"
            )
        advice = self.problem.precision.advice
        raise _NoAdmissiblePoint(
            f"W leaves no admissible point: it spans the whole range of C{advice}"
        )

    def reduce(self, w: Array, free: Array, threshold: float) -> tuple[Array, Array] | None:
        """Drop the free weights below the threshold, and restore orthogonality on the rest.

        Return those weights, in the caller's units and not yet scaled, and their mask. Return None
        if none is small, or if that would leave no admissible point with a finite cost.
        """
        problem = self.problem
        keep = free & (np.abs(w) >= threshold)
        if np.array_equal(keep, free):
            return None
        w = _project(np.where(keep, w, 0), self.plain_normals_on(keep))
        (Cw,) = problem.C.times(w[None])
        square = w @ Cw
        if not square > _LEAST_SQUARE:
            return None
        if problem.cost:
            E, _ = problem.cost(w / math.sqrt(square))
            if E == math.inf:
                return None
        return w, keep

    def plain_normals_on(self, free: Array) -> Array:
        """Return the normals for weights that are zero wherever they are not free."""
        return _orthonormal(np.where(free, self.plain_normals, 0))

    def _admissible(self, start: _Point) -> _Point | None:
        problem = self.problem
        W = self.W
        point = start
        if len(self.normals):
            if len(W):
                amounts = _least_squares(W.y @ W.Cy.T, W.Cy @ start.y)
                point = start.plus(_Point(*-amounts @ W.stack))
            y = _project(point.y, self.normals)
            if problem.cancellation(y) <= _IN_SPAN**2 * problem.cancellation(start.y):
                return None
            if norm(y - point.y) + base.EPS * norm(start.y) > _STALE * norm(y):
                point = problem.point(y)
        length = _length(problem, point.y, point.Cy, problem.c)
        return point.over(length) if length else None


# ---- 12. The scaled problem and its precision ---------------------------------------------------
#
# C and D are checked in one pass, and equilibrated, so that no solver sees the caller's units.
# Their precision starts from the dtype and the rounding in a product. If a solver meets a part of C
# that shows more noise than that, such as a negative eigenvalue, the run starts again on a copy of
# the problem with that precision.

_ROUNDINGS = 4.0  # The noise in an entry or a slope, in roundings: those of the sums that made it.
_NOISE_MARGIN = 10.0  # A squared length is real if it is this many times its noise.
_FLOAT32 = 2.0**-23  # Its spacing.
_COARSEST = 1e-3  # An entry of C that is off by more is no longer taken for rounding.
_OPERATOR_ASYMMETRY = 1e-5  # Products show an operator's entries only on average.
_SAMPLED_ROWS = 3  # These, and a generic product, show the length of a dense matrix's rows.
_NEARLY_DIAGONAL = 2.0  # If C's rows are no longer than this, each point is tied to few others.
_LEAST_SHIFT = 3.0  # D + this * C is often definite: the unit keeps every D_ii / C_ii above -1.
_UNDERFLOW = 1e-305  # A smaller diagonal entry has lost digits, and its inverse may overflow.
_NULL_ROW = 1e-12  # A row that is this share of the longest is rounding, as of a constant variable.
_LEAST_UNIT = 1e-8  # Of a typical quotient D_ii / C_ii, in case the lowest is near zero.
_MOST_NOISE = 0.03  # Weights may cancel until noise is this share of y'Cy.
_HIDDEN = 0.1  # D is hidden once the noise in shift * C is this share of it.
_UNCERTAIN = 0.1  # A result is refused if noise may be this share of its cost,
_NEGLIGIBLE = 1e-5  # unless the cost is zero: to this share of the problem's scale, and also
_ZERO_NOISES = 1e4  # to this multiple of the noise, which weights that cancel would exceed.
_RIDGE_BIAS = 6.0  # The ridge against noise can hide a negative cost that is this much further off.
_CONSTRAINT_ERROR = 3e-8  # With this rounding in y'Cy, the constraints hold to seven digits.
_DUPLICATE_C = 1e-9  # Rows of duplicates differ by this share of the rows' spread, under a ridge,
_DUPLICATE_D = 1e-5  # and by this share in D, whose ridge is larger.


class _Point(NamedTuple):
    """Scaled weights, with their products."""

    y: Array
    Cy: Array
    Dy: Array

    @property
    def q(self) -> float:
        """The quadratic part of the cost."""
        return float(self.y @ self.Dy)

    def plus(self, other: _Point) -> _Point:
        return _Point(self.y + other.y, self.Cy + other.Cy, self.Dy + other.Dy)

    def over(self, divisor: float) -> _Point:
        return _Point(self.y / divisor, self.Cy / divisor, self.Dy / divisor)

    def normalised(self) -> _Point:
        return self.over(np.sqrt(np.vdot(self.y, self.Cy)))


@dataclass(frozen=True, eq=False, slots=True)
class _Points:
    """Several points in one array, so that one product combines them all. Each is a row."""

    stack: Array  # y, Cy and Dy.

    @classmethod
    def none(cls, N: int) -> Self:
        return cls(np.empty((3, 0, N)))

    @classmethod
    def of(cls, point: _Point) -> Self:
        return cls(np.array(point)[:, None])

    @property
    def y(self) -> Array:
        return self.stack[0]

    @property
    def Cy(self) -> Array:
        return self.stack[1]

    @property
    def Dy(self) -> Array:
        return self.stack[2]

    def __len__(self) -> int:
        return self.stack.shape[1]

    def __getitem__(self, k: int) -> _Point:
        return _Point(*self.stack[:, k])

    def only(self, which: Array | slice) -> _Points:
        return _Points(self.stack[:, which])

    def joined(self, others: _Points) -> _Points:
        return _Points(np.concatenate([self.stack, others.stack], axis=1))

    def combined(self, weights: Array) -> _Points:
        """Return a combination of the points for each row of weights."""
        return _Points(weights @ self.stack)


class _CoarserThanAssumed(Exception):
    def __init__(self, entries: float) -> None:
        self.entries = entries


def _at_its_precision[T](solve: Callable[[_Problem], T], problem: _Problem) -> T:
    """Solve, and start again whenever C proves noisier than was thought."""
    while True:
        try:
            return solve(problem)
        except _CoarserThanAssumed as found:
            entries = max(found.entries, 2 * problem.precision.entries)
            problem = replace(problem, precision=replace(problem.precision, entries=entries))


@dataclass(frozen=True)
class _Precision:
    """How far the scaled C and D can be trusted. Every tolerance for rounding derives from this.

    Noise of `entries` moves an eigenvalue by up to that times the length of a row.
    """

    products: float  # The relative rounding in each term of a product.
    entries: float  # The noise that solvers keep clear of.
    stored: float  # The noise that the dtype or an asymmetry allows. It matters if C is singular.
    size_C: float  # The typical length of a row.
    size_D: float
    arithmetic: float  # The noise that whole products alone make.

    @property
    def noise_C(self) -> float:
        """A bound on how far noise moves an eigenvalue of C."""
        return self.entries * self.size_C

    def ridge(self, shift: float) -> float:
        """A bound on the noise in D + shift * C. Charging for it keeps solvers out of the noise."""
        return self.entries * (self.size_D + shift * self.size_C)

    def product_noise(self, shift: float) -> float:
        """A bound on the rounding in (D + shift * C) y, for a unit vector y."""
        return self.arithmetic * (self.size_D + shift * self.size_C)

    def of_part(self, size: int) -> _Precision:
        """Return the precision on `size` of the points, whose rows are shorter."""
        shown = self.entries if self.entries > self.arithmetic else 0.0
        arithmetic = _arithmetic_noise(size, self.products)
        return replace(
            self,
            entries=max(shown, arithmetic),
            size_C=min(self.size_C, math.sqrt(size)),
            size_D=min(self.size_D, math.sqrt(size)),
            arithmetic=arithmetic,
        )

    @property
    def largest_shift(self) -> float:
        """Past this, the noise in shift * C hides D."""
        return _HIDDEN * self.size_D / self.entries

    @property
    def most_cancellation(self) -> float:
        return _MOST_NOISE / self.entries

    @property
    def advice(self) -> str:
        """The end of a message about too few digits."""
        if max(self.entries, self.stored) < math.sqrt(base.EPS):
            return ""
        return ". C and D are no more precise than float32: compute them in float64"


@dataclass(frozen=True, eq=False)
class _Problem:
    """Weights are ``w = scale * y``, and costs are multiples of `unit`.

    For y, the diagonals of C and |D| sum to one.
    """

    C: base.Matrix
    D: base.Matrix
    be: float  # Scaled. It is 0 with a user's cost,
    cost: _Cost | None  # which takes the caller's units.
    scale: Array
    unit: float
    c: Array  # The diagonals of the scaled C and D. For large operators, only their magnitude.
    d: Array
    probe: _Point  # A generic point.
    precision: _Precision
    ridge: float = 0.0  # It is added to the diagonal of the scaled D in products and blocks.

    @property
    def N(self) -> int:
        return self.C.N

    @property
    def is_stored(self) -> bool:
        return not isinstance(self.C, base.Operator) and not isinstance(self.D, base.Operator)

    @property
    def C_is_nearly_diagonal(self) -> bool:
        return self.precision.size_C < _NEARLY_DIAGONAL

    # Products and entries.

    def multiply(self, Y: Array) -> _Points:
        """Return the rows of Y as points."""
        points = _Points(np.zeros((3, *Y.shape)))
        if not len(Y):
            return points
        X = np.multiply(Y, self.scale, order="C")
        points.y[:] = Y
        points.Cy[:] = self.C.times(X) * self.scale
        if not self.cost:
            points.Dy[:] = self.D.times(X) * (self.scale / self.unit)
        if self.ridge:
            points.Dy[:] += self.ridge * Y
        return points

    def point(self, y: Array) -> _Point:
        return self.multiply(y[None])[0]

    def on_ellipsoid(self, y: Array) -> _Point:
        return self.point(y).normalised()

    def blocks(self, rows: Array, columns: Array) -> Array:
        """Return those entries of the scaled C and D, one above the other."""
        blocks = np.empty((2, len(rows), len(columns)))
        C, D = blocks
        np.multiply(self.C.block(rows, columns), self.scale[columns], out=C)
        np.multiply(self.D.block(rows, columns), self.scale[columns], out=D)
        C *= self.scale[rows, None]
        D *= self.scale[rows, None] / self.unit
        if self.ridge:
            D[np.equal.outer(rows, columns)] += self.ridge
        return blocks

    def restrict(self, index: Array, starts: Array) -> tuple[_Problem, _Points]:
        """Return the problem on some of the points, and some starts there as points."""

        def cost_on_part(w: Array) -> tuple[float, Array]:
            assert self.cost
            E, G = self.cost(_embed(w, index, self.N))
            return E, G[index]

        C = self.C.restrict(index)
        D = self.D.restrict(index)
        cost = cost_on_part if self.cost else None
        part, points = _scale_problem(C, D, self.be * self.unit, cost, starts)
        return replace(part, precision=self.precision.of_part(len(index))), points

    # Costs and their rounding.

    def cost_of(self, point: _Point) -> float:
        if not self.be:
            return point.q
        return point.q + self.be * _penalty(point.y * self.scale)

    def rounding(self, point: _Point) -> float:
        """Bound what noise, or the ridge against it, can do to a point's cost."""
        y = point.y
        ridge = self.precision.ridge(_LEAST_SHIFT * (1 + max(-point.q, 0)))
        from_C = self.precision.noise_C * abs(self.cost_of(point)) * self.cancellation(y)
        return ridge * np.vdot(y, y) + from_C

    def undercuts(self, point: _Point, other: _Point) -> bool:
        """Whether the point costs less, by more than rounding in either."""
        gain = self.cost_of(other) - self.cost_of(point)
        return gain > 0 and gain > self.rounding(point) + self.rounding(other)

    def cancellations(self, Y: Array) -> Array:
        """Return each row's cancellation ratio, sum(C_ii y_i^2). It is near 1 if none cancel."""
        return Y**2 @ self.c

    def cancellation(self, y: Array) -> float:
        return float(self.cancellations(y))

    # Duplicates and null points. Weights on them change nothing but the penalty.

    @cached_property
    def originals(self) -> Array:
        return _find_originals(self)

    @cached_property
    def is_live(self) -> Array:
        """Mark the points whose rows are not null."""
        products = np.abs([self.probe.Cy, self.probe.Dy])
        return (products > _NULL_ROW * products.max(axis=1, keepdims=True)).any(axis=0)

    @cached_property
    def is_distinct(self) -> Array:
        """Mark the points that may take a weight: no later duplicate, and none with null rows."""
        return (self.originals == np.arange(self.N)) & self.is_live

    def on_live(self, Y: Array) -> Array:
        return np.where(self.is_live, Y, 0)

    def on_distinct(self, y: Array) -> Array:
        """Add up the weights on duplicates, and drop those on null points."""
        return np.where(self.is_distinct, np.bincount(self.originals, y, self.N), 0)


def _find_originals(problem: _Problem) -> Array:
    """For each point, the first one whose rows of C and D agree with its own.

    Rows that agree give equal generic products. Only points that do get a second product,
    with a vector that is zero elsewhere, so that it reads only their rows.
    """
    originals = np.arange(problem.N)
    tolerances = _duplicate_tolerances(problem)
    marks = np.array([problem.probe.Cy, problem.probe.Dy]) / tolerances
    in_C, _ = marks
    order = np.argsort(in_C)
    close = np.flatnonzero(np.diff(in_C[order]) <= 1)
    if not len(close):
        return originals

    suspects = np.union1d(order[close], order[close + 1])
    (generic,) = base.generic_vectors(1, len(suspects), seed=2)
    second = problem.point(_embed(generic, suspects, problem.N))
    marks = np.vstack([marks, np.array([second.Cy, second.Dy]) / tolerances])[:, suspects]
    groups = np.zeros(len(suspects), np.intp)
    for mark in marks:  # Split each group where this mark has a gap.
        order = np.lexsort((mark, groups))
        gaps = (np.diff(groups[order]) > 0) | (np.diff(mark[order]) > 1)
        groups[order] = np.append(0, gaps.cumsum())
    _, first_of_group = np.unique(groups, return_index=True)
    firsts = first_of_group[groups]
    agrees = np.abs(marks - marks[:, firsts]).max(axis=0) <= 1  # A group may be a long chain.
    originals[suspects[agrees]] = suspects[firsts[agrees]]
    return originals


def _duplicate_tolerances(problem: _Problem) -> Array:
    """Return how far duplicates' generic products may differ: a row for C, and a row for D."""
    precision = problem.precision
    noise = max(precision.arithmetic, min(precision.stored, _DUPLICATE_D))
    rounding = noise * np.array([precision.size_C, precision.size_D]) / problem.scale.max()
    products = np.sort(np.array([problem.probe.Cy, problem.probe.Dy]) / problem.scale)
    spreads = products[:, 3 * problem.N // 4] - products[:, problem.N // 4]
    return (rounding + spreads * [_DUPLICATE_C, _DUPLICATE_D])[:, None] * problem.scale


def _length(problem: _Problem, y: Array, Cy: Array, diagonal: Array) -> float:
    """Return the C-norm, or 0 if it is noise. Refuse clearly negative curvature."""
    square = y @ Cy
    terms = (y * y) @ diagonal * problem.precision.size_C
    if square < -_COARSEST * terms:
        raise _not_definite(problem.D, "w'Cw is negative for some w")
    return math.sqrt(square) if square > problem.precision.entries * terms else 0.0


def _cost_rounding(problem: _Problem, w: Array, E: float, G: Array) -> float:
    """Bound the rounding in any cost, in the caller's units."""
    y = w / problem.scale
    size = abs(E) + np.abs(w) @ np.abs(G)
    noise = problem.precision.product_noise(size / problem.unit) * problem.unit
    return noise * (1 + np.vdot(y, y))


def _check_precision(problem: _Problem, C: Array, gram: Array | None = None) -> None:
    """Raise if this part of C shows more noise than is assumed.

    C is in an orthonormal basis, where `gram` is its diagonal. Noise that the dtype allows
    counts once C is singular at that level. Any other shows in a negative eigenvalue.
    """
    precision = problem.precision
    if precision.stored > precision.entries:
        gram = np.diag(C.diagonal()) if gram is None else gram
        margin = C - precision.stored * precision.size_C * gram
        if _cholesky(margin, precision.arithmetic) is None:
            raise _CoarserThanAssumed(precision.stored)
    elif _cholesky(C, precision.noise_C / 2) is None:
        raise _coarser(problem, float(np.linalg.eigvalsh(C).min()), float(norm(C)) ** 2 / len(C))


def _coarser(problem: _Problem, eigenvalue: float, square: float) -> Exception:
    """Return what to raise if a part of C, with rows of this squared length, is indefinite."""
    noise = -eigenvalue / min(max(math.sqrt(square), 1), problem.precision.size_C)
    if not noise < 2 * _COARSEST:  # Noise in the entries gives eigenvalues of twice its size.
        return _not_definite(problem.D, "w'Cw is negative for some w")
    return _CoarserThanAssumed(_ROUNDINGS * noise)


def _require_digits(problem: _Problem, point: _Point, largest_cost: float = 0.0) -> None:
    """Refuse a result whose cost may be noise."""
    precision = problem.precision
    y = point.y
    q = point.q
    cancellation = problem.cancellation(y)
    noise = max(precision.entries, precision.stored / _ROUNDINGS) / _ROUNDINGS
    noise = max(noise, precision.arithmetic * (_RIDGE_BIAS if q < 0 else 1))
    on_support = precision.of_part(int(np.count_nonzero(y)))
    uncertainty = noise * (on_support.size_D * (y @ y) + abs(q) * on_support.size_C * cancellation)

    cost = abs(q)
    # Weights that spoil the constraints must have more than a low penalty to show for it.
    if base.EPS * cancellation < _CONSTRAINT_ERROR:
        cost += problem.be * _penalty(y * problem.scale)
    # A cost can be zero because D's own terms cancel, as on a graph. Then they set the scale.
    terms = y**2 @ np.abs(problem.d) / cancellation
    negligible = min(_NEGLIGIBLE, _ZERO_NOISES * noise) * max(largest_cost, terms, 1)
    if uncertainty > max(_UNCERTAIN * cost, negligible):
        raise ValueError(
            f"C and D have too few digits for a component whose cost is {cost * problem.unit:.2g} "
            f"in magnitude, which noise may move by {uncertainty * problem.unit:.2g}. Ask for "
            f"fewer components, or centre and scale the data{precision.advice}"
        )


def _read_problem(
    C: Any, D: Any, be: Any, errfun: _Errfun | None, shape: tuple[int, ...], starts: Array
) -> tuple[_Problem, _Points]:
    """Return the problem, and the starts as points. `shape` is the one that errfun gets."""
    N = starts.shape[1]
    cost = None
    if errfun:  # D and be belong to the user's function, and may be anything.
        cost = _user_cost(errfun, shape, D, be)
        D = scipy.sparse.csr_array((N, N))
        be = 0.0
    be = base.as_nonnegative(be, "be")
    if not isinstance(C, base.Matrix):
        C = base.as_matrix(C, "C", N)
    return _scale_problem(C, base.as_matrix(D, "D", N), be, cost, starts)


def _scale_problem(
    C: base.Matrix, D: base.Matrix, be: float, cost: _Cost | None, starts: Array
) -> tuple[_Problem, _Points]:
    """Check every entry, in the pass that multiplies a generic probe and the starts."""
    scale, unit = _equilibrate(C, D, _NULL_ROW**2 if be else 0.0)
    c = np.maximum(C.diagonal, 0)
    X = np.vstack([base.generic_vectors(1, C.N) * scale, starts])
    bounds = np.sqrt(c * (1 + _ROUNDINGS * _COARSEST) + _diagonal_noise(C))
    CX, is_exceeded = C.scan(X, scale, bounds)
    DX, _ = D.scan(X, scale)

    most_asymmetry = _OPERATOR_ASYMMETRY if isinstance(C, base.Operator) else _COARSEST
    if not C.is_symmetric and C.asymmetry > most_asymmetry:
        raise _not_definite(D, "it differs from its transpose by more than rounding")
    if is_exceeded:
        raise _not_definite(D, "one of its 2 x 2 minors is negative")
    if not c.any():
        raise ValueError("C is zero, so no admissible point has w'Cw = 1")

    points = _Points(np.array([X / scale, CX * scale, DX * scale]))
    probe = points[0]
    if not D.diagonal.any():  # As in CCA. Then only the products show the size of D.
        unit = float(np.abs(probe.Dy).max() / np.abs(probe.Cy).max()) or 1.0
    points.Dy[:] /= unit
    precision = _measure_precision(C, D, scale, unit, probe)
    c = c * scale**2
    d = D.diagonal / unit * scale**2
    problem = _Problem(C, D, be / unit, cost, scale, unit, c, d, probe, precision)
    return problem, points.only(slice(1, None))


def _equilibrate(C: base.Matrix, D: base.Matrix, null: float) -> tuple[Array, float]:
    """Return the scale, and the unit: the size of the lowest quotient D_ii / C_ii.

    A point whose diagonals are under the share `null` of the largest is not scaled up.
    """
    c = C.diagonal
    d = D.diagonal
    base.require_finite(c, "C")
    base.require_finite(d, "D")
    if c.min() < -_diagonal_noise(C):
        raise _not_definite(D, f"its diagonal entry {c.argmin()} is negative")
    unit = 1.0
    quotients = (d / c)[(c > max(null * c.max(), _UNDERFLOW)) & (d != 0)]
    if len(quotients):
        middle = len(quotients) // 2
        typical = np.partition(np.abs(quotients), middle)[middle]
        unit = float(max(abs(quotients.min()), _LEAST_UNIT * typical))
    total = np.maximum(c, 0) + np.abs(d) / unit
    total[total < max(null * total.max(), _UNDERFLOW)] = total.max() or 1.0
    return total**-0.5, unit


def _diagonal_noise(C: base.Matrix) -> float:
    """A diagonal entry that should be zero may be off by this: C may have come from float32."""
    return _ROUNDINGS * max(C.spacing, _FLOAT32) * C.diagonal.max()


def _measure_precision(
    C: base.Matrix, D: base.Matrix, scale: Array, unit: float, probe: _Point
) -> _Precision:
    def row_length(A: base.Matrix, product: Array, A_unit: float) -> float:
        length = max(1.0, float(_lengths(product) / norm(probe.y)))
        if isinstance(A, base.Dense):  # One product can fall far short, if the rank is low.
            index = np.arange(_SAMPLED_ROWS) * A.N // _SAMPLED_ROWS
            rows = A.A[index] * scale * (scale[index, None] / A_unit)
            length = max(length, float(norm(rows)) / math.sqrt(_SAMPLED_ROWS))
        return length

    products = max(C.product_error, D.product_error)
    arithmetic = _arithmetic_noise(C.N, products)
    return _Precision(
        products=products,
        entries=arithmetic,
        stored=_ROUNDINGS * max(C.spacing, D.spacing, 0 if C.is_symmetric else C.asymmetry),
        size_C=row_length(C, probe.Cy, 1.0),
        size_D=row_length(D, probe.Dy, unit),
        arithmetic=arithmetic,
    )


def _arithmetic_noise(N: int, products: float) -> float:
    """Eigensolvers round in proportion to the norm, which can be sqrt(N) times a row's length."""
    return max((_ROUNDINGS + 2 * math.sqrt(N)) * base.EPS, _ROUNDINGS * products)


def _not_definite(D: base.Matrix, cause: str) -> ValueError:
    advice = (
        "Use a kernel that is positive definite, or set C's negative eigenvalues to zero. If it "
        "was computed in float32, centre the data and use float64"
    )
    if D.diagonal.min() >= 0 and D.diagonal.any():
        advice = f"Are C and D swapped? C comes first: swap them if so. {advice}"
    return ValueError(f"C must be symmetric and positive semidefinite, but {cause}. {advice}")


# ---- 13. Linear algebra -------------------------------------------------------------------------

_DEPENDENT = 1e-12  # A unit vector that adds less than this to some others depends on them.
_CANCELLED = 1e-12  # What rounding leaves of a number that should have cancelled to zero.
_DIAGONAL_ROUNDING = 10 * base.EPS  # A pivot gets this share more, so rounding fails no factor.
_PANEL = 32  # Rows that a Cholesky factorisation works on at a time. They stay in the cache.
_TINY = 1e-150  # Keeps a quotient finite, and its square too.
_GOLDEN = (5**0.5 - 1) / 2  # Its multiples spread evenly, and do not resonate with periodic data.


def _is_sparse(w: Array) -> bool:
    """Whether a start looks like an earlier answer, which is worth a descent."""
    return 2 * int(np.count_nonzero(w)) <= len(w)


def _has_small(w: Array, threshold: float) -> bool:
    return bool((np.abs(w[w != 0]) < threshold).any())


def _penalty(w: Array) -> float:
    return np.abs(w).sum() ** 2 / (w @ w)


def _without_minus_zeros(w: Array) -> Array:
    return w + 0.0


# Kernels use these loops, since BLAS costs more than that on their short vectors.


@base.jit
def _add(target: Array, weight: float, row: Array) -> None:
    for j in range(len(target)):
        target[j] += weight * row[j]


@base.inner
def _scale(target: Array, factor: float) -> None:
    for j in range(len(target)):
        target[j] *= factor


@base.jit
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@base.jit
def _factorise(H: Array, shift: float, ridges: Array, L: Array) -> bool:
    """Fill in the lower Cholesky factor of H + shift * diag(ridges). Say whether it is definite.

    It reads the lower triangle of H, which may be L itself, and uses no threads. A kernel could
    reach only SciPy's LAPACK, whose threads can wait tens of milliseconds for NumPy's.
    """
    size = len(L)
    for first in range(0, size, _PANEL):
        stop = min(first + _PANEL, size)
        for j in range(0, first, 2):
            for i in range(first, stop, 4):
                _fill_tile(H, L, i, j)
        for i in range(first, stop):
            for j in range(first, i + 1):
                rest = H[i, j]
                for k in range(j):
                    rest -= L[i, k] * L[j, k]
                if j < i:
                    L[i, j] = rest / L[j, j]
                    continue
                rest += shift * ridges[i] + _DIAGONAL_ROUNDING * H[i, i]
                if not rest > 0:
                    return False
                L[i, i] = math.sqrt(rest)
    return True


@base.inner
def _fill_tile(H: Array, L: Array, i0: int, j: int) -> None:
    """Fill in four rows from i0 on, in columns j and j + 1. Their eight sums share six loads."""
    last = len(L) - 1
    i1 = min(i0 + 1, last)
    i2 = min(i0 + 2, last)
    i3 = min(i0 + 3, last)
    left0 = left1 = left2 = left3 = 0.0
    right0 = right1 = right2 = right3 = 0.0
    for k in range(j):
        left0 += L[i0, k] * L[j, k]
        left1 += L[i1, k] * L[j, k]
        left2 += L[i2, k] * L[j, k]
        left3 += L[i3, k] * L[j, k]
        right0 += L[i0, k] * L[j + 1, k]
        right1 += L[i1, k] * L[j + 1, k]
        right2 += L[i2, k] * L[j + 1, k]
        right3 += L[i3, k] * L[j + 1, k]
    sums = (left0, right0), (left1, right1), (left2, right2), (left3, right3)
    for i in range(i0, i3 + 1):
        left, right = sums[i - i0]
        L[i, j] = (H[i, j] - left) / L[j, j]
        right += L[i, j] * L[j + 1, j]
        L[i, j + 1] = (H[i, j + 1] - right) / L[j + 1, j + 1]


# These use NumPy's LAPACK. SciPy's has its own pool of threads, and calls that alternate between
# the two wait milliseconds for each other.


def _cholesky(A: Array, ridge: float = 0.0) -> Array | None:
    """Return the lower factor of A + ridge * I, or None if that is not positive definite."""
    try:
        return np.linalg.cholesky(A + ridge * np.eye(A.shape[-1]) if ridge else A)
    except np.linalg.LinAlgError:
        return None


def _whiten(A: Array, factor: Array) -> tuple[Array, Array]:
    """Return A in coordinates where factor @ factor.T is the identity, and their axes as rows."""
    whiten = np.linalg.inv(factor)
    return whiten @ A @ whiten.mT, whiten


def _least_squares(A: Array, b: Array, rcond: float | None = None) -> Array:
    solution, *_ = np.linalg.lstsq(A, b, rcond)
    return solution


def _lengths(rows: Array) -> Array:
    return np.sqrt(np.vecdot(rows, rows))


def _unit_rows(rows: Array) -> Array:
    return rows / np.maximum(_lengths(rows), _TINY)[:, None]


def _diagonals(stack: Array) -> Array:
    """Return each matrix's diagonal, as a view that can be written to."""
    return np.einsum("...ii->...i", stack)


def _column_dots(A: Array, B: Array) -> Array:
    return np.einsum("...ij,...ij->...j", A, B)


def _project(vectors: Array, *frames: Array) -> Array:
    """Remove what lies in the span of orthonormal rows."""
    for _ in range(2):  # A vector close to that span cancels in the first round.
        for frame in frames:
            if len(frame):
                vectors = vectors - vectors @ frame.T @ frame
    return vectors


def _orthonormal(rows: Array, *frames: Array, floor: float = _DEPENDENT) -> Array:
    """Orthonormalise rows in order, beyond any frames. Leave out those that add under `floor`."""
    basis = np.empty(rows.shape)
    count = 0
    for row in rows:
        row = _project(row, *frames, basis[:count])
        length = math.sqrt(row @ row)
        if length > floor:
            basis[count] = row / length
            count += 1
    return basis[:count]


def _complement(rows: Array) -> Array:
    """Return an orthonormal basis of all that is orthogonal to rows no longer than one."""
    if not len(rows):
        return np.eye(rows.shape[1])
    _, lengths, directions = np.linalg.svd(rows)
    return directions[np.count_nonzero(lengths > _DEPENDENT) :]


def _bordered(known: Sequence[Array] | Array, rows: Array) -> Array:
    """Extend each of some symmetric matrices by its last rows."""
    count, new, size = rows.shape
    old = size - new
    stack = np.empty((count, size, size))
    for whole, part in zip(stack, known, strict=True):
        whole[:old, :old] = part
    stack[:, old:] = rows
    stack[:, :old, old:] = rows[:, :, :old].mT
    return stack


def _embed(values: Array, index: Array | slice, N: int) -> Array:
    """Return N entries along the last axis: the values at the index, and zeros elsewhere."""
    full = np.zeros((*values.shape[:-1], N))
    full[..., index] = values
    return full


def _unit(index: Array | np.intp, N: int) -> Array:
    """Return a unit vector, or a row for each of several indices."""
    return np.equal.outer(index, np.arange(N)).astype(float)


def _keep_largest(values: Array, sizes: Array, count: int) -> Array:
    """Return the values with the `count` largest sizes, and zeros elsewhere."""
    index = np.argsort(-sizes)[:count]
    return _embed(values[index], index, len(values))


def _largest(values: Array, count: int) -> Array:
    """Return where the largest values are along the last axis, in no order."""
    return np.argpartition(values, -min(count, values.shape[-1]))[..., -count:]


def _spread(count: int, N: int) -> Array:
    """Return about so many of N points, from all over."""
    if count >= N:
        return np.arange(N)
    return np.unique((np.arange(count) * _GOLDEN % 1 * N).astype(np.intp))


# ---- 14. Options and input ----------------------------------------------------------------------

_DEFAULT_TOL = 1e-4  # Under "auto", a lower tol tightens the goals in proportion,
_TIGHTEST = 1e-6  # by this factor at most, which takes them down to rounding.
_MAX_COUNT = 2**62  # A larger limit means the same, and would overflow a kernel's integers.
_MAX_BUDGET = 1000  # The support's rows of C and D take 16 kB for each point of the problem.
_MAX_EFFORT = 1e4  # That is about five minutes for each component.

type _Errfun = Callable[[Array, Any, Any], Any]


class _Tolerances(NamedTuple):
    """The three entries of `tol`, with the usage page's defaults."""

    w: float = _DEFAULT_TOL
    cost: float = _DEFAULT_TOL
    reduction: float = 1e-3


@dataclass(frozen=True)
class _Options:
    Nit: int = 100
    Nit_inner: int = 500
    Nit_restart: int = 0
    reduction: bool = False
    tol: _Tolerances = field(default_factory=_Tolerances)
    verbose: bool = True
    symmetry: bool = True
    errfun: _Errfun | None = None  # None stands for the built-in cost.
    method: str = "auto"
    effort: float = 1.0

    def goal(self, default: float) -> float:
        """Return the optimality to aim for: `tol` can tighten it, and never loosens it."""
        share = min(self.tol.w, self.tol.cost) / _DEFAULT_TOL
        return default * min(max(share, _TIGHTEST), 1.0)


class _Limits(NamedTuple):
    max_nonzero: tuple[int, ...]  # One for each component, or none.
    max_support: int | None
    max_loss: float | None


def _read_options(opt: Any, keywords: dict[str, Any]) -> _Options:
    given = _struct_fields(opt)
    given |= {name: value for name, value in keywords.items() if value is not _UNSET}
    return _Options(**{name: _read_field(name, _unwrap(value)) for name, value in given.items()})


def _unwrap(value: Any) -> Any:
    """Take a value out of the arrays that loadmat puts around it, or splits a string into."""
    while isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "OU":
        value = value.item()
    if isinstance(value, np.ndarray) and value.dtype == "U1":
        return "".join(value.ravel())
    return value


def _struct_fields(opt: Any) -> dict[str, Any]:
    opt = _unwrap(opt)
    if isinstance(opt, Mapping):
        return dict(opt)
    if isinstance(opt, np.ndarray | np.void) and opt.dtype.names and opt.size == 1:
        return {name: opt[name] for name in opt.dtype.names}
    if isinstance(opt, SimpleNamespace) or hasattr(opt, "_fieldnames"):
        return {name: value for name, value in vars(opt).items() if name != "_fieldnames"}
    if opt is None or (isinstance(opt, np.ndarray | list | tuple) and np.size(opt) == 0):
        return {}
    raise TypeError(f"opt must be a dict or a single struct, not {type(opt).__name__}")


def _read_field(name: str, value: Any) -> Any:
    match name:
        case "Nit" | "Nit_inner":
            return _read_count(value, name, 1)
        case "Nit_restart":
            return _read_count(value, name, 0)
        case "reduction" | "verbose" | "symmetry":
            flag = base.as_real(value, name)
            if flag.size != 1 or flag.item() not in (0, 1):
                raise ValueError(f"{name} must be True or False, not {value!r}")
            return bool(flag.item())
        case "tol":
            tol = base.as_real(value, name).ravel()
            if len(tol) != 3:
                raise ValueError(
                    f"tol must hold three numbers, for w, cost and reduction: {value!r}"
                )
            return _Tolerances(*(base.as_nonnegative(entry, name) for entry in tol))
        case "effort":
            effort = base.as_nonnegative(value, name)
            if effort > _MAX_EFFORT:
                raise ValueError(f"effort must be at most {_MAX_EFFORT:g}, not {effort:g}")
            return effort
        case "method":
            if not isinstance(value, str) or value not in ("auto", "classic"):
                raise ValueError(f"method must be 'auto' or 'classic', not {value!r}")
            return value
        case "errfun":
            if value is not None and not callable(value):
                raise TypeError(
                    "errfun must be a Python callable; a MATLAB handle has to be ported"
                )
            return None if value is base.errsokm else value
    known = {option.name.lower(): option.name for option in fields(_Options)}
    for nearest in difflib.get_close_matches(str(name).lower(), known, n=1):
        raise ValueError(f"opt has no field {name!r}: did you mean {known[nearest]!r}?")
    raise ValueError(f"opt has no field {name!r}: use {list(known.values())}")


def _read_count(value: Any, name: str, least: int) -> int:
    number = base.as_real(min(value, _MAX_COUNT) if isinstance(value, int) else value, name)
    if number.size != 1 or not number.item().is_integer() or number.item() < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")
    return min(int(number.item()), _MAX_COUNT)


def _read_limits(max_nonzero: Any, max_support: Any, max_loss: Any, count: int, N: int) -> _Limits:
    def read_size(value: Any, name: str) -> int:
        size = _read_count(value, name, 1)
        if _MAX_BUDGET < size < N:
            raise ValueError(f"{name} must be at most {_MAX_BUDGET}, or None, not {size}")
        return size

    each: tuple[int, ...] = ()
    if max_nonzero is not None:
        sizes = base.as_real(max_nonzero, "max_nonzero").ravel()
        if sizes.size not in (1, count):
            raise ValueError(
                f"max_nonzero must hold 1 or n_components ({count}) numbers: {max_nonzero!r}"
            )
        each = tuple(read_size(size, "max_nonzero") for size in np.resize(sizes, count).tolist())
    if max_support is not None:
        max_support = read_size(max_support, "max_support")
        if max_support < count:
            raise ValueError(f"max_support ({max_support}) must be at least n_components ({count})")
    if max_loss is not None:
        max_loss = base.as_nonnegative(max_loss, "max_loss")
    return _Limits(each, max_support, max_loss)


def _refuse_conflicts(limits: _Limits, be: float, options: _Options) -> None:
    for name, limit in limits._asdict().items():
        if options.errfun and limit not in (None, ()):
            raise ValueError(f"{name} chooses points for the built-in cost: leave out errfun")
    spoilers = {
        "max_support": limits.max_support,
        "max_nonzero": limits.max_nonzero,
        "be > 0": be,
        "reduction": options.reduction,
        "method='classic'": options.method == "classic",
    }
    for name, is_given in spoilers.items():
        if is_given and limits.max_loss is not None:
            raise ValueError(f"max_loss could not keep its share with {name}: leave one out")


def _read_start(w: Any) -> tuple[Array, tuple[int, ...]]:
    """Return the start, flat and with no entry above 1, and the shape that it had."""
    start, shape = base.as_vector(w, "w")
    base.require_finite(start, "w")
    if not start.any():
        raise ValueError("w is all zeros: start from any other vector, such as a random one")
    return start / np.abs(start).max(), shape


def _read_constraints(W: Any, N: int) -> Array:
    """Return the columns of W as rows, with no entry above 1."""
    W = base.as_real([] if W is None else W, "W")
    if W.size == 0:
        return np.empty((0, N))
    if W.ndim < 2 or W.shape == (1, N):
        W = W.reshape(-1, 1)
    if W.ndim > 2 or len(W) != N:
        raise ValueError(f"W has shape {W.shape}, but needs {N} rows, one for each weight in w")
    base.require_finite(W, "W")
    return np.ascontiguousarray(W.T) / np.maximum(np.abs(W).max(axis=0), math.ulp(0))[:, None]


def _user_cost(errfun: _Errfun, shape: tuple[int, ...], D: Any, be: Any) -> _Cost:
    """Wrap errfun. Where it gives NaN or Inf, the cost is Inf and the gradient zero."""

    def cost(w: Array) -> tuple[float, Array]:
        pair = errfun(w.reshape(shape).copy(), D, be)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("errfun must return a pair (E, G): the cost and its gradient")
        E, G = pair
        E = base.as_real(E, "errfun's E")
        G, shape_of_G = base.as_vector(G, "errfun's G")
        if E.size != 1 or len(G) != len(w):
            raise ValueError(
                f"errfun must return one number and a gradient of shape {shape}, "
                f"not shapes {E.shape} and {shape_of_G}"
            )
        if math.isfinite(E.item()) and np.isfinite(G).all():
            return E.item(), G
        return math.inf, np.zeros(len(w))

    return cost


def _require_finite_start(E: float) -> None:
    if E == math.inf:
        raise ValueError(
            "errfun's E or G holds NaN or Inf at the start, once that meets the constraints: "
            "start from a w inside the cost's domain"
        )
