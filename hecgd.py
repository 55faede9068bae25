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
copy this file and errsokm.py into one folder. Each section uses only the sections below it.

Please cite R. Vollgraf and K. Obermayer, "Sparse optimization for second order kernel methods",
IJCNN 2006. This is an independent implementation, with none of their code.
"""

from __future__ import annotations

import difflib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from operator import itemgetter
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.linalg
import scipy.sparse
from numba.extending import overload
from numpy.linalg import LinAlgError, norm

if __package__ and not TYPE_CHECKING:
    from . import errsokm as base
else:
    import errsokm as base

__version__ = "0.1.0"
__all__ = ["Components", "ConvergenceWarning", "Result", "hecgd", "hecgd_components"]

Array = base.Array
_Cost = Callable[[Array], tuple[float, Array]]

_EPS = 2.0**-52
_STATIONARY = 1e-6  # The optimality that counts as converged,
_EIGENVECTOR = 1e-9  # and the same for be = 0.
_DEPENDENT = 1e-12  # What is left of a unit vector that lies in the span of others.
_MAX_POOL = 6000  # The most weights, zero or not, that the Newton solver holds.
_MAX_BUDGET = 1000


# ---- Public interface ---------------------------------------------------------------------------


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

    def __array__(self, *args: Any, **kwargs: Any) -> Array:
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


def hecgd(w: Any, C: Any, D: Any, be: Any, W: Any = None, opt: Any = None, **fields: Any) -> Result:
    """Minimise ``w'Dw + be * |w|_1^2 / |w|_2^2`` subject to ``w'Cw = 1`` and ``w'CW = 0``.

    Parameters
    ----------
    w : array_like, shape (N,) or (N, 1)
        The start. It need not meet the constraints.
    C, D : array_like, sparse matrix or LinearOperator, shape (N, N)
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
    Nit : int, default 100
        The most iterations.
    Nit_inner : int, default 500
        The most line-search evaluations, Newton steps or products in one iteration.
    Nit_restart : int, default 0
        Reset the conjugate direction after this many iterations. 0 means never.
    reduction : bool, default False
        Drop for good each weight that falls below ``tol[2]`` in magnitude.
    tol : three floats, default (1e-4, 1e-4, 1e-3)
        "classic" stops when w changes by less than ``tol[0]`` and the cost by less than
        ``tol[1]``. Under "auto", values below the default ask for more accuracy in proportion.
    verbose : bool, default True
        Print each iteration and a closing line.
    symmetry : bool, default True
        The cost is even, so the line search covers half of the ellipse.
    errfun : callable, default errsokm
        ``errfun(w, D, be)`` returns the cost and its gradient. It receives D untouched.

    Returns
    -------
    Result
        Unpacks to ``w, elg, plg``, and has `converged`, `message` and `optimality`.

    Warns
    -----
    ConvergenceWarning
        If "auto" reaches a limit or stalls. The best admissible point is returned.
    """
    options = _read_options(opt, fields)
    start, shape = _read_start(w)
    be = base.as_nonnegative(be, "be")
    constraints = _read_constraints(W, len(start))
    cost = options.errfun and _user_cost(options.errfun, shape, D, be)
    pencil = _Pencil(C, D, start[None], cost)
    ellipsoid = _Ellipsoid(pencil, pencil.multiply(_basis(_unit_rows(constraints / pencil.scale))))
    log = _solve(ellipsoid, pencil.starts[:, 0], be, options, _Subspace(pencil))
    _report("hecgd", log, options)
    plg = np.array(log.points).T
    w = log.points[-1].reshape(shape)
    return Result(w, np.array(log.costs), plg, log.converged, log.message, log.optimality)


def hecgd_components(
    C: Any,
    D: Any,
    be: Any,
    n_components: Any,
    opt: Any = None,
    *,
    max_support: Any = None,
    rng: Any = None,
    **fields: Any,
) -> Components:
    """Find several components, each C-orthogonal to those before it.

    Parameters
    ----------
    C, D, be, opt, **fields
        As for `hecgd`. `verbose` prints one line for each component.
    n_components : int
        At most the rank of C.
    max_support : int, optional
        All the components together use at most this many points, chosen for the sum of their
        costs. With ``be = 0``, W is the exact solution on those points.
    rng : int, Generator or None, optional
        Draws the starts, through ``numpy.random.default_rng``.

    Returns
    -------
    Components
        With the attributes `W`, `costs`, `support` and `converged`.
    """
    options = _read_options(opt, fields)
    be = base.as_nonnegative(be, "be")
    matrix = base.as_matrix(C, "C")
    count, budget = _read_sizes(n_components, max_support, matrix.N, options)
    starts = np.random.default_rng(rng).standard_normal((count, matrix.N))
    cost = options.errfun and _user_cost(options.errfun, (matrix.N,), D, be)
    pencil = _Pencil(matrix, D, starts[:0], cost)
    solver = _components if budget >= matrix.N else partial(_components_on_budget, budget=budget)
    done = []
    for number, log in enumerate(solver(pencil, starts, be, options), 1):
        _report(f"hecgd component {number} of {count}", log, options)
        done.append((log.points[-1], log.costs[-1], log.converged))
    points, costs, converged = zip(*done, strict=True)
    W = np.array(points).T
    return Components(W, np.array(costs), np.flatnonzero(W.any(axis=1)), all(converged))


def _report(title: str, log: _Log, options: _Options) -> None:
    if options.verbose:
        print(f"{title}: {log.summary()}. {log.message}", flush=True)
    if options.method == "auto" and not log.converged:
        warnings.warn(f"{title}: {log.message}", ConvergenceWarning, stacklevel=3)


# ---- Drivers ------------------------------------------------------------------------------------


def _solve(
    ellipsoid: _Ellipsoid, start: Array, be: float, options: _Options, subspace: _Subspace
) -> _Log:
    """Find one component, from a start that need not be admissible."""
    start = ellipsoid.enter(start)
    if options.method == "classic" or options.errfun:
        iterate = _iterate_classic if options.method == "classic" else _iterate_to_rest
        return iterate(_Walker(ellipsoid, start, be, options))
    begin = partial(_Descent, ellipsoid, start, be / ellipsoid.pencil.unit, options)
    subspace.constrain(ellipsoid.normals)
    log = (_minimise_sparse(begin, subspace) if be else _minimise_smooth(begin(), subspace)).log
    if options.reduction:
        _reduce_and_resolve(ellipsoid, be, options, log)
    return log


def _reduce_and_resolve(ellipsoid: _Ellipsoid, be: float, options: _Options, log: _Log) -> None:
    """Drop the small weights and solve again on the others, until none is small."""
    while True:
        w = log.points[-1]
        keep, left = np.abs(w) >= options.tol[2], options.Nit - len(log.costs)
        if not w[~keep].any() or ellipsoid.drop(w, keep * 1.0) is None:
            return
        if left < 1:
            return log.close(False, _AT_LIMIT, log.optimality)
        index = np.flatnonzero(keep)
        pencil = ellipsoid.pencil.restrict(index, w[None, index])
        smaller = _Ellipsoid(pencil, pencil.starts[:, :0], ellipsoid.plain_normals[:, index])
        plain = replace(options, verbose=False, reduction=False, Nit=left)
        rest = _solve(smaller, pencil.starts[:, 0], be, plain, _Subspace(pencil))
        for point, cost in zip(rest.points, rest.costs, strict=True):
            log.add(_embed(point, index, len(w)), cost, may_rise=True)
        log.close(rest.converged, f"{rest.reason}, on the weights left", rest.optimality)


def _components(pencil: _Pencil, starts: Array, be: float, options: _Options) -> Iterator[_Log]:
    """Solve for one component after another, on one subspace that serves them all."""
    options = replace(options, verbose=False)
    subspace, found = _Subspace(pencil), np.empty((3, 0, pencil.N))
    for number, start in enumerate(pencil.multiply(starts / pencil.scale).swapaxes(0, 1)):
        subspace.wanted = len(starts) - number
        try:
            log = _solve(_Ellipsoid(pencil, found), start, be, options, subspace)
        except _NoAdmissiblePoint:
            raise _rank_error(len(starts), number) from None
        yield log
        if number + 1 < len(starts):
            found = np.concatenate([found, pencil.multiply(log.points[-1][None] / pencil.scale)], 1)


def _components_on_budget(
    pencil: _Pencil, starts: Array, be: float, options: _Options, budget: int
) -> list[_Log]:
    support = _choose_support(pencil, len(starts), budget)
    if len(support) < len(starts):
        raise _rank_error(len(starts), len(support))
    logs = list(_components(pencil.restrict(support), starts[:, support], be, options))
    for log in logs:
        log.points = [_embed(log.points[-1], support, pencil.N)]
    if not be:
        return logs
    # The support was chosen without the penalty, so components that fit unaided may be better.
    unaided, used = [], np.zeros(pencil.N, bool)
    for log in _components(pencil, starts, be, options):
        unaided.append(log)
        used |= log.points[-1] != 0
        if used.sum() > budget or not log.converged:
            return logs
    return min(logs, unaided, key=lambda run: sum(log.costs[-1] for log in run))


def _rank_error(wanted: int, rank: int) -> ValueError:
    return ValueError(f"n_components is {wanted}, but the numerical rank of C allows only {rank}")


# ---- Conjugate gradients on the ellipsoid -------------------------------------------------------


def _iterate_classic(walker: _Walker) -> _Log:
    options, log, converged, reason = walker.options, walker.log, False, _AT_LIMIT
    for iteration in range(options.Nit):
        if not walker.turn(options.restarts(iteration)):
            converged, reason = True, "Stopped where the projected gradient is zero"
            break
        if walker.advance(options.eighth, 7) is None:
            reason = _STALLED
            break
        walker.record(may_rise=walker.reduce())
        settled = abs(log.costs[-1] - log.costs[-2]) < options.tol[1]
        if settled and np.abs(log.points[-1] - log.points[-2]).max() < options.tol[0]:
            converged, reason = True, "Stopped because the changes fell below tol"
            break
    walker.place(walker.point[0])
    if walker.be and not options.errfun:
        point, normals, N = walker.point, walker.ellipsoid.plain_normals, walker.pencil.N
        optimality = _slopes(point, normals, np.ones(N), np.sign(point[0]), walker.be, np.empty(N))
    else:
        optimality = walker.turn(True) / (float(norm(walker.G)) or 1.0)
    log.close(converged, reason, optimality)
    return log


def _iterate_to_rest(walker: _Walker) -> _Log:
    """Run the same iteration on a user's cost, and stop on the projected gradient instead."""
    options, reason, angle = walker.options, _AT_LIMIT, 0.0
    floor = 0.01 * norm(walker.G) or 1.0  # For costs whose whole gradient vanishes.
    for iteration in range(options.Nit):
        restart = not angle or options.restarts(iteration)
        if walker.turn(restart) <= options.goal(_STATIONARY) * max(norm(walker.G), floor):
            if iteration or not _leave_saddle(walker):
                break
            continue
        # Every evaluation is the user's, so look round the whole ellipse only when at a loss.
        reach = min(abs(angle), options.eighth) or options.eighth
        angle = walker.advance(reach, 0 if angle else 7) or 0.0
        if (dropped := walker.reduce()) or angle:
            walker.record(dropped)
        elif restart:
            reason = _STALLED
            break
    walker.place(walker.log.points[-1])
    optimality = walker.turn(True) / float(max(norm(walker.G), floor))
    converged = optimality <= _STATIONARY
    walker.log.close(converged, _CONVERGED if converged else reason, optimality)
    return walker.log


def _leave_saddle(walker: _Walker) -> bool:
    """From a stationary start, descend from a point beside it until the cost is lower."""
    w, lower = walker.point[0].copy(), walker.E - 1e-9 * abs(walker.E)
    nudge = base.generic_vectors(1, len(w))[0]
    walker.place(w + math.copysign(0.01 * norm(w) / norm(nudge), w @ nudge) * nudge)
    for iteration in range(walker.options.Nit):
        if not walker.turn(iteration == 0) or not walker.advance(math.pi / 8, 0):
            break
        if lower > walker.E:
            walker.record()
            return True
    return False


class _Walker:
    """The state of the conjugate-gradient iteration. It follows matlab_reference/hecgd.m.

    `point` holds w, Cw and Dw in the caller's units, carried along to save products.
    """

    E: float

    def __init__(self, ellipsoid: _Ellipsoid, start: Array, be: float, options: _Options) -> None:
        pencil, N = ellipsoid.pencil, ellipsoid.pencil.N
        self.ellipsoid, self.pencil, self.be, self.options = ellipsoid, pencil, be, options
        self.point = start * np.array([pencil.scale, 1 / pencil.scale, pencil.unit / pencil.scale])
        self.free = np.ones(N)
        self.frame = np.vstack([ellipsoid.plain_normals, self.free])  # The last row is for Cw.
        self.G, self.gradient, self.direction = np.empty(N), np.zeros(N), np.zeros(N)
        self.tangent, self.steps = np.zeros((3, N)), 0
        self.evaluate()
        self.log = _Log(self.point[0].copy(), self.E, options)

    def evaluate(self) -> None:
        if self.pencil.cost:
            self.E, self.G = self.pencil.cost(self.point[0])
        else:
            self.E = base.cost_and_gradient(self.point[0], self.point[2], self.be, self.G)

    def place(self, w: Array) -> None:
        """Move to w with fresh products, and undo any drift off the constraints."""
        self.point[0] = w
        _project(self.point[0], self.frame[:-1], self.free)
        self._multiply(self.point)
        self.point /= math.sqrt(self.point[0] @ self.point[1])
        self.evaluate()

    def turn(self, restart: bool) -> float:
        """Choose the next direction, and return the length of the projected gradient."""
        vectors = self.point, self.G, self.gradient, self.direction
        return _conjugate(*vectors, self.frame, self.free, restart)

    def advance(self, reach: float, scan: int) -> float | None:
        """Minimise on the ellipse and return the angle, or None if the direction spans none."""
        tangent = self.tangent
        tangent[0] = self.direction
        self._multiply(tangent)
        length = self.pencil.length(tangent[0], tangent[1], self.pencil.diagonal_C)
        if not length:
            return None
        tangent /= length
        search = self.E, self.G @ tangent[0], reach, scan, self.options.Nit_inner
        if self.pencil.cost:
            angle = _line_search.py_func(self._user_cost_along, *search)
        else:
            angle = _line_search((self.point, tangent, self.be), *search)
        _rotate(self.point, tangent, angle, length, self.direction)
        self.steps += 1
        if self.steps % 50:
            self.evaluate()
        else:
            self.place(self.point[0])
        return angle

    def reduce(self) -> bool:
        """Drop small weights for good, if that is asked for and leaves an admissible point."""
        if not self.options.reduction:
            return False
        keep = self.free * (np.abs(self.point[0]) >= self.options.tol[2])
        if keep.sum() == self.free.sum() or (w := self.ellipsoid.drop(self.point[0], keep)) is None:
            return False
        self.free = keep
        self.frame = np.vstack([_basis(self.ellipsoid.plain_normals * keep), keep])
        self.place(w)
        return True

    def record(self, may_rise: bool = False) -> None:
        self.log.add(self.point[0].copy(), self.E, may_rise)

    def _user_cost_along(self, angle: float) -> tuple[float, float]:
        assert self.pencil.cost
        w, u, cos, sin = self.point[0], self.tangent[0], math.cos(angle), math.sin(angle)
        E, G = self.pencil.cost(cos * w + sin * u)
        return E, G @ (cos * u - sin * w)

    def _multiply(self, point: Array) -> None:
        point[1] = self.pencil.C.times(point[:1])
        if not self.pencil.cost:
            point[2] = self.pencil.D.times(point[:1])


# ---- A shared support on a budget ---------------------------------------------------------------


def _choose_support(pencil: _Pencil, count: int, budget: int) -> Array:
    """Choose points for the sum of the `count` lowest eigenvalues: grow, then exchange."""
    if not (pencil.C.knows_diagonal and pencil.D.knows_diagonal) and pencil.N > 4096:
        # Scoring needs the diagonals, which would cost a product for each point.
        features = _Subspace(pencil, count).approximate(0.0)[1][1, :count]
        index = _shortlist(pencil, features, max(1024, 2 * budget), 0.5)
        return index[_choose_support(pencil.restrict(index), count, budget)]
    c, d = diagonals = pencil.exact_diagonals()
    # A negative cost over a vanishing norm is rounding noise.
    alone = np.divide(d, c, out=np.full(pencil.N, math.inf), where=c > 1e-9 * c.max() * (d <= 0))
    firsts = np.flatnonzero(alone <= alone.min() + 1e-12 * abs(alone.min()))
    if len(firsts) > 1:
        # In correlation matrices and CCA all points tie, so also begin where eigenvectors peak.
        heights = np.abs(_Subspace(pencil).approximate(0.0)[1][1, :2]) / np.sqrt(c + 1e-300)
        firsts = np.unique([firsts[0], *(heights * (alone < math.inf)).argmax(axis=1)])
    selections = (_Selection(pencil, diagonals, count, budget, first) for first in firsts.tolist())
    best = min(selections, key=lambda selection: (-min(selection.size, count), selection.total))
    return np.sort(best.points[: best.size])


class _Selection:
    """A support, with its rows of C and D, that can score every other point as an addition."""

    def __init__(
        self, pencil: _Pencil, diagonals: Array, count: int, budget: int, first: int
    ) -> None:
        self.pencil, self.count, self.size = pencil, count, 1
        self.points, self.rows = np.zeros(budget, np.intp), np.empty((2, budget, pencil.N))
        self.ridges = pencil.rounding * np.array([pencil.size_C, pencil.size_D])
        self.diagonals = diagonals + self.ridges[:, None]
        self._put(0, first, diagonals[1, first] / diagonals[0, first])
        while self.size < budget and (best := self._best_addition(self.size, math.inf))[0] >= 0:
            self._put(self.size, *best)
            self.size += 1
        self._exchange()

    def _exchange(self) -> None:
        """Offer each place in turn to the best outsider, until a whole round changes nothing."""
        last, unchanged = self.size - 1, 1
        for turn in range(4 * self.size):
            if unchanged >= self.size:
                return
            a, b = [turn % last, last], [last, turn % last]
            self.points[a], self.rows[:, a] = self.points[b], self.rows[:, b]
            point, total = self._best_addition(last, self.total - 1e-11 * abs(self.total))
            unchanged += 1
            if point not in (-1, self.points[last]):
                self._put(last, point, total)
                unchanged = 1

    def _put(self, place: int, point: int, total: float) -> None:
        self.points[place], self.total = point, total
        self.rows[:, place] = self.pencil.rows(self.points[place : place + 1])[:, 0]
        self.rows[:, place, point] += self.ridges

    def _best_addition(self, size: int, to_beat: float) -> tuple[int, float]:
        """Return the point that best joins the first `size`, and the sum of eigenvalues then.

        In the support's eigenvectors, a new point borders a diagonal matrix. A cheap bound on
        each point's sum leaves few of those arrow matrices to solve. Return -1 if none is better.
        """
        rows = self.rows[:, :size]
        C, D = rows[:, :, self.points[:size]]
        whiten = _invert(np.linalg.cholesky(C))
        values, vectors = np.linalg.eigh(whiten @ D @ whiten.T)
        borders = np.empty((2, size + 1, self.pencil.N))
        np.matmul(vectors.T @ whiten, rows, out=borders[:, :size])
        _border(borders, values, self.diagonals, 10 * self.ridges[0], self.count)
        borders[0, size, self.points[:size]] = math.inf
        return _best_arrow(borders, values, self.count, to_beat)


# ---- be > 0: Newton's method on the support -----------------------------------------------------


_Seed = tuple[float, Array]  # A price to rank by, and the weights in a pool that have it.
_BY_COST = itemgetter(0)
_LOOSE = 0.01  # The optimality that is enough while the pool still lacks points.
_TOO_WIDE = f"Not converged: over {_MAX_POOL} weights are in play. Raise be, or use be = 0"
_RUNAWAY = "Not converged: the cost falls as weights on nearly dependent points grow and cancel"
_TWINS = "Not converged: only opposite weights on duplicate points would lower the cost"


def _minimise_sparse(begin: Callable[[], _Descent], subspace: _Subspace) -> _Descent:
    """Descend from a sparse imitation of the dense solution, or from any point that is better."""
    run = origin = begin()
    values, targets = subspace.approximate(origin.be)
    spent = 0
    for pool, y in _seeds(origin, values, targets[1]) if len(values) else ():
        latest = _descend(begin(), pool, y)
        run = latest if latest.log.converged or run is origin else run
        # Where dependent points leave the cost with no minimum, another basin may have one.
        spent += int(np.count_nonzero(latest.best[0]))
        if latest.log.reason not in (_RUNAWAY, _TWINS) or spent > 300:
            break
    rival = min([origin.start, *targets.swapaxes(0, 1)[:1].copy()], key=origin.cost)
    if run is not origin and not run.improves(rival, ties=rival is origin.start):
        return run
    support, other = np.flatnonzero(rival[0]), begin()
    if len(support) > _MAX_POOL:
        other.offer(rival)
        other.give_up(_TOO_WIDE)
        return other
    _descend(other, _Pool(other, support), rival[0, support])
    # An eigenvector may owe its low cost to weights that cancel. Then it is no true rival.
    misled = other.log.reason == _RUNAWAY and run.best is not run.start
    return run if misled and run.log.converged else other


def _descend(descent: _Descent, pool: _Pool, y: Array) -> _Descent:
    """Solve in the pool, and widen it, until no weight outside it wants to enter."""
    pencil, goal = descent.pencil, descent.options.goal(_STATIONARY)
    y = _embed(y, pool.members, pencil.N)
    signs, reason, aim = np.sign(y), _AT_LIMIT, _LOOSE
    for _ in range(descent.options.Nit):
        local = y[pool.members], signs[pool.members]
        reason = pool.settle(*local, aim, descent.options.Nit_inner)
        y[pool.members], signs[pool.members] = local
        point = pencil.on_ellipsoid(y)
        slopes, optimality = descent.slopes(point, signs)
        urge = np.abs(slopes)
        excess = np.delete(urge, pool.members).max(initial=0) - 1
        if excess > goal and reason != _RUNAWAY:
            wanted = _recruit(signs != 0, urge)
            reason = _AT_LIMIT if np.count_nonzero(wanted) <= _MAX_POOL else _TOO_WIDE
            pool = pool.revised(wanted) if reason == _AT_LIMIT else pool
        elif aim > goal and reason != _RUNAWAY:
            reason = _AT_LIMIT
        aim = _LOOSE if excess > 3 * _LOOSE else goal / 4
        logged = descent.offer(point, final=reason != _AT_LIMIT)
        if reason != _AT_LIMIT:
            if logged and optimality <= _STATIONARY:
                descent.log.close(True, _CONVERGED, optimality)
                return descent
            break
    descent.give_up(_STALLED if reason == _CONVERGED else reason)
    return descent


def _recruit(wanted: Array, urge: Array) -> Array:
    """Add to the mask of the support the steepest points, and a thinning sample of the rest."""
    count = min(64 + int(wanted.sum()) // 2, len(urge))
    if np.count_nonzero(urge[~wanted]) < count:
        # Banded matrices show no slope beyond the support's edge, so guess by index.
        index, support = np.arange(len(urge)), wanted.nonzero()[0]
        nearest = support[np.searchsorted((support[1:] + support[:-1]) / 2, index)]
        urge = np.where(wanted, -1.0, urge + 1e-6 / (1 + np.abs(index - nearest)))
    keen = _largest(urge, max(count, int((urge > 1).sum())))
    # The steepest are often neighbours, which would all do the same job.
    ranks = np.arange(count) + (len(keen) - count) * (np.arange(count) / count) ** 2
    wanted[keen[np.argsort(-urge[keen])[ranks.astype(np.intp)]]] = True
    return wanted


def _seeds(descent: _Descent, values: Array, features: Array) -> Iterator[tuple[_Pool, Array]]:
    """Yield sparse points to descend from, best first. `features` are C times the eigenvectors.

    The cost has many local minima. So imitate the lowest eigenvector at two sizes, then each other
    one that could win and blends of them, then the best result without each of its largest
    weights. Narrow supports get more trials: theirs are cheaper, and their minima differ more.
    """
    pool, path = _first_pool(descent, values, features)
    if not path:
        return
    lowest, length, features = values[0], norm(features[0]), features.take(pool.members, axis=1)
    wider = [y for _, y in path if np.count_nonzero(y) > 2 * np.count_nonzero(path[0][1]) + 1]
    trials = [pool.rough_minimum(y) for y in [path[0][1], *wider[:1]]]

    def attempt(effort: int, feature: Array, most: int, banned: Any = None) -> None:
        if sum(np.count_nonzero(y) for _, y in trials) < effort:
            seeds = pool.pursue(feature, lowest, length, most, banned)
            trials.extend(pool.rough_minimum(y) for _, y in seeds[:1])

    for value, feature in zip(values[1:3], features[1:3], strict=True):
        for cos, sin in ((0.0, 1.0), (0.5**0.5, 0.5**0.5), (0.5**0.5, -(0.5**0.5))):
            if sin**2 * (value - lowest) < 2.5 * (min(trials, key=_BY_COST)[0] - lowest):
                attempt(150, cos * features[0] + sin * feature, 48)
    for rank in range(min(3, len(pool.members))):
        best = min(trials, key=_BY_COST)[1]
        attempt(40, pool.blocks[0] @ best, 16, np.argsort(-np.abs(best * pool.scale))[rank])
    for cost, y in sorted(trials, key=_BY_COST) + path[1:]:
        if cost < math.inf:
            yield pool, y


def _first_pool(descent: _Descent, values: Array, features: Array) -> tuple[_Pool, list[_Seed]]:
    """Pool the points where the low eigenvectors peak, and imitate the lowest one there."""
    pencil, rivals = descent.pencil, features[:3][values[:3] - values[0] <= abs(values[0]) / 2]
    size = 64 + 32 * len(rivals) + 3 * len(descent.normals)
    heights = np.abs(features[0])
    share = 1 - heights.mean() / heights.max()  # The flatter the feature, the less its peaks say.
    while True:
        pool = _Pool(descent, _shortlist(pencil, rivals, size, share))
        path = pool.pursue(features[0].take(pool.members), values[0], norm(features[0]), size // 2)
        still_falling = path and np.count_nonzero(path[0][1]) >= size // 2
        if not still_falling or size // 2 >= pencil.N or size > 800:
            return pool, path
        size, rivals = 2 * size, rivals[:1]


class _Pool:
    """The problem on a subset of the points, held dense: the support and its likely recruits."""

    def __init__(self, descent: _Descent, members: Array, known: Array | None = None) -> None:
        """`known` holds the blocks of C and D for the first members."""
        pencil, known = descent.pencil, np.empty((2, 0, 0)) if known is None else known
        self.descent, self.be, self.members = descent, descent.be, members
        self.scale, self.normals = pencil.scale[members], descent.normals.take(members, axis=1)
        self.blocks = _bordered(known, pencil.blocks(members[known.shape[1] :], members))
        # Past this sum of C_ii y_i^2, cancellation costs y'Cy its ninth digit, or half of them.
        self.limit = min(2e6, pencil.noise**-0.5)
        self.problem = self.blocks, self.normals, self.scale, self.be  # As the kernels take it.

    def revised(self, wanted: Array) -> _Pool:
        """Return the pool of the points in a mask, reusing the entries held here."""
        stay, recruits = wanted[self.members].nonzero()[0], wanted.copy()
        recruits[self.members] = False
        members = np.concatenate([self.members[stay], recruits.nonzero()[0]])
        return _Pool(self.descent, members, self.blocks.take(stay, axis=1).take(stay, axis=2))

    def pursue(
        self, feature: Array, lowest: float, length: Any, most: int, banned: Any = None
    ) -> list[_Seed]:
        """Imitate the y that has Cy = feature with 1 to `most` points. Return the best first.

        `lowest` is the lowest eigenvalue, and `length` the norm of its feature over all points.
        """
        # In this metric, distance from an eigenvector is the rise in cost. Stiff springs stand in
        # for the constraints, and outweigh the pull of D along their normals.
        (C, D), weight, Q = self.blocks, abs(lowest) + self.be, self.normals
        pull = np.abs((Q @ D * Q).sum(axis=1)) / ((Q * Q).sum(axis=1) ** 2 + 1e-48)
        springs = np.vstack([Q, feature])
        stiffness = np.append(25 * weight * length**2 + 4 * pull, weight)
        metric = D - lowest * C + springs.T * stiffness @ springs
        if banned is not None:
            metric[banned, banned] = 0
        path = np.zeros((min(most, len(C)), len(C)))
        filled = _pursue(metric, feature, path, np.empty(path.shape), np.zeros(path.shape))
        seeds, size = [], 0
        while size < filled:
            size = min(size + 1 + size // 5, filled)
            y = path[size - 1]
            if (not len(Q) or _restrain(y, Q)) and (price := self._price(y)) < math.inf:
                seeds.append((price, y))
        return sorted(seeds, key=_BY_COST)

    def rough_minimum(self, y: Array) -> _Seed:
        if self.settle(y, np.sign(y), 0.1, self.descent.options.Nit_inner) == _RUNAWAY:
            return math.inf, y
        return self._price(y), y

    def _price(self, y: Array) -> float:
        """Rank a seed by its cost, plus a charge for large weights that cancel.

        Such weights on close points defeat the penalty, and lead to minima that are not sparse.
        """
        cost = _evaluate(self.problem, y, np.empty((3, len(y))))
        magnitude = self.blocks[0].diagonal() @ y**2
        if not magnitude < self.limit:
            return math.inf
        return cost + 10 * self.be * math.log10(max(magnitude / 300, 1))

    def settle(self, y: Array, signs: Array, goal: float, steps: int) -> str:
        """Move y in place to a local minimum within the pool, and say how that ended.

        With the signs held, the cost is smooth. A weight whose sign is set may still be zero:
        like a degenerate basic variable, it pins multipliers that the support leaves open.
        """
        point, slopes = np.empty((3, len(y))), np.empty(len(y))
        M, rung, idle, record = len(self.normals), 0, 0, math.inf
        for _ in range(steps):
            cost = _evaluate(self.problem, y, point)
            optimality = _slopes(point, self.normals, self.scale, signs, self.be, slopes)
            stationary = _admit(self.blocks[0], y, slopes, signs, goal, idle > 4 + M // 2)
            if stationary and goal > _STATIONARY:
                return _CONVERGED
            free = signs.nonzero()[0]
            held = signs[free]
            hessian, frame, gradient, concavity = self._model(point, signs, slopes, free)
            if not stationary:
                factor, rung = _convexify(hessian, concavity, rung - 1)
                held, step = _bounded_newton(factor, frame, gradient, y[free], held)
            elif (step := _downward_curve(hessian, concavity)) is None:
                return _CONVERGED if optimality <= goal else _TWINS
            gain = _advance(self.problem, self.limit, point, (free, held, step), y, signs)
            if gain < 0:
                return _RUNAWAY
            useful = gain > 1e-13 * abs(cost) or optimality < record / 2
            idle, record = (0, min(record, optimality)) if useful else (idle + 1, record)
            if idle > 6 + 20 * M:
                return _STALLED
        return _AT_LIMIT

    def _model(self, point: Array, signs: Array, slopes: Array, free: Array) -> tuple[Any, ...]:
        k = len(free)
        model = np.empty((k, k)), np.empty((len(self.normals) + 1, k)), np.empty(k)
        rank, concavity = _model(self.problem, point, signs, slopes, free, model)
        return model[0], model[1][:rank], model[2], concavity


def _convexify(hessian: Array, concavity: float, lowest_rung: int) -> tuple[Array, int]:
    """Return the Cholesky factor after the least shift on a ladder that works, and its rung."""
    diagonal = hessian.reshape(-1)[:: len(hessian) + 1]
    unshifted = diagonal * (1 + 1e-14)
    for rung in range(max(lowest_rung, 0), 500):
        diagonal[:] = unshifted + (concavity * 4.0 ** (rung - 4) if rung else 0.0)
        if (factor := _cholesky(hessian)) is not None:
            return factor, rung
    raise ValueError("C, D and be are too far apart in scale for float64: rescale them")


def _bounded_newton(factor: Array, frame: Array, gradient: Array, y: Array, signs: Array) -> Array:
    """Return the signs of the weights that a Newton step does not stop at zero, and the step."""
    state, stops, place = np.ones((6, len(y))), np.empty((len(y) + 1, len(y))), (-1, 0)
    state[0], state[1], state[2], state[3] = y, signs, 0, -gradient
    while (place := _walk(factor, frame, stops, state, *place))[0] >= 0:
        pass
    return state[1:3]


def _downward_curve(hessian: Array, concavity: float) -> Array | None:
    """Return a direction of negative curvature, or None at a minimum."""
    flat = 1e-7 * concavity + 1e-13 * hessian.diagonal().max()
    if _cholesky(hessian + flat * np.eye(len(hessian))) is not None:
        return None
    return np.linalg.eigh(hessian)[1][:, 0].copy()


# ---- be = 0: Davidson's method ------------------------------------------------------------------


def _minimise_smooth(descent: _Descent, subspace: _Subspace) -> _Descent:
    options, start = descent.options, descent.start
    goal, reason, record, idle = options.goal(_EIGENVECTOR), _AT_LIMIT, math.inf, 0
    for _ in range(options.Nit):
        vectors, exhausted = subspace.refine(goal / 2, min(options.Nit_inner, 48))
        if not vectors.size:
            reason = _UNBOUNDED
            break
        point = descent.pencil.on_ellipsoid(vectors[0, 0])
        optimality = subspace.optimality(point)
        record, idle = (optimality, 0) if optimality < record else (record, idle + 1)
        if optimality <= goal or exhausted or (idle > 2 and optimality <= _EIGENVECTOR):
            reason = _STALLED
            # A start that is as low is an answer too, even if the eigenvalue is repeated.
            untouched = descent.best is start and not descent.improves(point)
            point = start if untouched and subspace.optimality(start) <= goal else point
        descent.offer(point, final=reason != _AT_LIMIT)
        if reason != _AT_LIMIT:
            break
    optimality = subspace.optimality(descent.best)
    converged = optimality <= _EIGENVECTOR and reason == _STALLED
    descent.log.close(converged, _CONVERGED if converged else reason, optimality)
    return descent


_UNBOUNDED = "Not converged: the cost falls without bound where C is singular. Add a ridge to C"


class _Subspace:
    """An admissible search space for the `wanted` lowest eigenvectors, with its products.

    It never starts from the user's vector, which might be another eigenvector.
    """

    def __init__(self, pencil: _Pencil, wanted: int = 1) -> None:
        self.pencil, self.wanted = pencil, wanted
        self.previous = self.latest = np.empty((0, 0))  # The weights of recent Ritz vectors.
        self.basis, self.normals = np.empty((3, 0, pencil.N)), np.empty((0, pencil.N))
        self.projected = np.empty((3, 0, 0))  # The diagonal of C, then C and D, in the basis.
        self.solve: Callable[[Array], Array] | None = None
        self.errors: list[float] = []  # Of the lowest vector, since the last factorisation.

    def constrain(self, normals: Array) -> None:
        self.normals, self.errors = normals, []
        if self.basis.shape[1] > 64 + 3 * self.wanted:
            self._shrink()
        if self.basis.size:
            self._combine(_complement(normals @ self.basis[0].T))

    def approximate(self, be: float) -> tuple[Array, Array]:
        """Return the lowest eigenvalues and vectors, well enough to tell which points matter."""
        self._seed(rough=True)
        # On large input, products are dear and a dense factor would outweigh a sparse solution.
        pencil, small = self.pencil, self.pencil.N <= 1024
        accuracy, may_factor = 0.05 if small else 0.3, small or pencil.factoriser.is_sparse
        for _ in range(16):
            values, vectors = self._ritz(self.wanted + 2)
            if not len(values):
                break
            residuals = self._residuals(vectors[:, : self.wanted])[0]
            goal = accuracy * max(be, min(abs(values[0]), pencil.typical - values[0]))
            if norm(residuals[0]) <= goal * norm(vectors[1, 0]):
                break
            if not self._expand(residuals, vectors[:, : self.wanted], values[0], goal * may_factor):
                break
        return values, vectors

    def refine(self, goal: float, steps: int) -> tuple[Array, bool]:
        """Expand until the lowest vector reaches `goal`. Also say if no expansion is left."""
        self._seed(rough=False)
        for step in range(steps + 1):
            values, vectors = self._ritz(self.wanted)
            residuals, errors = self._residuals(vectors)
            if step == steps or not len(values) or errors[0] <= goal:
                break
            open_, distance = errors > goal, norm(residuals[0]) / norm(vectors[1, 0])
            aim = distance * goal / errors[0]
            if not self._expand(residuals[open_], vectors[:, open_], values[0], aim):
                return vectors, True
        return vectors, False

    def optimality(self, point: Array) -> float:
        return self._residuals(point[:, None])[1][0]

    def _residuals(self, vectors: Array) -> tuple[Array, Array]:
        """Return the projected residuals, and their sizes relative to the terms and to rounding."""
        pencil, (Y, CY, DY) = self.pencil, vectors
        DY = DY + pencil.ridge * Y
        values = (Y * DY).sum(axis=1)
        residuals = DY - values[:, None] * CY
        residuals -= residuals @ self.normals.T @ self.normals
        length_Y, length_CY, length_DY = norm(vectors, axis=2)
        # Rounding in the eigenvalue alone leaves a residual of this size.
        size = pencil.size_D + (2 + np.abs(values)) * pencil.size_C
        rounding = 32 * _EPS * size * pencil.size_C * length_Y**2 * length_CY
        terms = length_DY + np.abs(values) * length_CY
        return residuals, norm(residuals, axis=1) / (terms + rounding / _EIGENVECTOR)

    def _seed(self, rough: bool) -> None:
        pencil, normals = self.pencil, self.normals
        if self.basis.size:
            return
        if pencil.N - len(normals) <= 64:
            self._append(_complement(normals))
        elif rough:
            # A kernel's eigenvectors are close to those of a sample, which cost no full product.
            size = min(40 + pencil.N // 100, 256) + 6 * (self.wanted + len(normals))
            index = _shortlist(pencil, pencil.probe[2:], size, 0.25)
            Z = _complement(normals.take(index, axis=1))
            blocks, gram = Z @ pencil.blocks(index, index) @ Z.T, Z * pencil.share_C[index] @ Z.T
            vectors = pencil.lowest(blocks, gram, 2 * self.wanted + 1)[1] @ Z
            self._append(_embed(_basis(_unit_rows(vectors)), index, pencil.N))
        if not self.basis.size:
            self._extend(base.generic_vectors(self.wanted, pencil.N, seed=1))

    def _expand(self, residuals: Array, vectors: Array, value: float, goal: float) -> bool:
        """`goal` is for the distance to an eigenvalue. With a goal of 0, never factorise."""
        pencil, error = self.pencil, float(norm(residuals[0]) / norm(vectors[1, 0]))
        if self.basis.shape[1] > 6 * self.wanted + 24:
            self._shrink()
        self.errors.append(error)
        if goal and self._is_slow(goal):
            # A dense factorisation is dear, so the first keeps well clear of failing.
            cautious = not self.solve and not pencil.factoriser.is_sparse
            self.solve = pencil.preconditioner(value, max(error, abs(value) * cautious))
            self.errors = []
        if self.solve:
            # Precondition within the constraints, or the step would be lost to the projection.
            solved = self.solve(np.vstack([residuals, self.normals]))
            residuals, pulls = solved[: len(residuals)], solved[len(residuals) :]
            residuals -= residuals @ self.normals.T @ np.linalg.pinv(pulls @ self.normals.T) @ pulls
        elif value < 0 and not pencil.factoriser.is_sparse:
            # Kernel PCA ends with w = a * Cw + b. The misfit is its residual, preconditioned free.
            pair = vectors[0] * pencil.scale, vectors[1] / pencil.scale
            w, Cw = (V - V.mean(axis=1, keepdims=True) for V in pair)
            misfits = w - (w * _unit_rows(Cw)).sum(axis=1, keepdims=True) * _unit_rows(Cw)
            residuals = np.vstack([residuals, misfits / pencil.scale])
        return self._extend(residuals)

    def _shrink(self) -> None:
        # Keeping the previous vectors too preserves the pace of conjugate gradients.
        size = self.basis.shape[1]
        previous = np.pad(self.previous, ((0, 0), (0, size)))[:, :size]
        self._ritz(2 * self.wanted + 8)
        self._combine(_basis(_unit_rows(np.vstack([self.latest, previous]))))

    def _is_slow(self, goal: float) -> bool:
        """Whether reaching the goal at the recent rate would cost more than a factorisation."""
        if len(self.errors) < 5:
            return False
        rate = math.log(min(self.errors[:-3]) / min(self.errors)) / 3
        return math.log(self.errors[-1] / goal) > self.pencil.factoriser.cost * max(rate, 1e-3)

    def _extend(self, vectors: Array) -> bool:
        rows = np.vstack([self.normals, self.basis[0], _unit_rows(vectors)])
        old = len(rows) - len(vectors)
        new = rows[old : _orthonormalise(rows, old, np.ones(self.pencil.N), _DEPENDENT)]
        self._append(new)
        return len(new) > 0

    def _append(self, rows: Array) -> None:
        points = self.pencil.multiply(rows)
        self.basis = np.concatenate([self.basis, points], axis=1)
        points[0] *= self.pencil.share_C
        self.projected = _bordered(self.projected, points @ self.basis[0].T)

    def _combine(self, weights: Array) -> None:
        self.basis, self.projected = weights @ self.basis, weights @ self.projected @ weights.T

    def _ritz(self, count: int) -> tuple[Array, Array]:
        self.previous = self.latest[: self.wanted]
        values, self.latest = self.pencil.lowest(self.projected[1:], self.projected[0], count)
        return values, self.latest @ self.basis


def _shortlist(pencil: _Pencil, features: Array, size: int, share: float) -> Array:
    """Return about `size` points: a `share` where the features peak, the rest from all over."""
    if size >= pencil.N:
        return np.arange(pencil.N)
    heights = np.abs(features) / np.sqrt(np.maximum(pencil.share_C, 1e-300))
    peaks = [_largest(height, int(share * size / len(heights)) + 1) for height in heights]
    # Golden-ratio steps are even, and do not resonate with periodic data.
    spread = np.arange(int((1 - share) * size)) * 0.6180339887498949 % 1 * pencil.N
    return np.unique(np.concatenate([*peaks, spread.astype(np.intp)]))


# ---- The log ------------------------------------------------------------------------------------


class _Log:
    """The accepted points of one run, in the caller's units, and how it ended."""

    def __init__(self, w: Array, cost: float, options: _Options) -> None:
        self.points, self.costs, self.verbose = [w], [cost], options.verbose

    def add(self, w: Array, cost: float, may_rise: bool = False) -> None:
        # Solvers hand over no worse point, so a rise can only be rounding in the rescaling.
        self.costs.append(cost if may_rise else min(cost, self.costs[-1]))
        self.points.append(w)
        if self.verbose:
            print(f"{len(self.costs) - 1:5d}  {self.summary()}", flush=True)

    def summary(self) -> str:
        return f"cost {self.costs[-1]:.10g}, {np.count_nonzero(self.points[-1])} non-zeros"

    def close(self, converged: bool, reason: str, optimality: float) -> None:
        self.converged, self.reason, self.optimality = bool(converged), reason, float(optimality)
        self.message = f"{reason} (optimality {optimality:.1e})."


_AT_LIMIT = "Not converged: reached the iteration limit Nit"
_STALLED = "Not converged: stalled, with no lower point that rounding can tell apart"
_CONVERGED = "Converged to a stationary point"


class _Descent:
    """One run of the default method on the built-in cost, in the pencil's units."""

    def __init__(self, ellipsoid: _Ellipsoid, start: Array, be: float, options: _Options) -> None:
        self.pencil, self.start, self.options = ellipsoid.pencil, start, options
        self.normals: Array = ellipsoid.normals
        self.be: float = be
        self.best, self.lowest = start, self.cost(start)
        self.log = _Log(start[0] * self.pencil.scale, self.lowest * self.pencil.unit, options)

    def cost(self, point: Array) -> float:
        w = point[0] * self.pencil.scale
        return base.cost_and_gradient(w, point[2] / self.pencil.scale, self.be, np.empty(len(w)))

    def slopes(self, point: Array, signs: Array) -> tuple[Array, float]:
        slopes = np.empty(len(signs))
        return slopes, _slopes(point, self.normals, self.pencil.scale, signs, self.be, slopes)

    def improves(self, point: Array, ties: bool = False) -> bool:
        rounding = 1e-12 * abs(self.lowest) + self.pencil.ridge * (point[0] @ point[0])
        return self.cost(point) < self.lowest + (rounding if ties else -rounding)

    def offer(self, point: Array, final: bool = False) -> bool:
        """Log a point if it is better, or if it is final and as good."""
        accepted = self.improves(point, ties=final)
        if accepted and point is not self.best:
            self._accept(point)
        return accepted

    def give_up(self, reason: str) -> None:
        self.log.close(False, reason, self.slopes(self.best, np.sign(self.best[0]))[1])

    def _accept(self, point: Array) -> None:
        self.best, self.lowest = point, self.cost(point)
        # The cost is even: take the side that the start is on, so that -w gives minus the answer.
        y, start = point[0], self.start[0]
        side = y @ self.start[1]
        if abs(side) < 1e-9:
            side = y[np.abs(y).argmax()] * start[np.abs(start).argmax()]
        w = y * self.pencil.scale * math.copysign(1, side) + 0.0
        self.log.add(w, self.lowest * self.pencil.unit)


# ---- Geometry -----------------------------------------------------------------------------------


class _NoAdmissiblePoint(ValueError):
    pass


class _Ellipsoid:
    """The admissible set. `normals` is an orthonormal basis of CW, in the pencil's units."""

    def __init__(self, pencil: _Pencil, W: Array, plain_normals: Array | None = None) -> None:
        self.pencil, self.W = pencil, W
        if plain_normals is None:
            # Judge dependence in the scale of C alone, which is the scale of the rounding in CW.
            root = np.sqrt(pencil.share_C)
            lengths = np.maximum(norm(W[0] * root, axis=1, keepdims=True), 1e-300)
            independent = _basis(W[1] / lengths / np.maximum(root, 1e-150), 1e-13 * pencil.size_C)
            plain_normals = independent * root / pencil.scale
        else:
            plain_normals = _basis(plain_normals)
        self.plain_normals = _basis(_unit_rows(plain_normals), 0.0)  # In the caller's units.
        self.normals = _basis(_unit_rows(plain_normals * pencil.scale), 0.0)

    def enter(self, start: Array) -> Array:
        """Remove the C-projection on W from a start, and scale it on to the ellipsoid."""
        if (point := self._admissible(start)) is not None:
            return point
        if self._admissible(self.pencil.probe) is None:
            raise _NoAdmissiblePoint("W leaves no admissible point: it spans the whole range of C")
        raise _NoAdmissiblePoint(
            "w lies in the span of W, or in the null space of C: start from another vector"
        )

    def drop(self, w: Array, keep: Array) -> Array | None:
        """Restore orthogonality on the kept weights. Return None if nothing admissible is left."""
        w = w * keep
        _project(w, _basis(self.plain_normals * keep), keep)
        return w if w @ self.pencil.C.times(w[None])[0] > 1e-12 else None

    def _admissible(self, start: Array) -> Array | None:
        pencil, W, point = self.pencil, self.W, start.copy()
        if len(self.normals):
            point -= np.linalg.lstsq(W[0] @ W[1].T, W[1] @ start[0], rcond=1e-14)[0] @ W
            y = point[0].copy()
            _project(y, self.normals, np.ones(pencil.N))
            if pencil.share_C @ y**2 <= 1e-22 * (pencil.share_C @ start[0] ** 2):
                return None
            if norm(y - point[0]) + 1e-15 * norm(start[0]) > 1e-13 * norm(y):
                point = pencil.multiply(y[None])[:, 0]  # Cancellation spoilt the products.
        length = pencil.length(point[0], point[1], pencil.share_C)
        return point / length if length else None


class _Pencil:
    """C and D, checked, and scaled so that no solver sees the caller's units.

    Weights are ``w = scale * y`` and costs are multiples of `unit`. For y, the diagonals of C and
    |D| sum to one. A point is the three rows y, Cy and Dy; m points have the shape (3, m, N).
    """

    def __init__(self, C: Any, D: Any, starts: Array, cost: _Cost | None = None) -> None:
        self.N, self.cost = starts.shape[1], cost
        if cost:  # D belongs to the user's function, and may be anything.
            D = scipy.sparse.csr_array((self.N, self.N))
        self.C, self.D = (
            A if isinstance(A, base.Matrix) else base.as_matrix(A, name, self.N)
            for A, name in ((C, "C"), (D, "D"))
        )
        self.factoriser = base.Factoriser(self.C, self.D)
        self._equilibrate()
        self._scan(starts)
        # Rounding is about `noise` times the length of a row. Data that came through float32
        # raise it to `rounding`, but only once C proves to be singular at that level.
        self.noise = 32 * _EPS
        self.rounding = 2.0**-21 if self.C.is_single or self.D.is_single else self.noise
        self.shift = 2.0  # Grows until D + shift * C is positive definite.

    def _equilibrate(self) -> None:
        c, d = self.C.diagonal, self.D.diagonal
        base.require_finite(c, "C")
        base.require_finite(d, "D")
        self.slack = (1e-6 if self.C.is_single else 1e-10) * c.max()
        if c.min() < -self.slack:
            raise self._not_definite(f"its diagonal entry {c.argmin()} is negative")
        self.diagonal_C = c = np.maximum(c, 0)
        quotients = d[c > 0] / c[c > 0]
        quotients = quotients[quotients != 0]
        self.unit = 1.0
        if len(quotients):
            middle = np.partition(np.abs(quotients), len(quotients) // 2)[len(quotients) // 2]
            self.unit = float(max(abs(quotients.min()), 1e-8 * middle))
        total = c + np.abs(d) / self.unit
        total[total == 0] = total.max() or 1.0
        self.scale, self.share_C = total**-0.5, c / total

    def _scan(self, starts: Array) -> None:
        """Check every entry, in the pass that multiplies a generic probe and the starts."""
        X = np.vstack([base.generic_vectors(1, self.N) * self.scale, starts])
        CX, exceeded = self.C.scan(X, self.scale, np.sqrt(self.diagonal_C * 1.0001 + self.slack))
        DX, _ = self.D.scan(X, self.scale)
        if self.C.asymmetry > 1e-5:
            raise self._not_definite("it differs from its transpose by more than rounding")
        if exceeded:
            raise self._not_definite("one of its 2 x 2 minors is negative")
        if not self.diagonal_C.any():
            raise ValueError("C is zero, so no admissible point has w'Cw = 1")
        points = np.array([X / self.scale, CX * self.scale, DX * self.scale])
        if not self.D.diagonal.any():  # As in CCA. Then only the products show the size of D.
            self.unit = float(np.abs(points[2, 0]).max() / np.abs(points[1, 0]).max()) or 1.0
        points[2] /= self.unit
        self.probe, self.starts = points[:, 0], points[:, 1:]
        self.size_C, self.size_D = np.maximum(1, norm(self.probe[1:], axis=1) / norm(self.probe[0]))
        y, Cy, Dy = self.probe
        self.typical = y @ Dy / max(y @ Cy, 1e-30)

    def _not_definite(self, cause: str) -> ValueError:
        swap = ". Are C and D swapped? C comes first: swap them if so"
        hint = swap if self.D.diagonal.min() >= 0 and self.D.diagonal.any() else ""
        return ValueError(f"C must be symmetric and positive semidefinite, but {cause}{hint}")

    # Products and entries.

    def multiply(self, Y: Array) -> Array:
        """Return the rows of Y as points."""
        points = np.empty((3, *Y.shape))
        if len(Y):
            X = np.multiply(Y, self.scale, order="C")
            points[0], points[1] = Y, self.C.times(X) * self.scale
            points[2] = self.D.times(X) * (self.scale / self.unit)
        return points

    def on_ellipsoid(self, y: Array) -> Array:
        point = self.multiply(y[None])[:, 0]
        return point / math.sqrt(point[0] @ point[1])

    def length(self, y: Array, Cy: Array, diagonal: Array) -> float:
        """Return the C-norm, or 0 if it is rounding noise. Refuse clearly negative curvature."""
        square, magnitude = y @ Cy, (y * y) @ diagonal * self.size_C
        if square < -1e-4 * magnitude:
            raise self._not_definite("w'Cw is negative for some w")
        return math.sqrt(square) if square > 10 * self.noise * magnitude else 0.0

    def blocks(self, rows: Array, columns: Array) -> Array:
        return self._scaled([A.block(rows, columns) for A in (self.C, self.D)], rows, columns)

    def rows(self, index: Array) -> Array:
        return self._scaled([A.rows(index) for A in (self.C, self.D)], index, slice(None))

    def _scaled(self, pair: list[Array], rows: Array, columns: Array | slice) -> Array:
        blocks = np.array(pair)
        blocks *= self.scale[rows, None] * self.scale[columns]
        blocks[1] /= self.unit
        return blocks

    def exact_diagonals(self) -> Array:
        return np.array([self.C.exact_diagonal, self.D.exact_diagonal / self.unit]) * self.scale**2

    def restrict(self, index: Array, starts: Array | None = None) -> _Pencil:
        starts = np.empty((0, len(index))) if starts is None else starts
        smaller = _Pencil(self.C.restrict(index), self.D.restrict(index), starts)
        smaller.rounding = self.rounding
        return smaller

    # Eigenproblems.

    @property
    def ridge(self) -> float:
        """A bound on the rounding in the cost. Charging for it keeps solvers out of the noise."""
        return self.noise * (self.size_D + self.shift * self.size_C)

    def lowest(self, blocks: Array, gram: Array, count: int) -> tuple[Array, Array]:
        """Return the lowest eigenvalues and vectors of C and D in an orthonormal basis.

        `gram` is the diagonal of C in that basis. Solving the inverse problem lets C be singular.
        Vectors whose C-norm is noise are left out, and all are if the cost is unbounded.
        """
        C, D = (blocks + blocks.swapaxes(1, 2)) / 2  # Whitening would magnify any asymmetry.
        if _cholesky(C - self.rounding * self.size_C * gram) is None:
            values, vectors = np.linalg.eigh(C)
            least, magnitude = vectors[:, 0], vectors[:, 0] @ gram @ vectors[:, 0] + 1e-6
            self.length(least, values[0] * least, np.full(len(C), magnitude))
            self.noise = max(self.noise, self.rounding, -4 * values[0] / self.size_C)
        while (factor := _cholesky(D + self.shift * C + self.ridge * np.eye(len(C)))) is None:
            self.shift *= 4
        whiten = _invert(factor)
        inverses, vectors = _highest(whiten @ C @ whiten.T, count)
        vectors = vectors @ whiten
        noise = 100 * self.noise * self.size_C * (vectors @ gram * vectors).sum(axis=1)
        bounded = self.shift * self.noise < 0.01 * self.size_D
        sound = np.logical_and.accumulate(inverses > np.maximum(noise, 1e-300)) & bounded
        return 1 / inverses[sound] - self.shift, vectors[sound] / np.sqrt(inverses[sound, None])

    def preconditioner(self, value: float, distance: float) -> Callable[[Array], Array] | None:
        """Return a solver for D - sigma * C, with sigma just below the lowest eigenvalue."""
        for sigma in value - max(distance, self.ridge) * 8.0 ** np.arange(24):
            ridge = (self.ridge + self.noise * self.size_C * abs(sigma)) / self.scale**2
            if solve := self.factoriser.solver(sigma * self.unit, ridge * self.unit):
                return lambda Y: solve(Y / self.scale) / self.scale
        return None


# SciPy's LAPACK calls are the quicker on small input. Past this size they would wake a second
# pool of BLAS threads, to contend with NumPy's.
_SERIAL = 100


def _cholesky(A: Array) -> Array | None:
    """Return the lower factor in C order, or None if A is not positive definite."""
    if len(A) < _SERIAL:
        factor, failed = scipy.linalg.lapack.dpotrf(A.T)
        return None if failed else factor.T
    try:
        return np.linalg.cholesky(A)
    except LinAlgError:
        return None


def _invert(factor: Array) -> Array:
    if len(factor) < _SERIAL:
        return scipy.linalg.lapack.dtrtri(factor.T)[0].T
    return np.linalg.inv(factor)


def _highest(A: Array, count: int) -> tuple[Array, Array]:
    """Return the highest eigenvalues, in descending order, and their vectors as rows."""
    if count < len(A) < _SERIAL:
        values, vectors, *_ = scipy.linalg.lapack.dsyevx(
            A, 1, "I", il=len(A) - count + 1, iu=len(A)
        )
        return values[:count][::-1], vectors.T[:count][::-1]
    values, vectors = np.linalg.eigh(A)
    return values[::-1][:count], vectors.T[::-1][:count]


def _unit_rows(rows: Array) -> Array:
    return rows / np.maximum(norm(rows, axis=1, keepdims=True), 1e-300)


def _basis(rows: Array, floor: float = _DEPENDENT) -> Array:
    """Orthonormalise rows in order, leaving out those with no more than `floor` to add."""
    rows = rows.copy()
    return rows[: _orthonormalise(rows, 0, np.ones(rows.shape[1]), floor)]


def _complement(rows: Array) -> Array:
    """Return an orthonormal basis of all that is orthogonal to rows no longer than one."""
    if not len(rows):
        return np.eye(rows.shape[1])
    rows = _basis(rows)
    return np.linalg.qr(rows.T, mode="complete")[0].T[len(rows) :]


def _bordered(known: Array, rows: Array) -> Array:
    """Extend a stack of symmetric matrices by their last rows."""
    old, size = known.shape[1], rows.shape[2]
    stack = np.empty((len(rows), size, size))
    stack[:, :old, :old], stack[:, old:] = known, rows
    stack[:, :old, old:] = rows[:, :, :old].swapaxes(1, 2)
    return stack


def _embed(values: Array, index: Array, N: int) -> Array:
    full = np.zeros((*values.shape[:-1], N))
    full[..., index] = values
    return full


def _largest(values: Array, count: int) -> Array:
    return np.argpartition(values, -count)[-count:]


# ---- Options and input checks -------------------------------------------------------------------


@dataclass(frozen=True)
class _Options:
    Nit: int = 100
    Nit_inner: int = 500
    Nit_restart: int = 0
    reduction: bool = False
    tol: tuple[float, ...] = (1e-4, 1e-4, 1e-3)
    verbose: bool = True
    symmetry: bool = True
    errfun: Any = None  # None stands for the built-in cost.
    method: str = "auto"

    @property
    def eighth(self) -> float:
        """An eighth of the line search's interval."""
        return math.pi / (8 if self.symmetry else 4)

    def restarts(self, iteration: int) -> bool:
        return not iteration or (self.Nit_restart > 0 and iteration % self.Nit_restart == 0)

    def goal(self, default: float) -> float:
        """Return the optimality to aim for: `tol` can tighten it, and never loosens it."""
        return default * min(max(min(self.tol[:2]) / 1e-4, 1e-6), 1.0)


def _read_options(opt: Any, keywords: dict[str, Any]) -> _Options:
    given = _struct_fields(opt) | keywords
    return _Options(**{name: _read_field(name, _unwrap(value)) for name, value in given.items()})


def _unwrap(value: Any) -> Any:
    """Take a value out of the one-element arrays that loadmat puts around it."""
    while isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "OU":
        value = value.item()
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
    if name in ("Nit", "Nit_inner", "Nit_restart"):
        return _read_count(value, name, 0 if name == "Nit_restart" else 1)
    if name in ("reduction", "verbose", "symmetry"):
        flag = base.as_real(value, name)
        if flag.size != 1 or flag.item() not in (0, 1):
            raise ValueError(f"{name} must be True or False, not {value!r}")
        return bool(flag.item())
    if name == "tol":
        tol = base.as_real(value, name).ravel()
        if len(tol) != 3:
            raise ValueError(f"tol must hold three numbers, for w, cost and reduction: {value!r}")
        return tuple(base.as_nonnegative(entry, name) for entry in tol)
    if name == "method":
        if not isinstance(value, str) or value not in ("auto", "classic"):
            raise ValueError(f"method must be 'auto' or 'classic', not {value!r}")
        return value
    if name == "errfun":
        if value is not None and not callable(value):
            raise TypeError("errfun must be a Python callable; a MATLAB handle has to be ported")
        return None if value is base.errsokm else value
    known = {field.name.lower(): field.name for field in fields(_Options)}
    nearest = difflib.get_close_matches(str(name).lower(), known, n=1)
    hint = f"did you mean {known[nearest[0]]!r}?" if nearest else f"use {list(known.values())}"
    raise ValueError(f"opt has no field {name!r}: {hint}")


def _read_count(value: Any, name: str, least: int) -> int:
    number = base.as_real(value, name)
    if number.size != 1 or not number.item().is_integer() or number.item() < least:
        raise ValueError(f"{name} must be a whole number, at least {least}, not {value!r}")
    return int(number.item())


def _read_sizes(n_components: Any, max_support: Any, N: int, options: _Options) -> tuple[int, int]:
    count = _read_count(n_components, "n_components", 1)
    if count > N:
        raise ValueError(f"n_components is {count}, but the rank of C is at most its size, {N}")
    if max_support is None:
        return count, N
    budget = _read_count(max_support, "max_support", 1)
    if budget < count:
        raise ValueError(f"max_support ({budget}) must be at least n_components ({count})")
    if _MAX_BUDGET < budget < N:
        raise ValueError(f"max_support must be at most {_MAX_BUDGET}, or None, not {budget}")
    if options.errfun:
        raise ValueError("max_support chooses points for the built-in cost: leave out errfun")
    return count, budget


def _read_start(w: Any) -> tuple[Array, tuple[int, ...]]:
    start, shape = base.as_vector(w, "w")
    base.require_finite(start, "w")
    if not start.any():
        raise ValueError("w is all zeros: start from any other vector, such as a random one")
    return start / np.abs(start).max(), shape


def _read_constraints(W: Any, N: int) -> Array:
    """Return the columns of W as rows, with no entry above 1."""
    if W is None or (W := base.as_real(W, "W")).size == 0:
        return np.empty((0, N))
    if W.ndim < 2 or W.shape == (1, N):
        W = W.reshape(-1, 1)
    if W.ndim > 2 or len(W) != N:
        raise ValueError(f"W has shape {W.shape}, but needs {N} rows, one for each weight in w")
    base.require_finite(W, "W")
    return np.ascontiguousarray(W.T) / np.maximum(np.abs(W).max(axis=0), 1e-300)[:, None]


def _user_cost(errfun: Any, shape: tuple[int, ...], D: Any, be: float) -> _Cost:
    def cost(w: Array) -> tuple[float, Array]:
        pair = errfun(w.reshape(shape).copy(), D, be)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("errfun must return a pair (E, G): the cost and its gradient")
        E, (G, _) = base.as_real(pair[0], "errfun's E"), base.as_vector(pair[1], "errfun's G")
        if E.size != 1 or len(G) != len(w):
            raise ValueError(
                f"errfun must return one number and a gradient of shape {shape}, "
                f"not shapes {E.shape} and {np.shape(pair[1])}"
            )
        base.require_finite(E, "errfun's E")
        base.require_finite(G, "errfun's G")
        return E.item(), G

    return cost


# ---- Kernels: projections -----------------------------------------------------------------------


@base.jit
def _dot(a: Array, b: Array, mask: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i] * mask[i]
    return total


@base.jit
def _project(v: Array, Q: Array, mask: Array) -> None:
    """Subtract from v its least-squares fit by the rows of Q, which are orthonormal on `mask`."""
    for _ in range(2):  # A vector close to the span of Q cancels in the first round.
        for row in range(len(Q)):
            weight = _dot(Q[row], v, mask)
            for i in range(len(v)):
                v[i] -= weight * Q[row, i]


@base.jit
def _orthonormalise(Q: Array, done: int, mask: Array, floor: float) -> int:
    """Continue Gram-Schmidt after `done` rows. Pack the independent ones, and return how many.

    Kernels pass np.intp(0), because numba would compile this again for a literal 0.
    """
    for row in range(done, len(Q)):
        v = Q[row]
        _project(v, Q[:done], mask)
        length = math.sqrt(_dot(v, v, mask))
        if length > floor:
            for i in range(len(v)):
                Q[done, i] = v[i] / length
            done += 1
    return done


# ---- Kernels: conjugate gradients ---------------------------------------------------------------


@base.jit
def _conjugate(
    point: Array, G: Array, g: Array, d: Array, frame: Array, free: Array, restart: bool
) -> float:
    """Update the projected gradient g and the Polak-Ribiere direction d, and return |g|."""
    old, old_square = np.empty(len(g)), 0.0
    length, n_free = math.sqrt(_dot(point[1], point[1], free)), 0.0
    for i in range(len(g)):
        frame[-1, i] = point[1, i] * free[i] / length
        old_square += g[i] * g[i]
        old[i], g[i], d[i] = g[i] * free[i], G[i] * free[i], d[i] * free[i]
        n_free += free[i]
    Q = frame[: _orthonormalise(frame, len(frame) - 1, free, _DEPENDENT)]
    if len(Q) >= n_free:
        return 0.0
    _project(g, Q, free)
    square, beta = _dot(g, g, free), 0.0
    if not restart:
        _project(old, Q, free)
        _project(d, Q, free)
        beta = max((square - _dot(g, old, free)) / old_square, 0.0)
        if beta * _dot(d, g, free) >= square:  # It would lead uphill.
            beta = 0.0
    for i in range(len(g)):
        d[i] = beta * d[i] - g[i]
    return math.sqrt(square)


@base.jit
def _rotate(point: Array, tangent: Array, angle: float, length: float, direction: Array) -> None:
    """Move along the ellipse, and carry the direction along."""
    cos, sin, square = math.cos(angle), math.sin(angle), 0.0
    for i in range(len(direction)):
        direction[i] = length * (cos * tangent[0, i] - sin * point[0, i])
        for row in range(3):
            point[row, i] = cos * point[row, i] + sin * tangent[row, i]
        square += point[0, i] * point[1, i]
    for row in range(3):
        for i in range(len(direction)):
            point[row, i] /= math.sqrt(square)


def _along(curve: Any, angle: float) -> tuple[float, float]:
    """Return the cost and its slope on the ellipse. From Python, `curve` is a user's cost."""
    return curve(angle)


@overload(_along, jit_options={"fastmath": {"reassoc", "contract"}, "error_model": "numpy"})
def _along_built_in(curve: Any, angle: float) -> Any:
    """In compiled code `curve` holds the ellipse, so that one line search serves both."""

    def along(curve: Any, angle: float) -> tuple[float, float]:
        (point, tangent, be), cos, sin = curve, math.cos(angle), math.sin(angle)
        l1 = l2 = quadratic = slope_l1 = half_slope_l2 = half_slope = 0.0
        for i in range(point.shape[1]):
            w, Dw = cos * point[0, i] + sin * tangent[0, i], cos * point[2, i] + sin * tangent[2, i]
            u = cos * tangent[0, i] - sin * point[0, i]
            l1 += abs(w)
            l2 += w * w
            quadratic += w * Dw
            slope_l1 += u * ((w > 0) - (w < 0))
            half_slope_l2 += u * w
            half_slope += u * Dw
        ratio = l1 / l2
        half_slope += be * ratio * (slope_l1 - ratio * half_slope_l2)
        return quadratic + be * ratio * l1, 2 * half_slope

    return along


@base.jit
def _line_search(curve: Any, E: float, slope: float, step: float, scan: int, budget: int) -> float:
    """Descend from angle 0, then from each of `scan` multiples of `step` that is clearly lower."""
    best, lowest, a = 0.0, E, 0.0
    for k in range(scan + 1):
        if k:
            if budget < 1:
                break
            a = step * ((k + 1) // 2 if k % 2 else -k // 2)
            E, slope = _along(curve, a)
            budget -= 1
            if lowest - 1e-10 * abs(lowest) <= E:
                continue
        # Step downhill until a minimum lies between a and b, then close in by secants.
        # Stopping just short of a kink keeps the sign of that weight clear of rounding.
        flat, reach, b, slope_b = 1e-3 * abs(slope), step, math.inf, 0.0
        while budget > 0 and abs(slope) > flat and abs(b - a) > 1e-4 * abs(a) + 1e-15:
            if b == math.inf:
                t = a - math.copysign(reach, slope)
                reach *= 2
            elif slope * slope_b < 0:
                t = a + (b - a) * min(max(slope / (slope - slope_b), 0.1), 0.9)
            else:
                t = a + (b - a) / 4
            E_t, slope_t = _along(curve, t)
            budget -= 1
            if E_t >= E:
                b, slope_b = t, slope_t
            else:
                if slope * slope_t < 0:
                    b, slope_b = a, slope
                a, E, slope = t, E_t, slope_t
        best, lowest = a, E
    return best


# ---- Kernels: the support -----------------------------------------------------------------------


@base.jit
def _measure(point: Array, scale: Array) -> tuple[float, float, float]:
    """Return y'Dy, |w|_1 and |w|_2^2."""
    quadratic = l1 = l2 = 0.0
    for i in range(len(scale)):
        w = scale[i] * point[0, i]
        quadratic += point[0, i] * point[2, i]
        l1 += abs(w)
        l2 += w * w
    return quadratic, l1, l2


@base.jit
def _evaluate(problem: Any, y: Array, point: Array) -> float:
    """Scale y on to the ellipsoid, fill `point` with it and its products, and return its cost."""
    (blocks, _, scale, be), square = problem, 0.0
    for i in range(len(y)):
        point[1, i] = point[2, i] = 0.0
    for i in range(len(y)):
        if y[i] != 0:
            for j in range(len(y)):
                point[1, j] += y[i] * blocks[0, i, j]
                point[2, j] += y[i] * blocks[1, i, j]
    for i in range(len(y)):
        square += y[i] * point[1, i]
    factor = 1 / math.sqrt(square)
    for i in range(len(y)):
        y[i] *= factor
        point[0, i], point[1, i], point[2, i] = y[i], point[1, i] * factor, point[2, i] * factor
    quadratic, l1, l2 = _measure(point, scale)
    return quadratic + be * l1 * l1 / l2


@base.jit
def _restrain(y: Array, normals: Array) -> bool:
    """Make y orthogonal to the normals on its own support, and say if anything is left."""
    frame, mask, before = np.empty((len(normals), len(y))), np.empty(len(y)), 0.0
    for i in range(len(y)):
        mask[i], before = y[i] != 0, max(before, abs(y[i]))
        for row in range(len(normals)):
            frame[row, i] = normals[row, i] * mask[i]
    _project(y, frame[: _orthonormalise(frame, np.intp(0), mask, _DEPENDENT)], mask)
    for i in range(len(y)):
        y[i] *= abs(y[i]) > 1e-14 * before
    return _dot(y, y, mask) > 1e-6 * before**2


@base.jit
def _slopes(
    point: Array, normals: Array, scale: Array, signs: Array, be: float, slopes: Array
) -> float:
    """Fill in the slopes net of the multipliers, in units of the l1 threshold.

    At a stationary point they are 0 where the sign is set, and at most 1 in size elsewhere.
    Return the largest departure from that.
    """
    quadratic, l1, l2 = _measure(point, scale)
    ratio, M, N = l1 / l2, len(normals), len(scale)
    frame, mask = np.empty((M + 1, N)), np.empty(N)
    for i in range(N):
        mask[i] = abs(signs[i])
        smooth = (point[2, i] - quadratic * point[1, i]) / (be * ratio)
        slopes[i] = smooth + scale[i] * (signs[i] - ratio * scale[i] * point[0, i])
        for row in range(M):
            frame[row, i] = normals[row, i]
    length = math.sqrt(_dot(point[1], point[1], mask))
    for i in range(N):
        frame[M, i] = point[1, i] / length
    _project(slopes, frame[: _orthonormalise(frame, np.intp(0), mask, _DEPENDENT)], mask)
    worst = 0.0
    for i in range(N):
        slopes[i] /= scale[i]
        worst = max(worst, abs(slopes[i]) - 1 + mask[i])
    return worst


@base.jit
def _admit(C: Array, y: Array, slopes: Array, signs: Array, goal: float, cycling: bool) -> bool:
    """Give signs to the zero weights with the steepest slopes. Say if there is nothing to do.

    If steps are `cycling` among weights that cannot move, admit only the first: Bland's rule.
    """
    residual, size = 0.0, 0
    for i in range(len(y)):
        if signs[i] != 0:
            residual, size = max(residual, abs(slopes[i])), size + 1
    quota, idle = 1 if cycling else 2 + size // 3, residual <= goal
    while quota:
        j, steepest = -1, 1 + max(goal, residual)
        for i in range(len(y)):
            if signs[i] == 0 and abs(slopes[i]) > steepest and not (cycling and j >= 0):
                j, steepest = i, abs(slopes[i])
        if j < 0:
            break
        sign = -math.copysign(1.0, slopes[j])
        for i in range(len(y)):
            # Opposite weights on twins would grow without bound and change only the penalty.
            twin = signs[i] != 0 and C[j, i] ** 2 > (1 - 1e-9) * C[i, i] * C[j, j]
            if twin and (y[i] == 0 or sign * signs[i] * C[j, i] < 0):
                sign = slopes[j] = 0.0
        if sign != 0:
            signs[j], quota, idle = sign, quota - 1, False
            slopes[j] += sign
    return idle


@base.jit
def _model(
    problem: Any, point: Array, signs: Array, slopes: Array, free: Array, model: Any
) -> tuple[int, float]:
    """Fill in half the Hessian and gradient on the tangent space of the `free` weights.

    Along the `frame` of normals the Hessian is set positive. Return the rank of the frame, and
    the size of the penalty's concave part.
    """
    (blocks, normals, scale, be), (hessian, frame, gradient) = problem, model
    quadratic, l1, l2 = _measure(point, scale)
    k, M, ratio, concavity, largest = len(free), len(normals), l1 / l2, 0.0, 0.0
    bend, ones, pull = np.empty(k), np.empty(k), np.empty(k)
    for a in range(k):
        i = free[a]
        bend[a], ones[a] = scale[i] * (signs[i] - 2 * ratio * scale[i] * point[0, i]), 1.0
        gradient[a], frame[M, a] = be * ratio * scale[i] * slopes[i], point[1, i]
        for row in range(M):
            frame[row, a] = normals[row, i]
    for a in range(k):
        i = free[a]
        for b in range(k):
            smooth = blocks[1, i, free[b]] - quadratic * blocks[0, i, free[b]]
            hessian[a, b] = smooth + be / l2 * bend[a] * bend[b]
        concave = be * (ratio * scale[i]) ** 2
        largest, concavity = max(largest, abs(hessian[a, a]) + concave), max(concavity, concave)
        hessian[a, a] -= concave
    length = math.sqrt(_dot(frame[M], frame[M], ones))
    for a in range(k):
        frame[M, a] /= length
    rank = _orthonormalise(frame, np.intp(0), ones, _DEPENDENT)
    _project(gradient, frame[:rank], ones)
    for row in range(rank):  # H becomes P H P + largest * q q', with P = I - q q'.
        q = frame[row]
        for a in range(k):
            pull[a] = _dot(hessian[a], q, ones)
        half = (_dot(pull, q, ones) + largest) / 2
        for a in range(k):
            pull[a] -= half * q[a]
        for a in range(k):
            for b in range(k):
                hessian[a, b] -= q[a] * pull[b] + pull[a] * q[b]
    return rank, concavity


@base.jit
def _solve_triangle(factor: Array, z: Array, transpose: bool) -> None:
    for n in range(len(z)):
        a = len(z) - 1 - n if transpose else n
        total = z[a]
        for b in range(0 if transpose else a):
            total -= factor[a, b] * z[b]
        z[a] = total = total / factor[a, a]
        for b in range(a if transpose else 0):
            z[b] -= total * factor[a, b]


@base.jit
def _walk(
    factor: Array, frame: Array, stops: Array, state: Array, i: int, n_stops: int
) -> tuple[int, int]:
    """Walk towards the model's minimum. Stop each weight that reaches zero, and clear its `held`.

    In the coordinates of the Cholesky factor a stop is one more projection, so one factorisation
    serves any number of them. Start with i = -1, and minus the gradient in `rest`. To let Ctrl-C
    in, a long walk returns early with the next weight to stop, and is resumed from there.
    """
    y, held, step, rest, moving, ones = state[0], state[1], state[2], state[3], state[4], state[5]
    k, move, rounding = len(y), np.empty(len(y)), 1e-15 * math.sqrt(_dot(y, y, ones))
    for _ in range(1 + 10**8 // k**2):
        z = rest if i < 0 else stops[n_stops]
        for a in range(0 if i < 0 else k):
            z[a] = a == i
        _project(z, frame, ones)
        _solve_triangle(factor, z, np.bool_(False))
        if i >= 0:
            moving[i] = 0.0
            # A weight that the constraints hold still keeps its sign: its move was rounding.
            if _orthonormalise(stops[: n_stops + 1], n_stops, ones, 1e-13 / factor[i, i]) > n_stops:
                held[i], step[i], n_stops = 0.0, -y[i], n_stops + 1
                _project(rest, stops[n_stops - 1 : n_stops], ones)
        for a in range(k):
            move[a] = rest[a]
        _solve_triangle(factor, move, np.bool_(True))
        _project(move, frame, ones)
        i, reach = -1, 1.0
        for a in range(k):
            move[a] *= moving[a] * (y[a] != 0 or abs(move[a]) > rounding)
            if held[a] * move[a] < 0 and held[a] * (y[a] + step[a] + reach * move[a]) < 0:
                i, reach = a, max(-(y[a] + step[a]) / move[a], 0.0)
        for a in range(k):
            step[a] += reach * move[a]
            rest[a] *= 1 - reach
        if i < 0:
            break
    return i, n_stops


@base.jit
def _reach(normals: Array, y: Array, signs: Array, d: Array) -> float:
    """Return how far y may move along d before a sign changes, or rounding breaks a constraint."""
    reach, largest = 256.0, 0.0
    for i in range(len(y)):
        largest = max(largest, abs(y[i]))
        if signs[i] * d[i] < (0 if y[i] else -1e-15):
            reach = min(reach, -y[i] / d[i])
    for row in range(len(normals)):
        error = leak = 0.0
        for i in range(len(y)):
            error, leak = error + normals[row, i] * y[i], leak + normals[row, i] * d[i]
        reach = min(reach, max(1e-11 * largest - abs(error), 1e-14 * largest) / abs(leak))
    return reach


@base.jit
def _advance(problem: Any, limit: float, point: Array, move: Any, y: Array, signs: Array) -> float:
    """Move y by a multiple of a step, within its signs. Return the gain, or -1 past `limit`."""
    (blocks, normals, scale, be), (free, held, step) = problem, move
    quadratic, l1, l2 = _measure(point, scale)
    yC = yD = dC = dD = d1 = y2 = d2 = largest = 0.0
    spread = np.empty(len(y))
    for i in range(len(y)):
        spread[i], largest = 0.0, max(largest, abs(y[i]))
    for a in range(len(free)):
        i, d = free[a], step[a]
        spread[i], Cd, Dd = d, blocks[0, i, i] * d / 2, blocks[1, i, i] * d / 2
        for j in range(i):
            Cd += blocks[0, i, j] * spread[j]
            Dd += blocks[1, i, j] * spread[j]
        dC, dD = dC + 2 * d * Cd, dD + 2 * d * Dd
        yC, yD, d1 = yC + d * point[1, i], yD + d * point[2, i], d1 + d * scale[i] * signs[i]
        y2, d2 = y2 + d * y[i] * scale[i] ** 2, d2 + (d * scale[i]) ** 2
    # Along the step, the change in cost is a ratio of quadratics, free of cancellation.
    reach = _reach(normals, y, signs, spread)
    penalty, t, best, gain = l1 * l1 / l2, min(reach, 1.0), 0.0, 0.0
    for _ in range(100):
        square = 1 + t * (2 * yC + t * dC)
        change = t * (2 * (yD - quadratic * yC) + t * (dD - quadratic * dC)) / square
        rise = t * (2 * (l1 * d1 - penalty * y2) + t * (d1 * d1 - penalty * d2))
        change += be * rise / (l2 + t * (2 * y2 + t * d2))
        if -change > gain and square > 0.5:
            best, gain, t = t, -change, min(2 * t, reach)
        elif best:
            break
        else:
            t /= 2
    square, magnitude = 1 + best * (2 * yC + best * dC), 0.0
    for a in range(len(free)):
        magnitude += blocks[0, free[a], free[a]] * (y[free[a]] + best * step[a]) ** 2
    if magnitude > limit * square and best:
        return -1.0
    for a in range(len(free)):
        i = free[a]
        moved = y[i] + best * step[a]
        if signs[i] * moved < 1e-14 * largest:
            if y[i] != 0 or held[a] == 0:
                signs[i] = 0.0
            moved = 0.0
        y[i] = moved
    return gain


@base.jit
def _pursue(metric: Array, feature: Array, path: Array, columns: Array, basis: Array) -> int:
    """Fill row k of `path` with a greedy solution of metric @ y = feature on k + 1 points.

    This is a pivoted Cholesky factorisation. Return the number of rows filled.
    """
    m = len(feature)
    residual, rest = np.empty(m), np.empty(m)
    for i in range(m):
        residual[i], rest[i] = feature[i], metric[i, i]
    for k in range(len(path)):
        j, score = -1, 0.0
        for i in range(m):
            if rest[i] > 1e-10 * abs(metric[i, i]) and residual[i] ** 2 > score * rest[i]:
                j, score = i, residual[i] ** 2 / rest[i]
        if j < 0:
            return k
        root = math.sqrt(rest[j])
        basis[k, j] = 1 / root
        for i in range(m):
            columns[k, i] = metric[j, i] / root
        for earlier in range(k):
            weight = columns[earlier, j] / root
            for i in range(m):
                columns[k, i] -= weight * columns[earlier, i]
                basis[k, i] -= weight * basis[earlier, i]
        weight = residual[j] / root
        for i in range(m):
            path[k, i] = weight * basis[k, i] + (path[k - 1, i] if k else 0.0)
            residual[i] -= weight * columns[k, i]
            rest[i] -= columns[k, i] ** 2
        rest[j] = 0.0
    return len(path)


@base.jit
def _border(borders: Array, values: Array, diagonals: Array, floor: float, count: int) -> None:
    """For each point, form the arrow matrix that it would make, and bound its lowest eigenvalues.

    On entry `borders` holds the products of C and D with the support's eigenvectors, above a spare
    row. Then borders[1] holds the arrows' last rows, and borders[0, -1] lower bounds on the sums of
    their `count` lowest eigenvalues.
    """
    size, N, bounds, corners = len(values), borders.shape[2], borders[0, -1], borders[1, -1]
    rest, top = np.empty(N), np.empty(N)
    for i in range(N):
        rest[i], corners[i] = diagonals[0, i], diagonals[1, i]
    for k in range(size):
        for i in range(N):
            p, q = borders[0, k, i], borders[1, k, i]
            rest[i] -= p * p
            corners[i] += p * (values[k] * p - 2 * q)
            borders[1, k, i] = q - values[k] * p
    for i in range(N):  # A negative squared distance from the support shows how coarse C is.
        floor = max(floor, -10 * rest[i])
    for i in range(N):
        bounds[i] = 0.0 if rest[i] > 1e-9 * diagonals[0, i] + floor else math.inf
        rest[i] = 1 / math.sqrt(max(rest[i], floor))
        corners[i] = top[i] = corners[i] * rest[i] * rest[i]
    # Fold the higher eigenvalues into the tip, at the least favourable place: values[last].
    last = min(count, size) - 1
    for k in range(size):
        weight = 1 / max(values[k] - values[last], 1e-100) if k > last else 0.0
        for i in range(N):
            borders[1, k, i] *= rest[i]
            top[i] -= weight * borders[1, k, i] ** 2
    for i in range(N):
        if size < count:
            bounds[i] += top[i]
        else:  # The 2 x 2 corner gives a lower bound on the one eigenvalue that is left out.
            half, edge = (top[i] - values[last]) / 2, borders[1, last, i] ** 2
            root = math.sqrt(half * half + edge)
            bounds[i] += values[last] - (edge / (root + half) if half > 0 else root - half)
            top[i] = values[last] + max(half + root, 0.0)
    for k in range(last + (size < count)):
        for i in range(N):
            gain = borders[1, k, i] ** 2 / max(top[i] - values[k], 1e-100)
            bounds[i] += values[k] - (gain if size >= count else 0.0)


@base.jit
def _best_arrow(borders: Array, values: Array, count: int, to_beat: float) -> tuple[int, float]:
    """Solve the arrows of `_border` in order of their bounds, until none left can win."""
    size, bounds, best = len(values), borders[0, -1], -1
    squares = np.empty(size)
    while True:
        point, bound = -1, to_beat - 1e-13 * abs(to_beat) if best >= 0 else to_beat
        for i in range(len(bounds)):
            if bounds[i] < bound:
                point, bound = i, bounds[i]
        if point < 0:
            return best, to_beat
        if size < count:  # All the eigenvalues count, so the bound is the trace.
            return point, bound
        tip, total, bounds[point] = borders[1, size, point], 0.0, math.inf
        floor = min(values[0], tip)
        for k in range(size):
            squares[k] = borders[1, k, point] ** 2
            floor -= abs(borders[1, k, point])
        for root in range(count):  # Bisect the secular equation between its poles.
            low, high = values[root - 1] if root else floor, values[root]
            for _ in range(56):
                middle = (low + high) / 2
                secular = tip - middle
                for k in range(size):
                    secular -= squares[k] / (values[k] - middle)
                low, high = (middle, high) if secular > 0 else (low, middle)
            total += high
        if total < to_beat:
            best, to_beat = point, total
