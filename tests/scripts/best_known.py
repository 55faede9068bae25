"""Renew the best known merits and supports in tests/data. No figure is ever raised."""

import argparse
import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "tests" / "helpers")]

import numpy as np

import hecgd
import minima
import supports


def renew(path, cases, search):
    known = json.loads(path.read_text()) if path.exists() else {}
    for case in cases:
        orderings = (np.random.default_rng(seed).permutation(len(case.C)) for seed in range(3))
        found = [search(case, ordering) for ordering in orderings]
        known[case.name] = min(*found, known.get(case.name, np.inf))
    path.write_text(json.dumps(known, indent=0) + "\n")


def lowest_merit(case, ordering):
    return minima.merit(case, *minima.run(case, ordering))


def lowest_total(case, ordering):
    return supports.total(case, supports.chosen(case, ordering, effort=30))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("which", choices=["minima", "supports"])
    if parser.parse_args().which == "minima":
        hecgd._SEARCH_WORK *= 60  # A raised effort would also lower the price of a non-zero.
        renew(minima.STORED, minima.cases(), lowest_merit)
    else:
        cases = [case for seed in supports.SEEDS for case in supports.cases(seed)]
        renew(supports.STORED, cases, lowest_total)
