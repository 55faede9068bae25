"""The scikit-learn estimators in docs/examples/estimators.py."""

import pickle
import tracemalloc

import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.sparse
import sklearn
import xarray
from dask.highlevelgraph import HighLevelGraph
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.cluster import KMeans
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import Nystroem
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import awkward_rows
import estimators
import problems
from estimators import Rows, SparseKernelCCA, SparseKernelLDA, SparseKernelPCA, SparseKernelSFA
from hecgd import hecgd_components
from problems import randn

UNLABELLED = [SparseKernelPCA, SparseKernelSFA, SparseKernelCCA]
kinds = pytest.mark.parametrize("kind", UNLABELLED)
all_kinds = pytest.mark.parametrize("kind", [*UNLABELLED, SparseKernelLDA])


def series(N):
    """Two views that suit all three methods."""
    X, Y = problems.two_views(N)
    order = np.argsort(X[:, 0] + 0.3 * randn(0, N))
    return X[order], Y[order]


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
        SparseKernelSFA(1, alpha=0, gamma="scale", move_points=False).fit(X, groups=g)
        for g in (np.arange(400) // 200, None)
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


@pytest.mark.parametrize("sparsity", [{"max_support": 12}, {"be": 0.002}])
@kinds
def test_pipeline_clone_and_pickle(kind, sparsity):
    X, Y = series(400)
    pipeline = make_pipeline(StandardScaler(), kind(2, **sparsity))
    features = pipeline.fit_transform(X, Y)
    assert features.shape == (400, 2) and len(pipeline.get_feature_names_out()) == 2
    assert_allclose(features.mean(axis=0), 0, atol=1e-9)
    assert_array_equal(clone(pipeline).fit(X, Y).transform(X), features)
    assert_array_equal(pickle.loads(pickle.dumps(pipeline)).transform(X), features)
    assert len(pickle.dumps(pipeline)) < X.nbytes


@all_kinds
def test_check_estimator(kind):
    results = check_estimator(kind(), on_skip=None)
    assert sum(result["status"] == "passed" for result in results) > 30


# ---- Many samples


@pytest.mark.parametrize("sparsity", [{"max_support": 10}, {"be": 0.003}])
@kinds
def test_the_weights_are_solved_on_all_the_rows(kind, sparsity, monkeypatch):
    monkeypatch.setattr(estimators, "SAMPLE_ROWS", 300)
    monkeypatch.setattr(estimators, "ROW_POOL", 300)
    monkeypatch.setattr(estimators, "SMALL_DATA", 300)
    monkeypatch.setattr(estimators, "BLOCK_ENTRIES", 700)
    (X, Y), groups = series(1500), np.arange(1500) // 211
    if kind is SparseKernelSFA:
        model = kind(2, alpha=0, **sparsity).fit(X, groups=groups)
        U = model.transform(X)
        costs = (np.diff(U, axis=0)[np.diff(groups) == 0] ** 2).mean(axis=0)
        assert_allclose(np.cov(U.T, bias=True), np.eye(2), atol=1e-5)
    elif kind is SparseKernelCCA:
        U, V = (model := kind(2, alpha=0, **sparsity).fit(X, Y)).transform(X, Y)
        costs = -(U * V).sum(axis=0) / 1499
    else:
        costs = -(model := kind(2, **sparsity).fit(X)).transform(X).var(axis=0)
    W = np.vstack([view.weights for view in model.views_])
    penalties = model.be * np.abs(W).sum(axis=0) ** 2 / (W**2).sum(axis=0)
    assert_allclose(model.costs_, costs + penalties, rtol=1e-4)


def test_small_data_on_their_own_rows_are_exact():
    X = problems.sample("digits", 500)
    C, D = problems.pca(problems.kernel(X))
    expected = hecgd_components(C, D / 500, 0, 3, max_support=12, verbose=False)
    model = SparseKernelPCA(3, max_support=12, gamma="scale", move_points=False).fit(X)
    assert_array_equal(model.views_[0].indices, expected.support)
    assert_array_equal(model.views_[0].points, X[expected.support])
    assert_allclose(model.costs_, expected.costs)


@kinds
def test_a_memory_map_is_fitted_in_memory_that_does_not_grow(kind, tmp_path, capsys):
    np.save(tmp_path / "X.npy", randn(0, 400_000, 8).astype(np.float32))
    X, peaks = np.load(tmp_path / "X.npy", mmap_mode="r"), []
    kind(2, max_support=8).fit(X[:100], X[:100])  # Compile outside the measurement.
    for N in (40_000, 400_000):
        tracemalloc.start()
        kind(2, max_support=8, verbose=True).fit(X[:N], X[:N])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0] and "400k/400k" in capsys.readouterr().err


def test_dask_gives_the_result_in_memory_and_gathers_nothing():
    (X, Y), groups = series(9000), np.arange(9000) // 1000
    local = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(**local, host="127.0.0.1") as cluster, Client(cluster):
        lazy_X, lazy_Y = dask.array.from_array(X, (1500, 1)), dask.array.from_array(Y, (2000, 2))
        for kind, extra in [
            (SparseKernelPCA, {}), (SparseKernelSFA, {"groups": groups}), (SparseKernelCCA, {}),
        ]:  # fmt: skip
            ours = kind(2, max_support=10).fit(lazy_X, lazy_Y, **extra)
            theirs = kind(2, max_support=10).fit(X, Y, **extra)
            features = ours.transform(lazy_X)
            assert isinstance(features, dask.array.Array) and features.numblocks == (6, 1)
            assert_same_up_to_sign(features.compute(), theirs.transform(X), 1e-6)
        with pytest.raises(ValueError, match="NaN"):
            SparseKernelPCA().fit(dask.array.where(lazy_X == X[4321, 0], np.nan, lazy_X))


def test_a_dense_model_that_cannot_be_stored_is_refused():
    with pytest.raises(ValueError, match="8000 samples at most, not 100000: set max_support"):
        SparseKernelPCA(max_support=None).fit(np.zeros((100_000, 2)))


def test_the_graph_of_a_dask_fit_is_built_once_and_not_for_each_chunk(monkeypatch):
    culls, cull = [], HighLevelGraph.cull
    monkeypatch.setattr(HighLevelGraph, "cull", lambda *a, **k: culls.append(1) or cull(*a, **k))
    X = dask.array.from_array(randn(0, 6000, 3), (60, 3))
    SparseKernelSFA(max_support=6).fit((X - X.mean(axis=0)) / X.std(axis=0))
    assert 0 < len(culls) < 30


# ---- Every row counts


@pytest.mark.parametrize("seed", range(15))
def test_slice_of_the_sweep(seed):
    awkward_rows.check(seed, sizes=(1000, 2500, 30_000))


def test_an_episode_that_stands_out_less_than_the_noise_of_the_sample():
    awkward_rows.check(9)


def test_sfa_with_no_ridge_keeps_the_digits_of_a_smooth_signal():
    model = SparseKernelSFA(3, max_support=40, alpha=0).fit(problems.toy_signal(20_000)[0])
    assert model.costs_.sum() < 6e-6  # 2e-6 on whitened points, and 1.5e-5 on plain ones.


@pytest.mark.parametrize("for_sfa", [False, True])
def test_the_sample_is_unbiased(for_sfa):
    X, found = np.random.default_rng(0).standard_t(2.5, (50_000, 3)), []
    rows = Rows([X], steps=np.arange(50_000) % 100 < 97, lag=3) if for_sfa else Rows([X])
    for seed in range(8):
        sample = estimators.draw_sample(rows, 3000, False, np.random.RandomState(seed)).rows
        found.append(sample.shares @ sample.data[0] ** 2)
    assert_allclose(np.mean(found, axis=0), (X**2).mean(axis=0), rtol=0.03)


def test_a_small_tight_cluster():
    X = randn(0, 1500, 20)
    X[700:706] = X[0] + 0.02 * randn(1, 6, 20)
    ours, dense = (SparseKernelPCA(1, gamma=0.5, max_support=k).fit(X) for k in ("auto", None))
    assert_allclose(ours.costs_, dense.costs_, rtol=0.01)


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "poly"])
@kinds
def test_moving_never_loses_to_rows_on_small_data(kind, kernel):
    X, Y = np.random.default_rng(0).standard_t(3, (2, 600, 6)).cumsum(axis=1) % 7
    model = kind(3, max_support=14, kernel=kernel)
    moving, fixed = (model.set_params(move_points=m).fit(X, Y).costs_.sum() for m in (True, False))
    assert moving <= fixed + 0.01 * abs(fixed)


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("move_points", [True, False])
def test_a_linear_kernel_finds_every_direction_however_rare_and_small(move_points, form):
    X = np.c_[1e3 * randn(0, 30_000, 3), np.zeros((30_000, 5))]
    X[[11, 7000, 29_000], [3, 4, 5]] = 3, 2, 1
    model = SparseKernelPCA(6, kernel="linear", move_points=move_points).fit(form(X))
    assert_allclose(
        model.transform(X).var(axis=0),
        PCA(6, svd_solver="full").fit_transform(X).var(axis=0),
        rtol=1e-3,
    )


def test_periodic_rows_do_not_alias():
    X = 0.3 * randn(0, 12_000, 4) + 3 * (np.arange(12_000) % 2)[:, None]
    model = SparseKernelPCA(4).fit(X)
    assert np.var(model.inverse_transform(model.transform(X)) - X) < 0.1 * X.var(axis=0).mean()
    assert_allclose(model.score(X), model.score(np.random.default_rng(0).permutation(X)), rtol=0.01)


@pytest.mark.parametrize("count", [2, 5])
def test_a_linear_model_is_pca_in_any_units(count):
    X = (randn(0, 5000, 5) @ randn(1, 5, 5) + 9) * np.geomspace(1e4, 1e-2, 5)
    ours, theirs = (
        SparseKernelPCA(count, kernel="linear").fit(X),
        PCA(count, svd_solver="full").fit(X),
    )
    back = [model.inverse_transform(model.transform(X)) / X.std(axis=0) for model in (ours, theirs)]
    # A kernel squares the condition number, and each value's error goes with its own size.
    centred = X - X.mean(axis=0)
    rounding = np.finfo(float).eps * np.linalg.cond(centred) ** 2
    assert_allclose(*back, rtol=0, atol=rounding * np.abs(centred / X.std(axis=0)).max())
    assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_, atol=0.01)


def test_max_loss_and_the_explained_variance():
    X = problems.sample("digits", 500)
    dense, few = (
        SparseKernelPCA(3, max_support=None).fit(X),
        SparseKernelPCA(3, max_loss=0.1).fit(X),
    )
    K = rbf_kernel(X, gamma=1 / X.var(axis=0).sum())
    assert_allclose(dense.explained_variance_ratio_, -dense.costs_ / (1 - K.mean()))
    assert few.costs_.sum() <= 0.9 * dense.costs_.sum()
    on_rows = hecgd_components(*problems.pca(K), 0, 3, max_loss=0.1, verbose=False)
    assert few.n_support_ == len(on_rows.support)
    with pytest.raises(ValueError, match=r"max_loss .* with max_support"):
        SparseKernelPCA(max_loss=0.1, max_support=9).fit(X)


# ---- Better points


def sample_for(kind, count, shares):
    X, Y = series(count)
    rows = Rows([X, Y] if kind is SparseKernelCCA else [X], shares)
    if kind is SparseKernelSFA:
        return rows._replace(steps=shares * (np.arange(count) % 20 < 19), lag=1)
    if kind is SparseKernelLDA:
        return rows._replace(labels=np.arange(count) * 4 // count, n_classes=4)
    return rows


@all_kinds
def test_the_slopes_of_the_points_match_finite_differences(kind):
    model = kind() if kind is SparseKernelPCA else kind(alpha=0.1)
    sample = sample_for(kind, 60, np.random.default_rng(0).dirichlet(np.ones(60)))
    points, moves = [X[::12] for X in sample.data], randn(0, len(sample.data), 5, 2)

    def cost(h):
        return estimators.cost_and_slopes(list(points + h * moves), sample, model._forms(60), 2)

    assert_allclose(np.vdot(cost(0)[1], moves), (cost(1e-6)[0] - cost(-1e-6)[0]) / 2e-6, rtol=1e-5)


def test_moved_points_fall_short_by_half_as_much_as_k_means():
    train, test = np.split(problems.sample("digits", 1500), [1000])
    centres = KMeans(30, random_state=0).fit(train).cluster_centers_
    basis = Nystroem(gamma=1 / (64 * train.var()), n_components=30).fit(centres)
    theirs = PCA(10).fit(basis.transform(train)).transform(basis.transform(test)).var(axis=0).sum()
    ours, dense = (
        SparseKernelPCA(10, max_support=k, gamma="scale")
        .fit(train)
        .transform(test)
        .var(axis=0)
        .sum()
        for k in (30, None)
    )
    assert dense - ours < (dense - theirs) / 2


def test_random_state():
    X = problems.sample("digits", 500)
    states = 0, 0, np.random.RandomState(0), 1
    points = [
        SparseKernelPCA(max_support=6, random_state=s).fit(X).views_[0].points for s in states
    ]
    assert [np.array_equal(points[0], other) for other in points[1:]] == [True, True, False]


# ---- Data as they come


@pytest.mark.parametrize("kernel", ["rbf", "laplacian", "linear"])
@kinds
def test_an_offset_changes_nothing(kind, kernel):
    (X, Y), offset = series(300), np.array([450_000, 5_400_000])
    model = kind(2, max_support=12, kernel=kernel)
    near, far = (clone(model).fit(X + o, Y - o).transform(X + o) for o in (0, offset))
    assert_same_up_to_sign(far, near, 1e-3)


@kinds
def test_a_trial_step_may_take_points_out_of_reach_of_the_data(kind):
    model = kind(2) if kind is SparseKernelPCA else kind(2, alpha=0)
    sample = sample_for(kind, 100, np.full(100, 0.01))

    def cost(*strays):
        points = [np.vstack([X[::20], *strays]) for X in sample.data]
        return estimators.cost_and_slopes(points, sample, model._forms(100), 2)[0]

    assert_allclose(cost(1e11 * randn(0, 4, 2)), cost(), rtol=1e-6)


def test_latitudes_and_longitudes_give_an_almost_constant_kernel():
    X = 0.05 * randn(0, 400, 2) * [2, 1] + [52.5, -113.5]
    expected = np.linalg.eigvalsh(np.cov(X.T, bias=True))[::-1] / X.var()
    assert_allclose(
        SparseKernelPCA(gamma="scale").fit_transform(X).var(axis=0), expected, rtol=1e-3
    )


@pytest.mark.parametrize(("alpha", "units"), [(1e-4, 1e3), (0, 1e9)])
def test_one_channel_in_larger_units_hides_nothing(alpha, units):
    t = np.linspace(0, 2 * np.pi, 400)
    X = np.c_[np.sin(t), units * randn(0, 400), randn(1, 400, 3)]
    slow = SparseKernelSFA(1, kernel="linear", alpha=alpha).fit_transform(X)[:, 0]
    shared = SparseKernelCCA(1, kernel="linear", alpha=alpha).fit_transform(X, np.sin(t))[:, 0]
    assert np.abs(np.corrcoef([np.sin(t), slow, shared])).min() > 0.999


@pytest.mark.parametrize("kernel", ["rbf", "linear", "cosine"])
@kinds
def test_sparse_rows_give_the_model_of_dense_ones(kind, kernel):
    X = scipy.sparse.csr_array(np.maximum(randn(1, 60, 30) - 0.5, 0))
    model, y = kind(2, max_support=None, kernel=kernel), randn(0, 60, 3)
    ours, theirs = (clone(model).fit(A, y).transform(A) for A in (X, X.toarray()))
    assert_same_up_to_sign(ours, theirs, 1e-5)
    assert scipy.sparse.issparse(kind(2, max_support=8, kernel=kernel).fit(X, y).views_[0].points)


def test_the_default_budget_refuses_nothing_and_caps_no_penalty():
    X = problems.sample("digits", 400)
    assert SparseKernelPCA(60).fit_transform(X).shape == (400, 60)
    assert SparseKernelPCA(2, be=1e-5).fit(X).n_support_ > 100


@kinds
def test_scores_steer_a_grid_search(kind):
    X, Y = series(600)
    search = GridSearchCV(
        kind(1, max_support=12), {"gamma": [3000.0, 0.3]}, cv=[(np.r_[:600:2], np.r_[1:600:2])]
    )
    assert search.fit(X, Y).best_params_ == {"gamma": 0.3}


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        *(("max_support", bad) for bad in (0, "all", 2.5)),
        *(("gamma", bad) for bad in (-1, "auto", [1])),
        *(("alpha", bad) for bad in (2, None)),
        *(("n_components", bad) for bad in ("2", 0)),
        *(("lag", bad) for bad in (0, 1.5)),
        *((name, "x") for name in ("be", "max_loss", "degree", "coef0", "kernel", "move_points")),
    ],
)
def test_bad_parameters_are_named(name, bad):
    with pytest.raises(ValueError, match=f"{name} must"):
        SparseKernelSFA(**{name: bad}).fit(series(50)[0])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda X: np.ma.masked_less(X, -1), "masked"),
        (lambda X: dask.array.ma.masked_less(dask.array.from_array(X), -1), "masked"),
        (lambda X: dask.array.from_array(X * 1j), "Complex"),
        (lambda X: [X[:20], X[20:]], "list of tables.*groups"),
    ],
)
def test_what_cannot_be_read_is_refused_in_either_view(spoil, cause):
    X, Y = series(50)
    for views in ((spoil(X), Y), (X, spoil(Y))):
        with pytest.raises(ValueError, match=cause):
            SparseKernelCCA().fit(*views)


def test_the_score_of_cca_needs_y():
    X, Y = series(50)
    with pytest.raises(ValueError, match="requires y"):
        SparseKernelCCA().fit(X, Y).score(X[:2], None)


@all_kinds
def test_the_docstring_lists_the_parameters_and_attributes(kind):
    X, Y = series(60)
    model = kind().fit(X, Y[:, 0] > 0)
    names = [*model.get_params(), *(name for name in vars(model) if name.endswith("_"))]
    assert [name for name in names if name not in kind.__doc__] == []
    assert not hasattr(model, "set_inverse_transform_request")
    assert sklearn.utils.get_tags(model).target_tags.multi_output == (kind is SparseKernelCCA)


def test_groups_reach_sfa_in_a_grid_search():
    X = np.vstack([problems.toy_signal(100)[0] + [9 * k, 0] for k in range(6)])
    groups, model = np.arange(600) // 100, SparseKernelSFA(1, max_support=10)
    with sklearn.config_context(enable_metadata_routing=True):
        model.set_fit_request(groups=True).set_score_request(groups=True)
        search = GridSearchCV(model, {"gamma": [0.1]}, cv=GroupKFold(2)).fit(X, groups=groups)
    direct = SparseKernelSFA(1, max_support=10, gamma=0.1)
    assert_allclose(search.best_estimator_.costs_, direct.fit(X, groups=groups).costs_)
    assert search.best_estimator_.costs_ < 0.9 * direct.fit(X).costs_


def test_the_score_of_sfa_takes_no_difference_between_sequences():
    X = np.r_[problems.toy_signal(200)[0], problems.toy_signal(200)[0] + [9, 0]]
    groups = np.arange(400) // 200
    model = SparseKernelSFA(1).fit(X, groups=groups)
    feature = model.transform(X)[:, 0]
    expected = np.mean(np.delete(np.diff(feature), 199) ** 2) / feature.var()
    assert_allclose(model.score(X, groups=groups), -expected)
    assert model.score(X) < -10 * expected


def test_a_binary_target_gives_one_pair():
    X, y = randn(0, 300, 3), (randn(0, 300, 3)[:, 0] > 0) * 1.0
    model = SparseKernelCCA().fit(X, y)
    assert model.transform(X).shape == (300, 1) and model.score(X, y) > 0.9
    for budget in ("auto", None):
        with pytest.raises(ValueError, match="n_components is 2, but the points of y give only 1"):
            SparseKernelCCA(2, max_support=budget).fit(X, y)


def test_a_second_view_must_be_as_it_was_fitted():
    X, Y = series(100)
    model = SparseKernelCCA().fit(X, pd.DataFrame(Y, columns=["a", "b"]))
    with pytest.raises(ValueError, match="y has 1 columns, but was fitted with 2"):
        model.transform(X, Y[:, 0])
    with pytest.raises(ValueError, match=r"y has the columns \['b', 'a'\]"):
        model.score(X, pd.DataFrame(Y, columns=["b", "a"]))


@kinds
@pytest.mark.parametrize("N", [20, 5000])
def test_constant_rows_are_refused(kind, N):
    with pytest.raises(ValueError, match="X is constant"):
        kind().fit(np.full((N, 2), 0.1), randn(0, N, 2))


@pytest.mark.parametrize("ignored", [{"gamma": 0.1}, {"degree": 2}, {"coef0": 0}])
def test_what_a_callable_kernel_would_ignore_is_refused(ignored):
    with pytest.raises(ValueError, match="a callable kernel gets no gamma"):
        SparseKernelPCA(kernel=np.dot, **ignored).fit(randn(0, 20, 3))


def test_histograms_and_labelled_arrays():
    X = problems.sample("digits", 300)
    X.setflags(write=False)
    ours = SparseKernelPCA(kernel="chi2", move_points=False)
    features = ours.fit_transform(X)
    for form in (scipy.sparse.csr_array, xarray.DataArray):
        assert_same_up_to_sign(ours.fit_transform(form(X)), features, 1e-8)
    assert SparseKernelPCA(kernel="chi2").fit(X).costs_.sum() <= ours.costs_.sum() + 1e-9
