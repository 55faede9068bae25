"""How many calls of a user's smooth cost each solver needs, to reach the same accuracy."""

import numpy as np
import pymanopt
import scipy.linalg
from scipy.optimize import minimize
from scipy.stats import gmean

from problems import randn, solve

ACCURACY = 1e-7  # Of the fall in cost from the start.
MOST_CALLS = 3000  # A peer that needs more is charged this many.


def costs(case):
    """Yield a name, a cost and a start."""
    C, D, N = case.C, case.D, len(case.C)
    start, target = randn(0, N), C @ randn(1, N)
    gain = np.sqrt(N / np.trace(C))

    def contrast(w):
        sources = gain * C @ w
        return -np.logaddexp(sources, -sources).mean(), -gain * C @ np.tanh(sources) / N

    def barrier(w):
        return (-np.log(w).mean(), -1 / (N * w)) if w.min() > 0 else (np.inf, np.zeros(N))

    def robust_fit(w):
        errors = gain * (C @ w - target / np.sqrt(target @ randn(1, N)))
        return np.sqrt(1 + errors**2).sum(), gain * C @ (errors / np.sqrt(1 + errors**2))

    yield "quadratic", lambda w: (w @ D @ w, 2 * D @ w), start
    yield "ICA contrast", contrast, start
    yield "robust fit", robust_fit, start
    if not case.W.size:  # W would leave the positive start outside the domain.
        yield "log barrier", barrier, 1 + np.abs(start)


def normalised(case, cost, history):
    """The cost of v / sqrt(v'Cv), in an orthonormal basis of the admissible directions."""
    Z = scipy.linalg.null_space((case.C @ case.W).T) if case.W.size else np.eye(len(case.C))
    last = {}

    def function(x):
        if not np.array_equal(last.get("x"), x):  # One call gives both the cost and the gradient.
            Cv = case.C @ (v := Z @ x)
            length = np.sqrt(v @ Cv)
            E, G = cost(v / length)
            last.update(x=x.copy(), pair=(E, (G - Cv * (G @ v) / length**2) @ Z / length))
            history.append(E)
        return last["pair"]

    return function, Z


def lbfgsb(function, x):
    options = {"maxfun": MOST_CALLS, "maxiter": MOST_CALLS, "ftol": 0, "gtol": 0}
    minimize(function, x, jac=True, method="L-BFGS-B", options=options)


def on_the_sphere(optimizer):
    def run(function, x):
        sphere = pymanopt.manifolds.Sphere(len(x))
        cost = pymanopt.function.numpy(sphere)(lambda x: function(x)[0])
        gradient = pymanopt.function.numpy(sphere)(lambda x: function(x)[1])
        limits = {"max_iterations": MOST_CALLS // 2, "min_gradient_norm": 0, "verbosity": 0}
        task = pymanopt.Problem(sphere, cost, euclidean_gradient=gradient)
        optimizer(**limits).run(task, initial_point=x / np.linalg.norm(x))

    return run


PEERS = {
    "L-BFGS-B": [lbfgsb],
    "Pymanopt": [
        on_the_sphere(pymanopt.optimizers.ConjugateGradient),
        on_the_sphere(pymanopt.optimizers.SteepestDescent),
    ],
}


def calls_to_reach(goal, peer, case, cost, start):
    """Return NaN if the peer stops short, as in a higher minimum: counts cannot be compared."""
    function, Z = normalised(case, cost, history := [])
    with np.errstate(all="ignore"):
        peer(function, start @ Z)
    reached = np.flatnonzero(np.array(history) <= goal)
    if len(reached):
        return min(reached[0] + 1, MOST_CALLS)
    return MOST_CALLS if len(history) >= MOST_CALLS else np.nan


def compare(cases):
    """Return the geometric means of our calls over each peer's. Ours run to convergence."""
    ratios = {}
    for case in cases:
        for name, cost, start in costs(case):
            history = []

            def errfun(w, D, be, cost=cost, history=history):
                history.append(w)
                return cost(w)

            result = solve(start, case.C, None, 0, case.W, errfun=errfun, symmetry=False)
            goal = result.elg[-1] + ACCURACY * (result.elg[0] - result.elg[-1])
            for peer, runs in PEERS.items():
                counts = [calls_to_reach(goal, run, case, cost, result.plg[:, 0]) for run in runs]
                for key in (name, "all"):
                    ratio = len(history) / np.fmin.reduce(counts)
                    ratios.setdefault(f"Calls, {key}: ours / {peer}", []).append(ratio)
    ratios = {work: [r for r in values if r > 0] for work, values in sorted(ratios.items())}
    return {work: gmean(values) for work, values in ratios.items() if values}
