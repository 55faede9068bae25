"""Kernel PCA of a million samples, from a file on disk or on a Dask cluster."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
from sklearn.datasets import make_blobs

from estimators import SparseKernelPCA

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--samples", type=int, default=1_000_000)
parser.add_argument("--dask", action="store_true", help="run on a local Dask cluster")


def load(path: Path, first: int, stop: int) -> np.ndarray:
    """Each worker reads its own rows. Handing Dask the map would copy it all into the graph."""
    return np.array(np.load(path, mmap_mode="r")[first:stop])


def on_disk(model: SparseKernelPCA, path: Path) -> np.ndarray:
    X = np.load(path, mmap_mode="r")  # It is closed on return, before its folder is deleted.
    return model.fit(X).transform(X).var(axis=0)


def on_dask(model: SparseKernelPCA, path: Path) -> np.ndarray:
    import dask.array
    from distributed import Client, LocalCluster

    count, width = np.load(path, mmap_mode="r").shape
    spans = [(first, min(first + 100_000, count)) for first in range(0, count, 100_000)]
    X = dask.array.concatenate(
        [
            dask.array.from_delayed(dask.delayed(load)(path, a, b), (b - a, width), float)
            for a, b in spans
        ]
    )
    with LocalCluster(host="127.0.0.1", dashboard_address=None) as cluster, Client(cluster):
        return model.fit(X).transform(X).var(axis=0).compute()


if __name__ == "__main__":
    arguments, model = parser.parse_args(), SparseKernelPCA(3, max_support=12, verbose=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "X.npy"
        np.save(path, make_blobs(arguments.samples, 8, centers=6, cluster_std=3, random_state=0)[0])
        variances = (on_dask if arguments.dask else on_disk)(model, path)
    print(f"{model.n_support_} points give features with variances {variances.round(4)}")
