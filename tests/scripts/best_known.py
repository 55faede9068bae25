"""Renew the best known merits in tests/data. None is ever raised."""

import json
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT), str(ROOT / "tests" / "helpers"), str(ROOT / "docs" / "examples")]

import numpy as np

import hecgd
from minima import STORED, cases, merit, run

if __name__ == "__main__":
    known = json.loads(STORED.read_text()) if STORED.exists() else {}
    hecgd._SEARCH_WORK *= 60  # A raised effort would also lower the price of a non-zero.
    for case in cases():
        orderings = (np.random.default_rng(seed).permutation(len(case.C)) for seed in range(3))
        merits = [merit(case, *run(case, ordering)) for ordering in orderings]
        known[case.name] = min(*merits, known.get(case.name, np.inf))
    STORED.write_text(json.dumps(known, indent=0) + "\n")
