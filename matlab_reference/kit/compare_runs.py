"""Judge hecgd against runs saved by record_runs.m. Exits with 1 if any check fails."""

from __future__ import annotations

import argparse
import sys
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import scipy.io
from numpy.typing import NDArray

from errsokm import errsokm
from hecgd import ConvergenceWarning, Result, hecgd

Array = NDArray[np.float64]
Run = SimpleNamespace

REFERENCE = Path(__file__).resolve().parents[1]
FORMAT_VERSION = 1


def cost_linear(w: Array, D: Array, be: float) -> tuple[float, Array]:
    return D.sum(axis=1) @ w, D.sum(axis=1)


def cost_ripple(w: Array, D: Array, be: float) -> tuple[float, Array]:
    phase = 2 * w.sum()
    return w @ D @ w + be * np.cos(phase), (D + D.T) @ w - 2 * be * np.sin(phase)


COSTS = {cost.__name__: cost for cost in (errsokm, cost_linear, cost_ripple)}


def checksum(*files: Path) -> int:
    """The hash that record_runs.m stores."""
    total = 0
    for byte in b"".join(file.read_bytes() for file in files).replace(b"\r", b""):
        total = (257 * total + byte) % (2**44 - 17)
    return total


def reference_hash() -> int:
    return checksum(REFERENCE / "hecgd.m", REFERENCE / "errsokm.m")


def load_run(path: Path) -> Run:
    """Read a recorded run. `cost` is the Python form of its errfun, or None if there is none."""
    run = Run(**scipy.io.loadmat(str(path), simplify_cells=True))
    if (version := getattr(run, "format_version", None)) != FORMAT_VERSION:
        raise ValueError(f"not a run in format {FORMAT_VERSION}: its format_version is {version}")
    N = np.size(run.w0)
    run.w0, run.W = np.reshape(run.w0, N), np.reshape(dense(run.W), (N, -1))
    run.C, run.D = (np.reshape(A, (N, N)) for A in (run.C, run.D))
    run.opt = dict(run.opt or {})
    run.cost = COSTS.get(run.opt.pop("errfun", "errsokm").lstrip("@"))
    run.failure = run.failure if len(run.failure) else ""
    return run


def dense(A: Any) -> Array:
    return A.toarray() if hasattr(A, "toarray") else A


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
    worst = 0.0
    for w, E, G in zip(points, run.errsokm_E, gradients, strict=True):
        our_E, our_G = errsokm(w, run.D, run.be)
        # Relative to the terms, because their sum may cancel.
        terms, slopes = errsokm(np.abs(w), abs(run.D), run.be)
        slope_error = np.abs(our_G - G)[(w != 0) | with_zeros].max()
        errors = abs(our_E - E) / (terms or 1), slope_error / (np.abs([slopes, our_G]).max() or 1)
        worst = max(worst, *np.nan_to_num(errors, nan=np.inf))
    return worst


def default_margin(run: Run) -> float:
    """How far the default method ends above the run, as a share of the dense eigenvalue."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        ours, eigenvalue = (
            hecgd(run.w0, run.C, run.D, be, run.W, verbose=False).elg[-1] for be in (run.be, 0)
        )
    theirs = errsokm(run.w, run.D, run.be)[0]
    return (ours - theirs) / max(
        abs(eigenvalue), 1e-9 * abs(run.D).max() / abs(run.C).max(), 1e-300
    )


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
    weights = np.count_nonzero(classic.plg, axis=0)
    follows = common_length(plg, classic.plg, 1e-6) >= steady
    checks = {
        "the twin parts within three iterations": steady >= min(4, len(elg)),
        "plg": follows,
        "elg": follows and distance(elg[:steady], classic.elg[:steady]) <= 1e-6,
        "length": not steady == len(elg) == twin.shape[1] or len(classic.elg) == steady,
        "classic constraints": constraint_error(run, classic.plg) <= 1e-9,
        "rising cost": np.all((np.diff(classic.elg) <= 0) | (np.diff(weights) < 0)),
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


def judge(run: Run) -> Verdict:
    """Check what the page promises, and the whole history too if our .m files made the run."""
    if run.failure:
        return Verdict([f"the .m files stopped: {run.failure}"])
    is_ours = run.source_hash == reference_hash()
    verdict = Verdict([], errsokm_error(run, is_ours), constraint_error(run, run.w))
    if run.cost is errsokm:
        verdict.margin = default_margin(run)
    for name, limit in (("errsokm", 1e-12), ("constraints", 1e-6), ("margin", 1e-3)):
        if getattr(verdict, name) > limit:
            verdict.faults.append(name)
    if run.cost:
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
    paths = sorted(parser.parse_args(argv).folder.glob("*.mat"))
    if not paths:
        parser.error("the folder holds no .mat files")
    print(f"{'run':28} errsokm  constraints    margin  follows  verdict")
    verdicts = []
    for path in paths:
        try:
            v = judge(load_run(path))
        except (ValueError, TypeError, scipy.io.matlab.MatReadError) as error:
            v = Verdict([str(error)])
        verdicts.append(v)
        figures = f"{v.errsokm:7.0e} {v.constraints:12.0e} {v.margin:+9.1e}".replace("+nan", "   -")
        outcome = "FAIL: " + ", ".join(v.faults) if v.faults else "ok"
        print(f"{path.stem:28} {figures} {f'{v.shared}/{v.iterations}':>8}  {outcome}")
    failed, compared = sum(bool(v.faults) for v in verdicts), sum(v.compared for v in verdicts)
    if compared:
        total = sum(v.iterations for v in verdicts)
        print(f"Compared point for point: {compared} of {total} iterations")
    print(f"{len(verdicts) - failed} runs agree, {failed} do not")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
