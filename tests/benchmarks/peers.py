"""The alternatives. Each takes a Problem and returns w."""

import os
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pymanopt
import scipy.io
import scipy.linalg
import scipy.sparse
from scipy.sparse.linalg import LinearOperator, eigsh, lobpcg

import yardstick

REFERENCE = Path(__file__).resolve().parents[2] / "matlab_reference"


def plain_errsokm(w, D, be):
    Dw, ratio = D @ w, np.abs(w).sum() / (w @ w)
    G = Dw + D.T @ w + 2 * be * ratio * (np.sign(w) - ratio * w)
    return w @ Dw + be * ratio**2 * (w @ w), G


def textbook(p, **fields):
    return yardstick.numpy_hecgd(p.w, p.C, p.D, p.be, **fields)


def pymanopt_cg(p):
    """The cost is free of scale, so it lives on the sphere. Cost and gradient share products."""
    sphere, last = pymanopt.manifolds.Sphere(len(p.w)), {}

    def products(w):
        if last.get("w") is not w:
            last.update(w=w, Cw=p.C @ w, Dw=p.D @ w)
        return last["Cw"], last["Dw"]

    @pymanopt.function.numpy(sphere)
    def cost(w):
        Cw, Dw = products(w)
        return w @ Dw / (w @ Cw) + p.be * yardstick.penalty(w)

    @pymanopt.function.numpy(sphere)
    def gradient(w):
        (Cw, Dw), ratio = products(w), np.abs(w).sum() / (w @ w)
        smooth = (Dw - (w @ Dw) / (w @ Cw) * Cw) / (w @ Cw)
        return 2 * smooth + 2 * p.be * ratio * (np.sign(w) - ratio * w)

    optimizer = pymanopt.optimizers.ConjugateGradient(max_iterations=100, verbosity=0)
    task = pymanopt.Problem(sphere, cost, euclidean_gradient=gradient)
    w = optimizer.run(task, initial_point=p.w / np.linalg.norm(p.w)).point
    return w / np.sqrt(w @ p.C @ w)


def octave(p, reduction):
    """Return w, and the seconds that Octave spent in hecgd.m."""
    code = """addpath(getenv('reference')); load(getenv('file')); tic;
        w = hecgd(w(:), C, D, be, [], struct('verbose', false, 'reduction', reduction));
        seconds = toc; save('-v6', getenv('file'), 'w', 'seconds');"""
    with tempfile.TemporaryDirectory() as folder:
        file = str(Path(folder) / "problem.mat")
        scipy.io.savemat(file, p._replace(W=[])._asdict() | {"reduction": reduction})
        environment = os.environ | {"file": file, "reference": str(REFERENCE)}
        subprocess.run(
            ["octave-cli", "--eval", code], env=environment, check=True, capture_output=True
        )
        saved = scipy.io.loadmat(file, squeeze_me=True)
    return saved["w"], saved["seconds"]


def _inverse(A):
    factor = scipy.linalg.cho_factor(A.T, check_finite=False)[0]
    solve = scipy.linalg.blas.dtrsv
    return LinearOperator(A.shape, lambda x: solve(factor, solve(factor, x, trans=1)), dtype=float)


def _symmetric(A):
    """Products on SciPy's BLAS, so that ARPACK keeps to one pool of threads."""
    return LinearOperator(A.shape, lambda x: scipy.linalg.blas.dsymv(1, A.T, x), dtype=float)


def eigensolvers(p, residual):
    """SciPy's solvers for be = 0, asked for the `residual` that hecgd reaches."""
    C, D, start = p.C, p.D, {"v0": p.w, "tol": 1e-9, "maxiter": 50}

    def with_lobpcg():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return lobpcg(D, p.w[:, None].copy(), C, tol=residual, maxiter=500, largest=False)

    if scipy.sparse.issparse(C):
        return {"eigsh, sigma = 0": lambda: eigsh(D, 1, C, sigma=0, **start)}
    Cs, Ds = _symmetric(C), _symmetric(D)
    return {
        "lobpcg": with_lobpcg,
        "eigsh": lambda: eigsh(Ds, 1, Cs, Minv=_inverse(C), which="SA", ncv=10, **start),
        "eigsh, sigma = 0": lambda: eigsh(Ds, 1, Cs, sigma=0, OPinv=_inverse(D), ncv=10, **start),
        "eigh": lambda: scipy.linalg.eigh(D, C, subset_by_index=[0, 0], check_finite=False),
    }
