"""How much of the digits' variance five kernel components capture, against the points they use."""

import matplotlib.pyplot as plt
import numpy as np
import scipy.linalg
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel

from hecgd import hecgd_components

X = load_digits().data[:600]
K = rbf_kernel(X, gamma=1 / (X.shape[1] * X.var()))
A = K - K.mean(axis=0)
C, D = K, -A.T @ A / len(K)
budgets = [5, 7, 10, 14, 20, 28, 40]


def variance(points: list[int]) -> float:
    block = np.ix_(points, points)
    return -scipy.linalg.eigvalsh(D[block], C[block])[:5].sum()


greedy: list[int] = []
while len(greedy) < budgets[-1]:
    greedy.append(max(set(range(len(K))) - set(greedy), key=lambda i: variance([*greedy, i])))
draws = [np.random.default_rng(seed).permutation(len(K)) for seed in range(20)]
ours = [hecgd_components(C, D, 0, 5, max_support=k, verbose=False) for k in budgets]
curves = {
    "hecgd_components": [-result.costs.sum() for result in ours],
    "greedy selection": [variance(greedy[:k]) for k in budgets],
    "random landmarks (mean of 20)": [np.mean([variance(d[:k]) for d in draws]) for k in budgets],
}

dense = variance(list(range(len(K))))
figure, axis = plt.subplots(figsize=(6.5, 4.2), layout="constrained")
axis.axhline(1, color="black", linestyle="--", label=f"dense, {len(K)} points")
for name, curve in curves.items():
    axis.plot(budgets, np.array(curve) / dense, "o-", label=name, markersize=4)
    print(f"{name:30}", np.round(np.array(curve) / dense, 3))
axis.set(xlabel="points used", ylabel="share of the dense variance", title="Five components")
axis.legend()
figure.savefig("budget.png", dpi=90)
