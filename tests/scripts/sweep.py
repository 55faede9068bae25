"""Check thousands of random problems. The tests run only a slice of them."""

import sys
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "tests" / "helpers"), str(ROOT / "docs" / "examples")]

import awkward_rows
import ordinary
import random_problems


def outcome(judge, seed):
    """One failure must not hide the others."""
    try:
        return judge(seed)
    except AssertionError as error:
        return "FAILED", f"{judge.__module__}.{judge.__name__}({seed})", str(error)


if __name__ == "__main__":
    failed = False
    for judge, count in (
        (random_problems.check, 1000),
        (ordinary.check, 2400),
        (random_problems.symmetric, 3000),
        (ordinary.raw_units, 300),
        (awkward_rows.check, 150),
    ):
        for ending, times in sorted(Counter(outcome(judge, s) for s in range(count)).items()):
            print(f"{times:4d}", *ending, flush=True)
            failed |= ending[0] == "FAILED"
    sys.exit(failed)
