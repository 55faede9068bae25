"""The largest jobs, each in a new process: their time, peak memory, and delay after Ctrl-C."""

import argparse
import multiprocessing
import os
import resource
import signal
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "tests" / "helpers")]

import numpy as np

import problems


def tridiagonal():
    return problems.solve(problems.randn(0, 200_000), *problems.tridiagonal(200_000), 1e-3)


def interrupt():
    problems.solve(*problems.small_pca(100))
    D, delays = problems.randn(0, 3000, 3000), []
    for wait in (0.5, 1, 2, 4):
        threading.Timer(wait, os.kill, (os.getpid(), signal.SIGINT)).start()
        started = time.perf_counter()
        try:
            while True:
                problems.solve(D[0], np.eye(3000), D, 1e-3)
        except KeyboardInterrupt:
            delays.append(time.perf_counter() - started - wait)
    return f"longest delay {max(delays):.2f} s"


def measure(job):
    started = time.perf_counter()
    result, seconds = job(), time.perf_counter() - started
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024  # Linux counts in KiB.
    print(f"{job.__name__}: {seconds:.1f} s, peak {megabytes:.0f} MB, {result}")


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (tridiagonal, interrupt)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=jobs, default=jobs)
    for name in parser.parse_args().only:
        process = multiprocessing.get_context("spawn").Process(target=measure, args=(jobs[name],))
        process.start()
        process.join()
