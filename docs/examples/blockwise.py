"""Kernel PCA of more points than a stored kernel allows, on this machine or on Dask."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse.linalg import LinearOperator
from sklearn.datasets import make_blobs
from sklearn.metrics.pairwise import rbf_kernel
from tqdm import tqdm

from estimators import Array, NegativeCovariance
from hecgd import Components, hecgd_components

TILE_ENTRIES = 2**20  # 8 MB of kernel at a time.


def multiply_rows(rows: Array, points: Array, weights: Array, gamma: float) -> Array:
    """Return ``kernel(rows, points) @ weights``, a tile at a time."""
    tiles = np.array_split(rows, min(len(rows), 1 + len(rows) * len(points) // TILE_ENTRIES))
    return np.vstack([rbf_kernel(tile, points, gamma=gamma) @ weights for tile in tiles])


class BlockKernel(LinearOperator):
    """The RBF kernel of X, computed afresh for each product. `map` spreads the blocks of rows."""

    def __init__(self, X: Array, gamma: float, map: Callable[..., Any] = map) -> None:
        super().__init__(np.float64, (len(X), len(X)))
        self.X, self.gamma, self.map = X, gamma, map

    def _matmat(self, V: Array) -> Array:
        used = V.any(axis=1)  # Most products are with sparse vectors, which need few columns.
        if not used.any():
            return np.zeros(V.shape)
        task = partial(multiply_rows, points=self.X[used], weights=V[used], gamma=self.gamma)
        blocks = np.array_split(self.X, min(16, len(self.X)))
        results = tqdm(
            self.map(task, blocks), "kernel product", len(blocks), leave=False, delay=0.5
        )
        return np.vstack(list(results))

    def diagonal(self) -> Array:
        return np.ones(len(self.X))


def blockwise_pca(
    X: Array, n_components: int, max_support: int, map: Callable[..., Any] = map
) -> Components:
    gamma, average = 1 / (X.shape[1] * X.var()), np.full(len(X), 1 / len(X))
    K, squares = BlockKernel(X, gamma, map), BlockKernel(X, 2 * gamma, map)
    D = NegativeCovariance(K, K @ average, squares @ average)
    return hecgd_components(K, D, 0, n_components, max_support=max_support, rng=0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--points", type=int, default=8000)
    parser.add_argument("--dask", action="store_true", help="run on a local Dask cluster")
    arguments = parser.parse_args()
    X = make_blobs(arguments.points, 8, centers=6, cluster_std=3, random_state=0)[0]
    if arguments.dask:
        from distributed import Client, LocalCluster

        with LocalCluster(dashboard_address=None) as cluster, Client(cluster) as client:
            print(blockwise_pca(X, 3, 12, client.get_executor(pure=False).map))
    else:
        print(blockwise_pca(X, 3, 12))
