"""matlab_reference/hecgd.m in plain NumPy, with faults that can be switched on.

The parity tests put it in the library's place, to show that the stored runs catch each fault.
"""

from types import SimpleNamespace

import numpy as np
import scipy.linalg

FAULTS = {  # And the check that must fail.
    "Fletcher-Reeves": "plg",
    "no transport": "plg",
    "restart off by one": "plg",
    "no re-projection": "classic constraints",
    "wrong interval": "plg",
    "either tolerance stops": "plg",
    "a fixed angle": "rising cost",
    "gradient without D'": "errsokm",
    "sign(0) = 1": "errsokm",
}
DEFAULTS = {"Nit": 100, "Nit_inner": 500, "Nit_restart": 0, "reduction": False, "symmetry": True}


def errsokm(fault, w, D, be):
    ratio = np.abs(w).sum() / (w @ w)
    signs = np.sign(w) + (w == 0) * (fault == "sign(0) = 1")
    slope = 2 * D @ w if fault == "gradient without D'" else (D + D.T) @ w
    return w @ D @ w + be * ratio**2 * (w @ w), slope + 2 * be * ratio * (signs - ratio * w)


def frame(A):
    return scipy.linalg.orth(A, rcond=1e-12) if A.size else A


def project(v, Q, free):
    v = v * free
    for _ in range(2):
        v = (v - Q @ (Q.T @ v)) * free
    return v


def hecgd(fault, w, C, D, be, W, opt, *, errfun, **_):
    opt = SimpleNamespace(**DEFAULTS | {"tol": [1e-4, 1e-4, 1e-3]} | opt)
    span = np.pi if bool(opt.symmetry) != (fault == "wrong interval") else 2 * np.pi

    def cost(w):
        with np.errstate(invalid="ignore"):
            E, G = errfun(w, D, be)
        return (E, G) if np.isfinite(E) else (np.inf, 0 * w)

    normals, free = frame(C @ W), np.ones(len(w), bool)
    w = project(w - W @ np.linalg.pinv(W.T @ C @ W) @ W.T @ C @ w, normals, free)
    w = w / np.sqrt(w @ C @ w)
    (E, G), old, d = cost(w), None, None
    costs, points = [E], [w]
    for iteration in range(int(opt.Nit)):
        Q = frame(np.c_[normals, C @ w / np.linalg.norm(C @ w)] * free[:, None])
        g = project(G, Q, free)
        if Q.shape[1] >= free.sum() or not g.any():
            break
        phase = opt.Nit_restart and iteration % opt.Nit_restart == (fault == "restart off by one")
        if iteration and not phase:
            beta = g @ (g - project(old, Q, free) * (fault != "Fletcher-Reeves")) / (old @ old)
            d = max(beta, 0) * project(d, Q, free) - g
        d, old = -g if not iteration or phase or d @ g >= 0 else d, g
        u = d / (length := np.sqrt(d @ C @ d))
        a = 0.1 if fault == "a fixed angle" else line_search(cost, w, u, span, opt.Nit_inner)
        d = d if fault == "no transport" else length * (np.cos(a) * u - np.sin(a) * w)
        w = np.cos(a) * w + np.sin(a) * u
        if opt.reduction and np.any((keep := free & (np.abs(w) >= opt.tol[2])) != free):
            Q = frame(normals * keep[:, None]) * (fault != "no re-projection")
            if (v := project(w, Q, keep)) @ C @ v > 1e-12:
                w, free = v, keep
        w = w / np.sqrt(w @ C @ w)
        E, G = cost(w)
        small = np.abs(w - points[-1]).max() < opt.tol[0], abs(E - costs[-1]) < opt.tol[1]
        costs.append(E), points.append(w)
        if any(small) if fault == "either tolerance stops" else all(small):
            break
    return SimpleNamespace(elg=np.array(costs), plg=np.array(points).T)


def line_search(cost, w, u, span, budget):
    def along(a):
        E, G = cost(np.cos(a) * w + np.sin(a) * u)
        return E, G @ (np.cos(a) * u - np.sin(a) * w)

    best, lowest = 0.0, np.inf
    for a in np.array([0, 1, -1, 2, -2, 3, -3, 4]) * span / 8:
        if a and (budget := budget - 1) < 0:
            break
        E, slope = along(a)
        if a and lowest - 1e-10 * abs(lowest) <= E:
            continue
        flat, reach, b, slope_b = 1e-3 * abs(slope), span / 8, np.inf, 0.0
        while budget > 0 and abs(slope) > flat and abs(b - a) > 1e-4 * abs(a) + 1e-15:
            if b == np.inf:
                t, reach = a - np.sign(slope) * reach, 2 * reach
            else:
                share = (
                    np.clip(slope / (slope - slope_b), 0.1, 0.9) if slope * slope_b < 0 else 0.25
                )
                t = a + (b - a) * share
            (E_t, slope_t), budget = along(t), budget - 1
            if E_t >= E:
                b, slope_b = t, slope_t
            else:
                b, slope_b = (a, slope) if slope * slope_t < 0 else (b, slope_b)
                a, E, slope = t, E_t, slope_t
        best, lowest = a, E
    return best
