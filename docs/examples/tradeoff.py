"""Four ways to make six kernel principal components sparse, and what each keeps of the variance."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel

from hecgd import hecgd_components

X = load_digits().data[:1000]
K = rbf_kernel(X, gamma=1 / X.var(axis=0).sum())
A = K - K.mean(axis=0)
C, D = K, -A.T @ A / len(K)
dense = hecgd_components(C, D, 0, 6, verbose=False).costs


def measure(be: float = 0.0, **fields: object) -> tuple[int, int, float]:
    W = hecgd_components(C, D, be * -dense[0], 6, rng=0, verbose=False, **fields).W
    return np.count_nonzero(W), np.count_nonzero(W.any(axis=1)), np.trace(W.T @ D @ W) / dense.sum()


strengths, classic = [0.1, 0.03, 0.01, 0.003], {"method": "classic", "reduction": True}
curves = {
    "max_nonzero": [measure(max_nonzero=k) for k in (6, 9, 14, 22, 35, 55)],
    "max_support": [measure(max_support=k) for k in (8, 13, 20, 35, 60, 100)],
    "be": [measure(be) for be in strengths],
    'be, "classic" with reduction': [measure(be, **classic) for be in strengths],
}

figure, axes = plt.subplots(1, 2, figsize=(10, 4.2), sharey=True, layout="constrained")
for name, curve in curves.items():
    *sizes, shares = np.array(curve).T
    for axis, size in zip(axes, sizes, strict=True):
        axis.semilogx(size, shares, "o-", label=name, markersize=4)
    print(f"{name:30}", *(f"{count}: {share:.3f}" for count, _, share in curve), sep="  ")
axes[0].set(xlabel="non-zero weights in all", ylabel="share of the dense variance")
axes[1].set(xlabel="points that any component uses")
axes[0].legend()
for axis in axes:
    axis.set_xticks(ticks := [10, 20, 50, 100, 200, 500], ticks)
    axis.minorticks_off()
figure.savefig("tradeoff.png", dpi=90)
