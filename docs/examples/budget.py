"""How much of the digits' held-out variance ten components keep, against the points they use."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.kernel_approximation import Nystroem

from estimators import Array, SparseKernelPCA

rng = np.random.default_rng(0)
train, test = np.split(rng.permutation(load_digits().data), [1200])
budgets, gamma = [10, 14, 20, 28, 40, 56], 1 / (64 * train.var())


def ours(**parameters: object) -> float:
    model = SparseKernelPCA(10, gamma=gamma, **parameters)
    return model.fit(train).transform(test).var(axis=0).sum()


def landmarks(points: Array) -> float:
    basis = Nystroem(gamma=gamma, n_components=len(points)).fit(points)
    return PCA(10).fit(basis.transform(train)).transform(basis.transform(test)).var(axis=0).sum()


curves = {
    "SparseKernelPCA": [ours(max_support=k) for k in budgets],
    "k-means": [landmarks(KMeans(k, random_state=0).fit(train).cluster_centers_) for k in budgets],
    "SparseKernelPCA, on training rows": [ours(max_support=k, move_points=False) for k in budgets],
    "random rows": [landmarks(rng.permutation(train)[:k]) for k in budgets],
}

dense = ours(max_support=None)
figure, axis = plt.subplots(figsize=(6.5, 4.2), layout="constrained")
axis.axhline(1, color="black", linestyle="--", label=f"dense, {len(train):,} points")
for name, curve in curves.items():
    axis.plot(budgets, np.array(curve) / dense, "o-", label=name, markersize=4)
    print(f"{name:34}", np.round(np.array(curve) / dense, 3))
axis.set(
    xlabel="points used", ylabel="share of the dense variance", title="Ten components, held out"
)
axis.legend()
figure.savefig("budget.png", dpi=90)
