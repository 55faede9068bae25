"""Time everything that users call against its peers. See docs/performance.md."""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "tests" / "helpers"), str(ROOT / "docs" / "examples")]

import numpy as np
import threadpoolctl
from scipy.sparse.linalg import aslinearoperator

import cases
import estimators
import minima
import peers
import problems
import user_costs
import yardstick
from cases import Problem, problem
from errsokm import errsokm
from measure import Report, peak_megabytes, timed
from problems import components
from variables import odds, sparse_matrix, sparse_pca, wide_data


def ours(report, p, name="hecgd", **fields):
    return report.solver(name, lambda: problems.solve(*p, **fields).w, p)


def one_pass(report, p):
    return report.time("one pass", lambda: (p.C @ p.w, p.D @ p.w))


def duel(report, title, p):
    """Return our seconds, and those of the faster textbook variant."""
    report.heading(f"{title}, N = {len(p.w)}")
    seconds, cost = ours(report, p)
    variants = [
        report.solver(name, partial(peers.textbook, p, reduction=flag), p)
        for name, flag in (("textbook", False), ("textbook, reduction", True))
    ]
    if (lowest := min(c for _, c in variants)) < cost:
        print(f"  A peer's cost is lower, by {(cost - lowest) / abs(cost):.2%}")
    return seconds, min(t for t, _ in variants)


def digits(report):
    p = problem(report.data, "images", 1797, 0.003, centred=False)
    p = p._replace(be=2.0) if report.data == "first" else p
    seconds, baseline = duel(report, "The page's example", p)
    one_pass(report, p)
    report.ratio("Page's example: baseline / ours", baseline / seconds)
    ours(report, p, "hecgd, reduction", reduction=True)
    ours(report, p, "classic", method="classic")
    ours(report, p, "classic, reduction", method="classic", reduction=True)
    single = ours(report, p, "hecgd, effort = 0", effort=0)[0]
    report.ratio("Page's example: baseline / ours with effort = 0", baseline / single)
    theirs = report.solver("Pymanopt", partial(peers.pymanopt_cg, p), p)[0]
    report.ratio("Page's example: Pymanopt / ours", theirs / seconds)
    runs = [peers.octave(p, flag) for flag in (False, True)]
    theirs = min(report.row("Octave", t, w, p)[0] for w, t in runs)
    report.ratio("Page's example: Octave / ours", theirs / seconds)
    report.time("hecgd after a BLAS call", lambda: (p.C @ p.w, problems.solve(*p)))
    ours(report, p._replace(C=np.asfortranarray(p.C), D=np.asfortranarray(p.D)), "Fortran order")
    ours(report, p._replace(C=aslinearoperator(p.C), D=aslinearoperator(p.D)), "operators")
    report.heading("The same with five columns in W")
    ours(report, p._replace(W=components(p.C, p.D, p.be, 5).W))


def sparse(report):
    for name, N, strength in [
        ("manifold", 2000, 0.003), ("manifold", 2000, 0.03), ("large", 2000, 0.01),
        ("large", 2000, 0.1), ("large", 5000, 0.03),
    ]:  # fmt: skip
        seconds, baseline = duel(report, f"PCA, {name}", problem(report.data, name, N, strength))
        work = f"PCA, {name}, N = {N}, be = {strength}: baseline / ours"
        report.ratio(work, baseline / seconds)
    for title, name, N in [
        ("PCA", "images", 20), ("PCA", "images", 200),
        ("SFA", "series", 2000), ("CCA", "views", 2000),
    ]:  # fmt: skip
        seconds, baseline = duel(report, title, problem(report.data, name, N, 0.01))
        work = f"{title}, N = {N}, be = 0.01: baseline / ours"
        report.ratio(work, baseline / seconds)


def passes(report, N=5000):
    p = problem(report.data, "large", N, 0.03)
    report.heading(f"Passes, N = {N}")
    floor = one_pass(report, p)
    report.ratio(f"One component, N = {N}: passes", ours(report, p)[0] / floor)
    ten = report.time("ten components", lambda: components(p.C, p.D, p.be, 10))
    report.ratio(f"Ten components, N = {N}: passes", ten / floor)


def growth(report):
    small = problem(report.data, "large", 2000, 0.1)
    report.heading("Growth with N")
    seconds = ours(report, small, "dense, N = 2,000")[0]
    large = ours(report, problem(report.data, "large", 20_000, 0.1), "dense, N = 20,000")[0]
    report.ratio("Dense, N from 2,000 to 20,000: time ratio", large / seconds)
    passes(report, 20_000)
    cases.pencil.cache_clear()
    times = []
    for N in (20_000, 200_000):
        C, D = problems.tridiagonal(N, seed=len(report.data))
        times.append(
            ours(report, Problem(problems.randn(0, N), C, D, 1e-3), f"sparse, N = {N:,}")[0]
        )
    report.ratio("Sparse, N from 20,000 to 200,000: time ratio", times[1] / times[0])


def small_be(report):
    """Each side runs with the same setting of reduction."""
    for N, strength in itertools.product((1000, 1797), (0.01, 0.003, 0.001, 0.0005)):
        p = problem(report.data, "images", N, strength)
        for reduction in (True, False):
            title = f"PCA, N = {N}, be = {strength}, reduction={reduction}"
            report.heading(title)
            seconds, _ = ours(report, p, reduction=reduction)
            baseline, _ = report.solver(
                "textbook", partial(peers.textbook, p, reduction=reduction), p
            )
            report.ratio(f"{title}: baseline / ours", baseline / seconds)


def smooth(report):
    C, D = problems.tridiagonal(20_000, seed=len(report.data))
    pencils = {"tridiagonal, N = 20000": lambda: Problem(problems.randn(0, 20_000), C, D, 0)}
    if report.data == "first":
        pencils["Laplacian, 330 x 330"] = partial(cases.laplacian, 330)
    for title, name, N in [
        ("PCA", "images", 200), ("SFA", "series", 200), ("CCA", "views", 200),
        ("PCA", "images", 1797),
        ("PCA", "large", 5000), ("SFA", "series", 2000), ("CCA", "views", 2000),
    ]:  # fmt: skip
        pencils[f"{title}, N = {N}"] = partial(problem, report.data, name, N, 0)
    for title, make in pencils.items():
        p = make()
        report.heading(f"be = 0, {title}")
        (seconds, cost), w, times = ours(report, p), problems.solve(*p).w, []
        residual = max(np.linalg.norm(p.D @ w - cost * (p.C @ w)), 2e-9 * np.linalg.norm(p.D @ w))
        for name, solver in peers.eigensolvers(p, residual).items():
            try:
                theirs, (_, vectors) = timed(solver)
            except (np.linalg.LinAlgError, RuntimeError) as error:
                print(f"  {name:24} {type(error).__name__}")
                continue
            v = vectors[:, 0]
            value = report.row(name, theirs, v, p, peak_megabytes(solver))[1]
            if np.linalg.norm(p.D @ v - value * (p.C @ v)) < 10 * residual:
                times += [theirs] if abs(value - cost) < 1e-6 * abs(cost) else []
        if times:
            report.ratio(f"be = 0, {title}: SciPy / ours", min(times) / seconds)


def classic(report):
    for N in (20, 200, 2000, 5000):
        p, fields = problem(report.data, "large", N, 0.01), {"Nit": 40, "tol": (0, 0, 0)}
        report.heading(f"Forty classic iterations, N = {N}")
        seconds = ours(report, p, "classic", method="classic", **fields)[0]
        baseline = report.solver("textbook", partial(peers.textbook, p, **fields), p)[0]
        report.ratio(f"Classic, N = {N}: baseline / ours", baseline / seconds)
        ours(report, p, "Python errfun", method="classic", errfun=peers.plain_errsokm, Nit=5)


def cost(report):
    for N in (20, 200, 800, 1500, 5000):
        p = problem(report.data, "large", N, 0.01)
        report.heading(f"errsokm, N = {N}")
        seconds = report.time("errsokm", partial(errsokm, p.w, p.D, p.be))
        plain = report.time("NumPy", partial(peers.plain_errsokm, p.w, p.D, p.be))
        report.ratio(f"errsokm, N = {N}: NumPy / ours", plain / seconds)


def budget(report):
    C, D, _ = cases.pencil(report.data, "images", 1797)
    for count, size in [(1, 10), (5, 20), (10, 40)]:
        report.heading(f"{count} components on {size} points")
        seconds, result = timed(partial(components, C, D, 0, count, max_support=size))
        greedy, support = timed(partial(yardstick.greedy_support, C, D, size, count))
        costs = result.costs.sum(), yardstick.refit(C, D, support, count)
        print(f"  hecgd_components {seconds * 1e3:8.1f} ms  cost {costs[0]:.7g}")
        print(f"  greedy           {greedy * 1e3:8.1f} ms  cost {costs[1]:.7g}")
        report.ratio(f"{count} on {size} points: greedy / ours", greedy / seconds)


def large_budgets(report):
    C, D, _ = cases.pencil(report.data, "images", 1000)
    report.heading("Ten components on large budgets, N = 1000")
    times = [
        report.time(f"{size} points", partial(components, C, D, 0, 10, max_support=size))
        for size in (200, 400)
    ]
    report.time("max_loss = 0.02", partial(components, C, D, 0, 10, max_loss=0.02))
    report.time("max_nonzero = 25", partial(components, C, D, 0, 10, max_nonzero=25))
    report.ratio("Budget from 200 to 400: time ratio", times[1] / times[0])


def many(report):
    for count, N, strength, centred, reduction in [
        (10, 1200, 0.01, True, True),
        (100, 1000, 0.005, False, False),
    ]:
        p, times = problem(report.data, "images", N, strength, centred), []
        report.heading(f"{count} components, N = {N}, reduction={reduction}")
        for method in ("auto", "classic"):
            solve = partial(components, p.C, p.D, p.be, count, method=method, reduction=reduction)
            seconds, found = timed(solve, 0.4 if count < 100 else 0)
            print(f"  {method:24} {seconds * 1e3:10.1f} ms  cost {found.costs.sum():.6g}", end="")
            print(f"  non-zeros {np.count_nonzero(found.W)}")
            times.append(seconds)
        report.ratio(f"{count} components: classic / ours", times[1] / times[0])


def quality(report):
    if report.data != "first":  # It has its own data.
        return
    known = json.loads(minima.STORED.read_text())
    report.heading(f"Gaps to the best known merits of {len(known)} problems")
    classic, reduced = {"method": "classic"}, {"reduction": True}
    scales = [max(abs(known[case.name]), abs(case.eigenvalue)) for case in minima.cases()]
    lowest = np.array([minima.run(case, effort=10)[0] for case in minima.cases()])
    for fields in (classic, classic | reduced, {"effort": 0}, {}, reduced, {"effort": 10}):
        seconds, runs = timed(lambda f=fields: [minima.run(c, **f) for c in minima.cases()], 0)
        (costs, counts), gaps = np.array(runs).T, minima.gaps(known, runs)
        print(
            f"  {fields!s:44} {seconds / len(gaps) * 1e3:6.1f} ms  non-zeros {counts.mean():5.1f}"
            f"  cost over effort=10 {np.mean((costs - lowest) / scales):.1%}"
            f"  merit: mean gap {gaps.mean():.1%}, within 1% {np.mean(gaps <= 0.01):.0%}"
        )


def own_costs(report):
    if report.data == "first":
        report.heading("Calls of a user's cost")
        chosen = [case for case in minima.cases() if case.name.endswith("share 0.03")]
        for work, value in user_costs.compare(chosen).items():
            report.ratio(work, value)


def models(report):
    data = cases.DATA[report.data]
    for kind, views in [
        (estimators.SparseKernelPCA, [data["large"](5000)]),
        (estimators.SparseKernelSFA, [data["series"](2000)]),
        (estimators.SparseKernelCCA, data["views"](1000)),
    ]:
        model = kind(5, max_support=40)
        report.heading(f"{kind.__name__}, five components on 40 of {len(views[0])} samples")
        report.time("fit", partial(model.fit, *views))
        report.time("transform", partial(model.transform, views[0]))
        print(f"  peak of fit {peak_megabytes(partial(model.fit, *views)):.0f} MB")


def start_up(report):
    if report.data != "first":  # It uses no data.
        return
    solve = (
        "import numpy as np, hecgd; A = np.random.default_rng(0).random((100, 100)); K = A @ A.T; "
        "hecgd.hecgd(A[0], K, -K @ K, 5.0, verbose=False)"
    )

    def python(code, cache=None):
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache or empty}
            subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, check=True)

    report.heading("A new process")
    floor = report.time(
        "imports alone", partial(python, "import numba, scipy.linalg, scipy.sparse.linalg")
    )
    cold = report.time("no cache", partial(python, solve))
    report.ratio("First solve, no cache: ours / imports", cold / floor)
    with tempfile.TemporaryDirectory() as cache:
        python(solve, cache)
        warm = report.time("cached", partial(python, solve, cache))
    report.ratio("First solve, cached: ours / imports", warm / floor)


GROUPS = {
    group.__name__: group
    for group in (
        digits,
        sparse,
        passes,
        small_be,
        smooth,
        classic,
        cost,
        budget,
        large_budgets,
        sparse_pca,
        odds,
        wide_data,
        sparse_matrix,
        many,
        quality,
        own_costs,
        models,
        start_up,
        growth,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--data", nargs="+", choices=cases.DATA, default=cases.DATA)
    arguments, report = parser.parse_args(), Report()
    for pool in threadpoolctl.threadpool_info():
        if pool["user_api"] == "blas":
            print(
                pool["prefix"],
                pool["version"],
                pool.get("architecture"),
                pool["num_threads"],
                "threads",
            )
    for report.data in arguments.data:
        for name in arguments.only:
            GROUPS[name](report)
    print("\n" + report.markdown())
