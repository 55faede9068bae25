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

from errsokm import errsokm
from hecgd import ConvergenceWarning, Result, hecgd

type Array = NDArray[np.float64]
Run = SimpleNamespace

REFERENCE = Path(__file__).resolve().parents[1]
FORMATS = 1, 2
MARGIN = 1e-3  # How far above their cost ours may end.
EFFORTS = 3, 10, 30, 100  # These are tried where it ends higher.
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


def load_run(path: Path, costs: Mapping[str, Callable[..., Any]] = COSTS) -> Run:
    """Read a recorded run. `cost` is the Python form of its errfun, or None if there is none."""
    try:
        run = Run(**read_variables(path))
    except NotImplementedError:
        raise ValueError("it was saved with -v7.3: save it with -v7") from None
    except Exception as error:  # A damaged file can fail in any way.
        raise ValueError(f"the file is damaged or truncated ({error!r})") from None
    if (version := getattr(run, "format_version", None)) not in FORMATS:
        raise ValueError(f"not a run in format 1 or 2: its format_version is {version}")
    run.failure = run.failure if len(getattr(run, "failure", "")) else ""
    if run.failure and not hasattr(run, "w0"):
        return run
    if missing := [name for name in INPUTS + OUTPUTS * (not run.failure) if name not in vars(run)]:
        raise ValueError(f"the run is incomplete: it lacks {', '.join(missing)}")
    N = np.size(run.w0)
    run.w0, run.W = np.reshape(run.w0, N), np.reshape(dense(run.W), (N, -1))
    if N == 1:
        run.C = np.atleast_2d(dense(run.C))
        run.D = np.atleast_2d(dense(run.D)) if is_numeric(run.D) else run.D
    run.C, run.D = (A.astype(float) if hasattr(A, "tocsr") else A for A in (run.C, run.D))
    run.opt = dict(run.opt or {})
    run.errfun = run.opt.pop("errfun", "errsokm").lstrip("@")
    run.cost = costs.get(run.errfun)
    return run


def dense(A: Any) -> Array:
    return A.toarray() if hasattr(A, "toarray") else A


def is_numeric(A: Any) -> bool:
    """D and be may be structs or cells, where a user's cost takes them."""
    return hasattr(A, "tocsr") or (not isinstance(A, list) and np.asarray(A).dtype.kind in "fiu")


def distance(ours: Any, theirs: Any) -> float:
    """The largest difference, relative to the largest entry. NaN counts as infinite."""
    error = np.abs(ours - theirs).max() / max(np.abs(ours).max(), 1e-300)
    return float(np.nan_to_num(error, nan=np.inf))


def constraint_error(run: Run, points: Any) -> float:
    points = np.reshape(points, (len(run.w0), -1))
    lengths = np.sqrt(np.maximum((run.W * (run.C @ run.W)).sum(axis=0), 1e-300))
    products = run.C @ points
    errors = np.vstack([(points * products).sum(axis=0) - 1, (run.W / lengths).T @ products])
    return float(np.nan_to_num(np.abs(errors).max(), nan=np.inf))


def errsokm_error(run: Run, with_zeros: bool) -> float:
    """The page leaves the gradient at a zero weight open, so it counts only `with_zeros`."""
    points, gradients = (np.reshape(A, (-1, 3)).T for A in (run.errsokm_w, run.errsokm_G))
    fits = is_numeric(run.D) and is_numeric(run.be) and np.shape(run.D) == run.C.shape
    fits = fits and np.ndim(run.be) == 0 and run.be >= 0
    D, be = (run.D, run.be) if fits else (run.C, 1.0)  # As record_runs.m chooses.
    worst = 0.0
    for w, E, G in zip(points, run.errsokm_E, gradients, strict=True):
        our_E, our_G = errsokm(w, D, be)
        # Relative to the terms, because their sum may cancel.
        terms, slopes = errsokm(np.abs(w), abs(D), be)
        slope_error = np.abs(our_G - G)[(w != 0) | with_zeros].max()
        errors = abs(our_E - E) / (terms or 1), slope_error / (np.abs([slopes, our_G]).max() or 1)
        worst = max(worst, *np.nan_to_num(errors, nan=np.inf))
    return worst


def cost_at(run: Run, w: Any) -> tuple[float, Array]:
    with np.errstate(all="ignore"):
        E, G = run.cost(np.ravel(w), run.D, run.be)
    return np.asarray(E, float).item(), np.ravel(G)


def errfun_agrees(run: Run) -> bool:
    """Whether the Python form of a user's cost gives what the .m file gave."""
    if not hasattr(run, "errfun_w"):  # Format 1 holds only elg, whose entries may lag behind w.
        E = cost_at(run, run.w)[0]
        return not np.size(run.elg) or np.isclose(run.elg, E, MARGIN, 1e-9 * np.ptp(run.elg)).any()
    points, gradients = (np.reshape(A, (-1, 3)).T for A in (run.errfun_w, run.errfun_G))
    terms = np.abs(run.errfun_E) + np.abs(points * gradients).sum(axis=1)
    # Near a minimum both may cancel, so all three points set the scales. NaN is outside the domain.
    inside = np.isfinite(terms)
    slopes, terms = np.abs(gradients[inside]).max(initial=0), terms[inside].max(initial=0)
    return all(
        abs(E - their_E) <= 1e-9 * terms and np.abs(G - their_G).max() <= 1e-9 * slopes
        for w, their_E, their_G in zip(
            points[inside], run.errfun_E[inside], gradients[inside], strict=True
        )
        for E, G in [cost_at(run, w)]
    )


def default_margin(run: Run, effort: float = 1) -> tuple[float, int]:
    """Make the porter's call. Return how far it ends above the run, and its non-zeros.

    That is a share of the larger cost. For the built-in cost, the dense eigenvalue counts as a
    third, since the penalty may cancel it.
    """
    solve = partial(hecgd, run.w0, run.C, run.D, W=run.W, errfun=run.cost, verbose=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        result = solve(be=run.be, opt=run.opt, effort=effort)
        eigenvalue = solve(be=0).elg[-1] if run.cost is errsokm else 0.0
    ours, (theirs, slopes) = result.elg[-1], cost_at(run, run.w)
    # Costs that are zero but for rounding have nothing else to be compared with.
    if run.cost is errsokm:
        rounding = 1e-9 * errsokm(np.abs(run.w), abs(run.D), 0)[0]
    else:
        rounding = 1e-9 * np.abs(np.ravel(run.w)) @ np.abs(slopes)
    scale = max(abs(ours), abs(theirs), abs(eigenvalue), rounding, 1e-300)
    return float(np.nan_to_num((ours - theirs) / scale, nan=np.inf)), np.count_nonzero(result.w)


def rises(run: Run, points: Array) -> bool:
    """Whether the cost, computed afresh, rises beyond rounding where no weight was dropped."""
    costs, slopes = zip(*(cost_at(run, w) for w in points.T), strict=True)
    rounding = 1e-9 * (np.abs(costs) + np.abs(points.T * slopes).sum(axis=1))
    dropped = np.diff(np.count_nonzero(points, axis=0)) < 0
    return bool(np.any((np.diff(costs) > rounding[1:]) & ~dropped))


def common_length(ours: Array, theirs: Array, tolerance: float) -> int:
    """How many leading columns agree."""
    close = [distance(a, b) <= tolerance for a, b in zip(ours.T, theirs.T, strict=False)]
    return [*close, False].index(False)


def iterations_shared(classic: Result, run: Run) -> int:
    """Where the histories part, for a log of any orientation, with or without the start."""
    N, log = len(run.w0), np.atleast_2d(run.plg)
    logs = [A for A in (log, log.T) if len(A) == N and A.dtype.kind in "fiu"]
    lengths = (
        common_length(classic.plg[:, 1:], A[:, skip:], 1e-6) for A in logs for skip in (0, 1)
    )
    return max(lengths, default=0)


def history_faults(classic: Result, run: Run) -> tuple[list[str], int]:
    """Check "classic" against a run of our .m files. Also count the iterations compared."""
    plg, twin = (np.reshape(log, (len(run.w0), -1)) for log in (run.plg, run.twin_plg))
    elg, steady = np.atleast_1d(run.elg), common_length(plg, twin, 1e-8)
    follows = common_length(plg, classic.plg, 1e-6) >= steady
    checks = {
        "the twin parts within three iterations": steady >= min(4, len(elg)),
        "plg": follows,
        "elg": follows and distance(elg[:steady], classic.elg[:steady]) <= 1e-6,
        "length": not steady == len(elg) == twin.shape[1] or len(classic.elg) == steady,
        "classic constraints": constraint_error(run, classic.plg) <= 1e-9,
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
    for name, limit in (("errsokm", 1e-12), ("constraints", 1e-6)):
        if getattr(verdict, name) > limit:
            verdict.faults.append(name)
    if not run.cost:
        verdict.lacks = run.errfun
    elif run.errfun != "errsokm" and not errfun_agrees(run):
        verdict.faults.append(f"the Python {run.errfun} gives another cost or gradient")
    else:
        verdict.margin, count = default_margin(run)
        verdict.nonzeros = f"{count}/{np.count_nonzero(run.w)}"
        if verdict.margin > MARGIN:
            verdict.effort = next((e for e in EFFORTS if default_margin(run, e)[0] <= MARGIN), 0)
            verdict.faults += ["margin"] * (not verdict.effort)
        fields = {"errfun": run.cost, "method": "classic", "verbose": False}
        classic = hecgd(run.w0, run.C, run.D, run.be, run.W, run.opt, **fields)
        verdict.iterations, verdict.shared = len(classic.elg) - 1, iterations_shared(classic, run)
        if is_ours:
            faults, verdict.compared = history_faults(classic, run)
            verdict.faults += faults
            verdict.iterations = np.size(run.elg) - 1
    return verdict


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that record_runs wrote")
    parser.add_argument("--costs", help="a Python file with a function for each errfun, by name")
    arguments = parser.parse_args(argv)
    paths = sorted(arguments.folder.glob("*.mat"))
    if not paths:
        parser.error("the folder holds no .mat files")
    costs = (runpy.run_path(arguments.costs) if arguments.costs else {}) | {"errsokm": errsokm}
    print(f"{'run':28} errsokm  constraints    margin  non-zeros  follows  verdict")
    verdicts = []
    for path in paths:
        try:
            v = judge(load_run(path, COSTS | costs))
        except Exception as error:  # One bad file, or one bad cost, must not hide the other rows.
            v = Verdict([str(error) if isinstance(error, ValueError) else repr(error)])
        verdicts.append(v)
        figures = f"{v.errsokm:7.0e} {v.constraints:12.0e} {v.margin:+9.1e}".replace("+nan", "   -")
        print(f"{path.stem:28} {figures} {v.nonzeros:>10} {f'{v.shared}/{v.iterations}':>8}  {v}")
    failed, compared = sum(bool(v.faults) for v in verdicts), sum(v.compared for v in verdicts)
    if compared:
        total = sum(v.iterations for v in verdicts)
        print(f"Compared point for point: {compared} of {total} iterations")
    agree = sum(str(v).startswith("ok") for v in verdicts)
    unjudged = len(verdicts) - agree - failed
    print(f"{agree} runs agree, {failed} do not" + f", {unjudged} not compared" * (unjudged > 0))
    return int(agree < len(verdicts))


if __name__ == "__main__":
    sys.exit(main())
