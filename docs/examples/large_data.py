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

if __name__ == "__main__":
    arguments, model = parser.parse_args(), SparseKernelPCA(3, max_support=12, verbose=True)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "X.npy"
        np.save(path, make_blobs(arguments.samples, 8, centers=6, cluster_std=3, random_state=0)[0])
        X = np.load(path, mmap_mode="r")
        if arguments.dask:
            import dask.array
            from distributed import Client, LocalCluster

            with LocalCluster(dashboard_address=None) as cluster, Client(cluster):
                X = dask.array.from_array(X, chunks=(100_000, -1))
                variances = model.fit(X).transform(X).var(axis=0).compute()
        else:
            variances = model.fit(X).transform(X).var(axis=0)
    print(f"{model.n_support_} points give features with variances {variances.round(4)}")
