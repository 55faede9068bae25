"""The usage page's example: ten sparse kernel principal components of handwritten digits."""

import time

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.metrics.pairwise import rbf_kernel

from hecgd import hecgd

X, labels = load_digits(return_X_y=True)
K = rbf_kernel(X, gamma=1 / (X.shape[1] * X.var()))
C, D, be = K, -K @ K.T, 2.0
rng = np.random.default_rng(0)

print("component      cost  points    time   (the first call also compiles or loads the kernels)")
W = np.empty((len(K), 0))
for i in range(10):
    started = time.perf_counter()
    w, elg, plg = hecgd(rng.standard_normal(len(K)), C, D, be, W, verbose=False)
    seconds = time.perf_counter() - started
    W = np.c_[W, w]
    print(f"{i + 1:9d} {elg[-1]:9.2f} {np.count_nonzero(w):7d} {seconds:7.3f} s")

# The kernel is not centred, so the first component is close to a constant.
features, used = K @ W[:, 1:3], W[:, 1:3].any(axis=1)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
dots = left.scatter(*features.T, c=labels, cmap="tab10", s=7, vmin=-0.5, vmax=9.5)
left.scatter(*features[used].T, s=70, facecolors="none", edgecolors="black")
left.set(xlabel="component 2", ylabel="component 3", title=f"These two use {used.sum()} points")
figure.colorbar(dots, ticks=range(10), label="digit")
points, components = W.nonzero()
sizes = 120 * np.abs(W[points, components]) / np.abs(W).max(axis=0)[components]
right.scatter(points, components + 1, s=sizes, c=np.sign(W[points, components]), cmap="coolwarm")
right.set(xlabel="training point", ylabel="component", yticks=range(1, 11))
right.set_title(f"{len(points)} of {W.size:,} weights are not zero")
figure.savefig("kernel_pca.png", dpi=90)
print("Saved kernel_pca.png")
