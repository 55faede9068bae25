"""The estimators, the example scripts, and the code in the docs."""

import pickle
import re
import runpy
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import scipy.linalg
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.decomposition import KernelPCA
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import problems
from blockwise import blockwise_pca
from estimators import SparseKernelCCA, SparseKernelPCA, SparseKernelSFA

ROOT = Path(__file__).resolve().parents[1]


def assert_same_up_to_sign(ours, theirs, atol):
    assert_allclose(ours * np.sign((ours * theirs).sum(axis=0)), theirs, rtol=0, atol=atol)


@pytest.mark.parametrize(("name", "N"), [("digits", 50), ("digits", 700), ("moons", 700)])
def test_dense_pca_is_scikit_learns(name, N):
    train, test = np.split(problems.sample(name, N + 200), [N])
    ours = SparseKernelPCA(5, max_support=None, gamma=0.2).fit(train)
    theirs = KernelPCA(5, kernel="rbf", gamma=0.2, eigen_solver="dense").fit(train)
    assert_same_up_to_sign(ours.transform(test), theirs.transform(test), 1e-6)


@pytest.mark.parametrize("max_support", [None, 6])
def test_sfa_recovers_the_slow_sine(max_support):
    X, slow = problems.toy_signal(1000)
    model = SparseKernelSFA(1, max_support=max_support, kernel="poly", degree=2).fit(X[::2])
    assert abs(np.corrcoef(model.transform(X[1::2])[:, 0], slow[1::2])[0, 1]) > 0.999
    assert_allclose(model.transform(X[::2]).std(), 1, rtol=1e-6)


def test_sfa_takes_no_difference_between_sequences():
    X = np.r_[problems.toy_signal(200)[0], problems.toy_signal(200)[0] + [9, 0]]
    apart, joined = (
        SparseKernelSFA(1, alpha=0).fit(X, groups=g) for g in (np.arange(400) // 200, None)
    )
    assert apart.costs_[0] < 1e-4 and joined.costs_[0] > 1e-3


def test_dense_cca_is_the_eigenvector():
    X, Y = problems.two_views(300)
    model = SparseKernelCCA(2, max_support=None, alpha=0.1, gamma=0.5).fit(X[:200], Y[:200])
    kernels = [rbf_kernel(V, V[:200], gamma=0.5) for V in (X, Y)]
    C, D = problems.cca(*(K[:200] for K in kernels))
    halves = np.split(scipy.linalg.eigh(D, C)[1][:, :2] * np.sqrt(2), 2)
    theirs = [(K[200:] - K[:200].mean(axis=0)) @ W for K, W in zip(kernels, halves, strict=True)]
    assert_same_up_to_sign(np.vstack(model.transform(X[200:], Y[200:])), np.vstack(theirs), 1e-6)


@pytest.mark.parametrize("sparsity", [{"max_support": 12}, {"max_support": None, "be": 0.002}])
@pytest.mark.parametrize("kind", [SparseKernelPCA, SparseKernelSFA, SparseKernelCCA])
def test_pipeline_clone_and_pickle(kind, sparsity):
    X, Y = problems.two_views(400)
    order = np.argsort(X[:, 0])
    pipeline = make_pipeline(StandardScaler(), kind(2, **sparsity))
    features = pipeline.fit_transform(X[order], Y[order])
    assert features.shape == (400, 2) and len(pipeline.get_feature_names_out()) == 2
    assert_allclose(features.mean(axis=0), 0, atol=1e-9)
    assert_array_equal(clone(pipeline).fit(X[order], Y[order]).transform(X[order]), features)
    assert_array_equal(pickle.loads(pickle.dumps(pipeline)).transform(X[order]), features)
    assert len(pickle.dumps(pipeline)) < X.nbytes


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_check_estimator():
    check_estimator(SparseKernelPCA())


def test_blockwise_pca_is_the_stored_kernels_here_and_on_dask():
    X = problems.sample("digits", 600)
    expected = SparseKernelPCA(2, max_support=5).fit(X)
    local = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "dashboard_address": None,
        "host": "127.0.0.1",
    }
    with LocalCluster(**local) as cluster, Client(cluster) as client:
        for spread in (map, client.get_executor(pure=False).map):
            result = blockwise_pca(X, 2, 5, spread)
            assert_array_equal(result.support, expected.views_[0].indices)
            assert_allclose(result.costs, expected.costs_)


@pytest.mark.parametrize("script", ["kernel_pca", "kernel_sfa", "kernel_cca", "budget"])
def test_script(script, tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(ROOT / "docs" / "examples" / f"{script}.py"))
    assert (tmp_path / f"{script}.png").stat().st_size > 10_000
    assert "correlation" not in names or abs(names["correlation"]) > 0.99


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if python_blocks(page)
]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_in_the_docs_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(python_blocks(page)), {})
