"""Judge hecgd against runs saved by record_runs.m. Exits with 1 unless every run agrees."""

import argparse
import runpy
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.io import loadmat, whosmat
from scipy.sparse import issparse

from errsokm import errsokm
from hecgd import ConvergenceWarning, Result, hecgd

type Array = NDArray[np.float64]
type Cost = Callable[[Array, Any, Any], tuple[float, Array]]  # D and be are the user's own.
Run = SimpleNamespace  # A file's variables. docs/parity.md lists them.

REFERENCE = Path(__file__).resolve().parents[1]
FORMATS = 1, 2
MARGIN = 1e-3  # How far above their cost ours may end.
EFFORTS = 3, 10, 30, 100  # These are tried where it ends higher.
SAME_COST = 1e-12  # errsokm is one formula, so only rounding may differ.
THEIR_CONSTRAINTS = 1e-6  # Another iteration may drift from the constraints,
OUR_CONSTRAINTS = 1e-9  # but "classic" may not.
STEADY = 1e-8  # While a run's twin stays this close, rounding has not yet been amplified,
FOLLOWS = 1e-6  # and "classic" must stay this close.
ROUNDING = 1e-9  # Of the terms of any cost, with room for those that a user's cost hides.
TINY = 1e-300  # Keeps a quotient finite.
# The source_hash of release 0.1.0's .m files, which "classic" follows too.
EARLIER_REFERENCES = {6413661225740}
INPUTS = "w0", "C", "D", "be", "W", "opt", "source_hash"
OUTPUTS = "w", "elg", "plg", "twin_elg", "twin_plg", "errsokm_w", "errsokm_E", "errsokm_G"
COST_VALUES = "errfun_E", "errfun_G"


def cost_linear(w: Array, D: Array, be: float) -> tuple[float, Array]:
    return D.sum(axis=1) @ w, D.sum(axis=1)


def cost_ripple(w: Array, D: Array, be: float) -> tuple[float, Array]:
    phase = 2 * w.sum()
    return w @ D @ w + be * np.cos(phase), (D + D.T) @ w - 2 * be * np.sin(phase)


def cost_barrier(w: Array, D: Array, be: float) -> tuple[float, Array]:
    return -D.sum(axis=1) @ np.log(w), -D.sum(axis=1) / w


COSTS = {cost.__name__: cost for cost in (errsokm, cost_linear, cost_ripple, cost_barrier)}


def checksum(*files: Path) -> int:
    """The hash that record_runs.m stores."""
    total = 0
    for byte in b"".join(file.read_bytes() for file in files).replace(b"\r", b""):
        total = (257 * total + byte) % (2**44 - 17)
    return total


def reference_hash() -> int:
    return checksum(REFERENCE / "hecgd.m", REFERENCE / "errsokm.m")


def read_variables(path: Path) -> dict[str, Any]:
    load = partial(loadmat, str(path), simplify_cells=True, spmatrix=False)
    # MATLAB stores whole numbers as small integers, whose arithmetic would wrap round. mat_dtype
    # mends that, but it also drops imaginary parts, which show where a cost left its domain.
    real = [name for name, _, _ in whosmat(str(path)) if name not in COST_VALUES]
    variables = load(variable_names=real, mat_dtype=True)
    for name, values in load(variable_names=COST_VALUES).items():
        if name in COST_VALUES:
            variables[name] = np.where(np.isreal(values), values.real, np.nan)
    return variables


def load_run(path: Path, costs: Mapping[str, Cost] = COSTS) -> Run:
    """Read a recorded run. `cost` is the Python form of its errfun, or None if there is none."""
    try:
        run = Run(**read_variables(path))
    except NotImplementedError:
        raise ValueError("it was saved with -v7.3: save it with -v7") from None
    except Exception as error:  # A damaged file can fail in any way.
        raise ValueError(f"the file is damaged or truncated ({error!r})") from None
    version = getattr(run, "format_version", None)
    if version not in FORMATS:
        raise ValueError(f"not a run in format 1 or 2: its format_version is {version}")
    if not len(getattr(run, "failure", "")):  # An empty string comes back as an empty array.
        run.failure = ""
    if run.failure and not hasattr(run, "w0"):
        return run
    needed = INPUTS if run.failure else INPUTS + OUTPUTS
    missing = [name for name in needed if name not in vars(run)]
    if missing:
        raise ValueError(f"the run is incomplete: it lacks {', '.join(missing)}")

    N = np.size(run.w0)
    run.w0 = np.reshape(run.w0, N)
    run.W = np.reshape(dense(run.W), (N, -1))
    run.C = as_matrix(run.C, N)
    if is_numeric(run.D):
        run.D = as_matrix(run.D, N)
    run.opt = dict(run.opt or {})
    run.errfun = run.opt.pop("errfun", "errsokm").lstrip("@")
    run.cost = costs.get(run.errfun)
    return run


def as_matrix(A: Any, N: int) -> Any:
    """loadmat squeezes a 1 x 1 matrix, and leaves a sparse one in the type that was stored."""
    if N == 1:
        return np.atleast_2d(dense(A))
    return A.astype(float) if issparse(A) else A


def dense(A: Any) -> Array:
    return A.toarray() if issparse(A) else A


def is_numeric(A: Any) -> bool:
    """D and be may be structs or cells, where a user's cost takes them."""
    return issparse(A) or (not isinstance(A, list) and np.asarray(A).dtype.kind in "fiu")


def or_infinite(error: float) -> float:
    return float(np.nan_to_num(error, nan=np.inf))


def columns(A: Array) -> Array:
    """Return the three recorded points, or their gradients, as rows."""
    return np.reshape(A, (-1, 3)).T


def distance(ours: Array, theirs: Array) -> float:
    """The largest difference, relative to the largest entry. NaN counts as infinite."""
    return or_infinite(np.abs(ours - theirs).max() / max(np.abs(ours).max(), TINY))


def constraint_error(run: Run, points: Array) -> float:
    points = np.reshape(points, (len(run.w0), -1))
    lengths = np.sqrt(np.maximum((run.W * (run.C @ run.W)).sum(axis=0), TINY))
    products = run.C @ points
    errors = np.vstack([(points * products).sum(axis=0) - 1, (run.W / lengths).T @ products])
    return or_infinite(np.abs(errors).max())


def errsokm_arguments(run: Run) -> tuple[Array, float]:
    """Return the D and be that record_runs.m gave to errsokm."""
    D_fits = is_numeric(run.D) and np.shape(run.D) == run.C.shape
    be_fits = is_numeric(run.be) and np.ndim(run.be) == 0 and run.be >= 0
    if D_fits and be_fits:
        return run.D, run.be
    return run.C, 1.0


def errsokm_error(run: Run, with_zeros: bool) -> float:
    """The page leaves the gradient at a zero weight open, so it counts only `with_zeros`."""
    D, be = errsokm_arguments(run)
    worst = 0.0
    for w, E, G in zip(columns(run.errsokm_w), run.errsokm_E, columns(run.errsokm_G), strict=True):
        our_E, our_G = errsokm(w, D, be)
        # Relative to the terms, because their sum may cancel.
        terms, slopes = errsokm(np.abs(w), abs(D), be)
        cost_error = abs(our_E - E) / (terms or 1)
        slope_errors = np.abs(our_G - G) / (np.abs([slopes, our_G]).max() or 1)
        if not with_zeros:
            slope_errors = slope_errors[w != 0]
        worst = max(worst, or_infinite(cost_error), or_infinite(slope_errors.max()))
    return worst


def cost_at(run: Run, w: Array) -> tuple[float, Array]:
    with np.errstate(all="ignore"):
        E, G = run.cost(np.ravel(w), run.D, run.be)
    return np.asarray(E, float).item(), np.ravel(G)


def errfun_agrees(run: Run) -> bool:
    """Whether the Python form of a user's cost gives what the .m file gave."""
    if not hasattr(run, "errfun_w"):  # Format 1 holds only elg, whose entries may lag behind w.
        if not np.size(run.elg):
            return True
        E, _ = cost_at(run, run.w)
        return np.isclose(run.elg, E, MARGIN, ROUNDING * np.ptp(run.elg)).any()

    points = columns(run.errfun_w)
    gradients = columns(run.errfun_G)
    terms = np.abs(run.errfun_E) + np.abs(points * gradients).sum(axis=1)
    inside = np.flatnonzero(np.isfinite(terms))  # The others are outside the cost's domain.
    # Near a minimum both may cancel, so all the points set the scales.
    cost_tolerance = ROUNDING * terms[inside].max(initial=0)
    slope_tolerance = ROUNDING * np.abs(gradients[inside]).max(initial=0)
    for k in inside:
        E, G = cost_at(run, points[k])
        if not abs(E - run.errfun_E[k]) <= cost_tolerance:
            return False
        if not np.abs(G - gradients[k]).max() <= slope_tolerance:
            return False
    return True


def default_margin(run: Run, effort: float = 1) -> tuple[float, int]:
    """Make the porter's call. Return how far it ends above the run, and its non-zeros.

    That is a share of the larger cost. For the built-in cost, the dense eigenvalue counts as a
    third, since the penalty may cancel it.
    """
    solve = partial(hecgd, run.w0, run.C, run.D, W=run.W, errfun=run.cost, verbose=False)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = solve(be=run.be, opt=run.opt, effort=effort)
        eigenvalue = solve(be=0).elg[-1] if run.cost is errsokm else 0.0
    ours = result.elg[-1]
    theirs, slopes = cost_at(run, run.w)
    # Costs that are zero but for rounding have nothing else to be compared with.
    if run.cost is errsokm:
        terms, _ = errsokm(np.abs(run.w), abs(run.D), 0)
    else:
        terms = np.abs(np.ravel(run.w)) @ np.abs(slopes)
    scale = max(abs(ours), abs(theirs), abs(eigenvalue), ROUNDING * terms, TINY)
    return or_infinite((ours - theirs) / scale), np.count_nonzero(result.w)


def rises(run: Run, points: Array) -> bool:
    """Whether the cost, computed afresh, rises beyond rounding where no weight was dropped."""
    costs, slopes = zip(*(cost_at(run, w) for w in points.T), strict=True)
    rounding = ROUNDING * (np.abs(costs) + np.abs(points.T * slopes).sum(axis=1))
    dropped = np.diff(np.count_nonzero(points, axis=0)) < 0
    return bool(np.any((np.diff(costs) > rounding[1:]) & ~dropped))


def common_length(ours: Array, theirs: Array, tolerance: float) -> int:
    """How many leading columns agree."""
    length = 0
    for our_column, their_column in zip(ours.T, theirs.T, strict=False):
        if distance(our_column, their_column) > tolerance:
            break
        length += 1
    return length


def iterations_shared(classic: Result, run: Run) -> int:
    """Where the histories part, for a log of any orientation, with or without the start."""
    log = np.atleast_2d(run.plg)
    logs = [A for A in (log, log.T) if len(A) == len(run.w0) and A.dtype.kind in "fiu"]
    ours = classic.plg[:, 1:]
    lengths = [common_length(ours, A[:, skip:], FOLLOWS) for A in logs for skip in (0, 1)]
    return max(lengths, default=0)


def history_faults(classic: Result, run: Run) -> tuple[list[str], int]:
    """Check "classic" against a run of our .m files. Also count the iterations compared."""
    plg = np.reshape(run.plg, (len(run.w0), -1))
    twin = np.reshape(run.twin_plg, (len(run.w0), -1))
    elg = np.atleast_1d(run.elg)
    steady = common_length(plg, twin, STEADY)
    is_steady_throughout = steady == len(elg) == twin.shape[1]
    follows = common_length(plg, classic.plg, FOLLOWS) >= steady
    checks = {
        "the twin parts within three iterations": steady >= min(4, len(elg)),
        "plg": follows,
        "elg": follows and distance(elg[:steady], classic.elg[:steady]) <= FOLLOWS,
        "length": not is_steady_throughout or len(classic.elg) == steady,
        "classic constraints": constraint_error(run, classic.plg) <= OUR_CONSTRAINTS,
        "rising cost": not rises(run, classic.plg),
    }
    return [name for name, passed in checks.items() if not passed], steady - 1


@dataclass
class Verdict:
    faults: list[str] = field(default_factory=list)
    errsokm: float = np.nan
    constraints: float = np.nan
    margin: float = np.nan
    iterations: int = 0
    shared: int = 0
    compared: int = 0
    nonzeros: str = "-"  # Ours, and theirs.
    effort: int = 1  # The least that brings the margin within its limit.
    lacks: str = ""  # The name of a cost that has no Python form.

    def __str__(self) -> str:
        if self.faults:
            return "FAIL: " + ", ".join(self.faults)
        if self.lacks:
            return f"NOT COMPARED: give {self.lacks} in --costs"
        if self.effort > 1:
            return f"ok: a higher minimum, but effort={self.effort} closes the gap"
        return "ok"


def judge(run: Run) -> Verdict:
    """Check what the page promises, and the whole history too if our .m files made the run."""
    if run.failure:
        return Verdict([f"the recording stopped: {run.failure}"])
    is_ours = run.source_hash in {reference_hash(), *EARLIER_REFERENCES}
    verdict = Verdict([], errsokm_error(run, is_ours), constraint_error(run, run.w))
    if verdict.errsokm > SAME_COST:
        verdict.faults.append("errsokm")
    if verdict.constraints > THEIR_CONSTRAINTS:
        verdict.faults.append("constraints")
    if not run.cost:
        verdict.lacks = run.errfun
    elif run.errfun != "errsokm" and not errfun_agrees(run):
        verdict.faults.append(f"the Python {run.errfun} gives another cost or gradient")
    else:
        judge_default(run, verdict)
        judge_classic(run, verdict, is_ours)
    return verdict


def judge_default(run: Run, verdict: Verdict) -> None:
    verdict.margin, count = default_margin(run)
    verdict.nonzeros = f"{count}/{np.count_nonzero(run.w)}"
    if verdict.margin <= MARGIN:
        return
    for effort in EFFORTS:
        margin, _ = default_margin(run, effort)
        if margin <= MARGIN:
            verdict.effort = effort
            return
    verdict.faults.append("margin")


def judge_classic(run: Run, verdict: Verdict, is_ours: bool) -> None:
    fields = {"errfun": run.cost, "method": "classic", "verbose": False}
    classic = hecgd(run.w0, run.C, run.D, run.be, run.W, run.opt, **fields)
    verdict.iterations = len(classic.elg) - 1
    verdict.shared = iterations_shared(classic, run)
    if is_ours:
        faults, verdict.compared = history_faults(classic, run)
        verdict.faults += faults
        verdict.iterations = np.size(run.elg) - 1


def judge_file(path: Path, costs: Mapping[str, Cost]) -> Verdict:
    try:
        return judge(load_run(path, costs))
    except Exception as error:  # One bad file, or one bad cost, must not hide the other rows.
        return Verdict([str(error) if isinstance(error, ValueError) else repr(error)])


def table_row(name: str, v: Verdict) -> str:
    figures = f"{v.errsokm:7.0e} {v.constraints:12.0e} {v.margin:+9.1e}".replace("+nan", "   -")
    follows = f"{v.shared}/{v.iterations}"
    return f"{name:28} {figures} {v.nonzeros:>10} {follows:>8}  {v}"


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that record_runs wrote")
    parser.add_argument("--costs", help="a Python file with a function for each errfun, by name")
    arguments = parser.parse_args(argv)
    paths = sorted(arguments.folder.glob("*.mat"))
    if not paths:
        parser.error("the folder holds no .mat files")
    own_costs = runpy.run_path(arguments.costs) if arguments.costs else {}
    costs = COSTS | own_costs | {"errsokm": errsokm}

    print(f"{'run':28} errsokm  constraints    margin  non-zeros  follows  verdict")
    verdicts = []
    for path in paths:
        verdict = judge_file(path, costs)
        print(table_row(path.stem, verdict))
        verdicts.append(verdict)

    compared = sum(v.compared for v in verdicts)
    if compared:
        total = sum(v.iterations for v in verdicts)
        print(f"Compared point for point: {compared} of {total} iterations")
    failed = len([v for v in verdicts if v.faults])
    unjudged = len([v for v in verdicts if v.lacks and not v.faults])
    summary = f"{len(verdicts) - failed - unjudged} runs agree, {failed} do not"
    print(f"{summary}, {unjudged} not compared" if unjudged else summary)
    return 1 if failed or unjudged else 0


if __name__ == "__main__":
    sys.exit(main())
