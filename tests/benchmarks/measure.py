"""Timing, and the tables of solvers and ratios that the benchmark fills."""

import time
import tracemalloc
from dataclasses import dataclass, field

import numpy as np

import yardstick


def timed(run, budget=0.4):
    """Return the median seconds of warm runs, and the result. With no budget, run once."""
    time.sleep(0.15)  # Idle BLAS workers spin for 0.1 s, at the next solver's expense.
    times = []
    # The first run may compile, so it never counts towards the budget.
    while not times or (budget and sum(times[1:]) < (3 if len(times) < 4 else budget)):
        started = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - started)
    return float(np.median(times[1:] or times)), result


def peak_megabytes(run):
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def optimality(w, p):
    if p.be:
        return yardstick.optimality(w, p.C, p.D, p.be, p.W)
    Cw, Dw = p.C @ w, p.D @ w
    return np.linalg.norm(Dw - (w @ Dw) * Cw) / (2 * np.linalg.norm(Dw))


@dataclass
class Report:
    data: str = ""
    ratios: dict = field(default_factory=dict)

    def heading(self, text):
        print(f"\n[{self.data}] {text}")

    def solver(self, name, run, p):
        """Time a function that returns w, and print its row. Return seconds and cost."""
        seconds, w = timed(run)
        return self.row(name, seconds, w, p, peak_megabytes(run))

    def row(self, name, seconds, w, p, megabytes=np.nan):
        cost = w @ (p.D @ w) + p.be * yardstick.penalty(w)
        print(
            f"  {name:24} {seconds * 1e3:10.3f} ms  cost {cost:<15.9g} non-zeros "
            f"{np.count_nonzero(w):<6} optimality {optimality(w, p):7.0e}  peak {megabytes:7.1f} MB"
        )
        return seconds, cost

    def time(self, name, run):
        seconds = timed(run)[0]
        print(f"  {name:24} {seconds * 1e3:10.3f} ms")
        return seconds

    def ratio(self, work, value):
        self.ratios.setdefault(work, {})[self.data] = f"{value:.3g}"
        print(f"  -> {work}: {value:.3g}", flush=True)

    def markdown(self):
        lines = ["| Work | First set | Second set |", "|---|---|---|"]
        for work, cell in self.ratios.items():
            lines.append(f"| {work} | {cell.get('first', '')} | {cell.get('second', '')} |")
        return "\n".join(lines)
