"""Timing, and the table of solvers and targets that the benchmark fills."""

import time
import tracemalloc
from dataclasses import dataclass, field

import numpy as np

import yardstick


def timed(run, budget=0.4):
    """Return the median seconds of warm runs, and the result."""
    time.sleep(0.15)  # Idle BLAS workers spin for 0.1 s, at the next solver's expense.
    times = []
    while sum(times) < 3 and (len(times) < 4 or sum(times) < budget):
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
    targets: list = field(default_factory=list)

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

    def target(self, work, ratio, *, at_least=None, at_most=None):
        """`headroom` is 1 or more where the target is met."""
        goal = f">= {at_least}" if at_least else f"<= {at_most}"
        headroom = ratio / at_least if at_least else at_most / ratio
        self.targets.append((work, goal, self.data, ratio, headroom))
        print(f"  -> {work}: {ratio:.3g} ({goal}{'' if headroom >= 1 else ', MISSED'})")

    def markdown(self):
        cells = {}
        for work, goal, data, ratio, headroom in self.targets:
            text = f"{ratio:.3g}" if headroom >= 1 else f"**{ratio:.3g}**"
            cells.setdefault((work, goal), {})[data] = text
        lines = ["| Work | Target | First set | Second set |", "|---|---|---|---|"]
        for (work, goal), cell in cells.items():
            lines.append(
                f"| {work} | {goal} | {cell.get('first', '')} | {cell.get('second', '')} |"
            )
        return "\n".join(lines)

    def plot(self, path):
        import matplotlib.pyplot as plt

        works = list(dict.fromkeys(row[0] for row in self.targets))
        figure, axis = plt.subplots(figsize=(10, 1 + len(works) / 5), layout="constrained")
        for data, marker in (("first", "o"), ("second", "x")):
            rows = [row for row in self.targets if row[2] == data]
            places = [works.index(row[0]) for row in rows]
            axis.semilogx([row[4] for row in rows], places, marker, label=f"{data} set")
        axis.axvline(1, color="black")
        axis.set_yticks(range(len(works)), works, fontsize=8)
        axis.set(xlabel="headroom: right of the line meets the target", ylim=(len(works), -1))
        axis.grid(alpha=0.3)
        axis.legend()
        figure.savefig(path, dpi=90)
