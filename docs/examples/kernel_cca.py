"""Sparse kernel CCA finds what a wave and a spiral have in common."""

import matplotlib.pyplot as plt
import numpy as np

from estimators import SparseKernelCCA

rng = np.random.default_rng(0)
t = rng.uniform(-np.pi, np.pi, 1200)
X = np.c_[t, np.sin(3 * t)] + rng.normal(0, 0.05, (len(t), 2))
Y = np.exp(t / 4)[:, None] * np.c_[np.cos(2 * t), np.sin(2 * t)] + rng.normal(0, 0.05, X.shape)

model = SparseKernelCCA(1, max_support=16, gamma=1.0).fit(X[:600], Y[:600])
u, v = (feature[:, 0] for feature in model.transform(X[600:], Y[600:]))
correlation = np.corrcoef(u, v)[0, 1]
print(f"{model.n_support_} points, held-out correlation {correlation:.4f}")

figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
for axis, data, feature, view in zip(axes, (X, Y), (u, v), model.views_, strict=False):
    axis.scatter(*data[600:].T, c=feature, s=8)
    axis.scatter(*view.points.T, s=80, facecolors="none", edgecolors="red")
    axis.set_title(f"A view's feature, from {len(view.points)} points")
axes[2].scatter(u, v, s=6)
axes[2].set(xlabel="wave", ylabel="spiral", title=f"Held-out correlation {correlation:.3f}")
figure.savefig("kernel_cca.png", dpi=90)
