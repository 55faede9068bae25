"""Sparse kernel SFA finds the slow force that drives a chaotic logistic map."""

import matplotlib.pyplot as plt
import numpy as np

from estimators import SparseKernelSFA

t = np.arange(3000)
force = np.sin(2 * np.pi * t / 700) * np.cos(2 * np.pi * t / 2300)
series = np.full(len(t), 0.6)
for i in t[1:]:
    series[i] = (3.7 + 0.1 * force[i]) * series[i - 1] * (1 - series[i - 1])
X, force = np.lib.stride_tricks.sliding_window_view(series, 5), force[2:-2]

model = SparseKernelSFA(1, max_support=30, alpha=0, gamma=2.0).fit(X[:1500])
slow = model.transform(X)[:, 0]
correlation = np.corrcoef(slow[1500:], force[1500:])[0, 1]
print(f"{model.n_support_} points, held-out correlation {abs(correlation):.4f}")

figure, (top, bottom) = plt.subplots(2, figsize=(9, 4.5), sharex=True, layout="constrained")
top.plot(series, ".", markersize=1.5, color="grey")
top.set(ylabel="input", title=f"The slowest feature, from {model.n_support_} of 1,500 points")
bottom.plot(slow * np.sign(correlation), label="feature")
bottom.plot((force - force[:1500].mean()) / force[:1500].std(), "k--", label="hidden force")
bottom.axvspan(1500, len(t), color="grey", alpha=0.15, label="held out")
bottom.set(xlabel="time", ylabel="standardised", xlim=(0, len(t)), ylim=(-2.6, 3))
bottom.legend(ncols=3, loc="upper center")
figure.savefig("kernel_sfa.png", dpi=90)
