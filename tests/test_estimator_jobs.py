"""What people bring the estimators: denoising, novelty, a time lag, classes and a share of loss."""

import dask.array
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter
from sklearn.datasets import load_digits, load_wine
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.pipeline import make_pipeline
from sklearn.utils import shuffle

from estimators import SparseKernelCCA, SparseKernelLDA, SparseKernelPCA, SparseKernelSFA
from problems import randn, two_views

DIGITS, LABELS = shuffle(*load_digits(return_X_y=True), random_state=0)
TRAIN, TEST = np.split(DIGITS, [1300])

# ---- Denoising


def error_of(model, noise):
    noisy = TEST + noise * np.sqrt(TRAIN.var(axis=0).mean()) * randn(0, *TEST.shape)
    return np.mean((model.inverse_transform(model.transform(noisy)) - TEST) ** 2)


@pytest.mark.parametrize("count", [8, 32])
@pytest.mark.parametrize(("noise", "share"), [(0.7, 1), (1.5, 0.9)])
def test_denoising_beats_linear_pca(noise, share, count):
    ours, linear = (kind(count).fit(TRAIN) for kind in (SparseKernelPCA, PCA))
    assert error_of(ours, noise) < share * error_of(linear, noise)


def test_two_features_keep_their_length_for_clean_rows():
    ours, linear = (kind(2).fit(TRAIN) for kind in (SparseKernelPCA, PCA))
    assert error_of(ours, 0) < 0.85 * error_of(linear, 0)


# ---- Novelty


@pytest.mark.parametrize("kernel", ["rbf", "poly", "cosine", "linear"])
@pytest.mark.parametrize("count", [150, 1100])
def test_the_dense_score_is_minus_the_reconstruction_error(count, kernel):
    X, T = TRAIN[:count] / 16, TEST[:100] / 16
    model = SparseKernelPCA(4, max_support=None, kernel=kernel, gamma=0.1).fit(X)

    def K(A, B):
        return pairwise_kernels(A, B, kernel, filter_params=True, gamma=0.1)

    squares = K(T, T).diagonal() - 2 * K(T, X).mean(axis=1) + K(X, X).mean()
    expected = (model.transform(T) ** 2).sum(axis=1) - squares
    assert_allclose(model.score_samples(T), expected, rtol=1e-6)


@pytest.mark.parametrize("sparsity", [{}, {"be": 1e-4}, {"max_loss": 0.05}])
def test_few_points_tell_novel_rows_as_well_as_all_do(sparsity):
    known, is_known = TRAIN[LABELS[:1300] < 5], LABELS[1300:] < 5

    def separation(**fields):
        scores = SparseKernelPCA(10, **fields).fit(known).score_samples(TEST)
        return np.mean(scores[is_known, None] > scores[~is_known])

    assert separation(**sparsity) > separation(max_support=None) - 0.03


def test_scores_of_other_tables():
    model = SparseKernelPCA(3).fit(TRAIN)
    lazy = model.score_samples(dask.array.from_array(TEST, (100, 16)))
    assert isinstance(lazy, dask.array.Array)
    for scores in (lazy.compute(), model.score_samples(scipy.sparse.csr_array(TEST))):
        assert_allclose(scores, model.score_samples(TEST))


# ---- A time lag


def two_states(count):
    """A slow state under noise, beside a smoother variable that forgets sooner."""
    rng = np.random.default_rng(0)
    state = np.cumsum(rng.random(count) < 0.002) % 2 * 2.0 - 1
    smooth = 0.31 * lfilter([1], [1, -0.95], rng.standard_normal(count))
    noise = rng.standard_normal((count, 3))
    return np.c_[state + 0.4 * noise[:, 0], smooth, noise[:, 1:]], state


def test_a_lag_sees_past_fast_noise():
    X, state = two_states(30_000)
    short, long = (SparseKernelSFA(1, lag=lag).fit_transform(X)[:, 0] for lag in (1, 25))
    assert abs(np.corrcoef(short, state)[0, 1]) < 0.5 and abs(np.corrcoef(long, state)[0, 1]) > 0.95


@pytest.mark.parametrize("count", [900, 9000])
@pytest.mark.parametrize("lag", [1, 7, 130])
def test_delta_values_are_the_changes_within_sequences(lag, count):
    X, _ = two_states(count)
    groups = np.repeat(list("abaca"), np.diff([0, 300, 303, 600, 800, count]))
    model = SparseKernelSFA(2, lag=lag, max_support=10, alpha=0.01).fit(X, groups=groups)
    features = model.transform(X)
    sequences = np.split(features, [300, 303, 600, 800])
    changes = np.vstack([F[lag:] - F[:-lag] for F in sequences]) ** 2
    assert_allclose(model.delta_values_, changes.mean(axis=0), rtol=1e-6)
    assert np.all(model.costs_ > model.delta_values_)
    assert_allclose(model.score(X, groups=groups), -model.delta_values_.mean(), rtol=1e-6)


@pytest.mark.parametrize("chunk", [40, 1700])
def test_a_lag_may_be_longer_than_a_dask_chunk(chunk):
    X, _ = two_states(5000)
    model = SparseKernelSFA(1, lag=90, max_support=8)
    lazy = model.fit(dask.array.from_array(X, (chunk, 4))).delta_values_
    assert_allclose(lazy, model.fit(X).delta_values_, rtol=1e-5)


def test_a_lag_that_no_sequence_spans():
    with pytest.raises(ValueError, match=r"groups leaves no two rows .* lag=10"):
        SparseKernelSFA(lag=10).fit(randn(0, 50, 2), groups=np.arange(50) // 10)


# ---- Classes


def test_a_linear_discriminant_is_scikit_learns():
    X, y = load_wine(return_X_y=True)
    ours = SparseKernelLDA(kernel="linear", alpha=0).fit_transform(X, y)
    theirs = LinearDiscriminantAnalysis().fit_transform(X, y)
    assert_allclose(np.abs(np.corrcoef(ours.T, theirs.T).diagonal(2)), 1)


def test_twenty_points_classify_better_than_sixty_landmarks():
    def accuracy(features):
        pipeline = make_pipeline(features, RidgeClassifier()).fit(TRAIN, LABELS[:1300])
        return pipeline.score(TEST, LABELS[1300:])

    ours = SparseKernelLDA(max_support=20)
    landmarks = Nystroem(gamma=1 / TRAIN.var(axis=0).sum(), n_components=60, random_state=0)
    assert accuracy(ours) > max(accuracy(landmarks), 0.96)
    assert ours.n_support_ == 20 and ours.transform(TEST).shape[1] == 9


@pytest.mark.parametrize(
    "relabel",
    [lambda y: y.astype(str), lambda y: y + 0.5, pd.Categorical, list, dask.array.from_array],
)
def test_labels_of_any_type(relabel):
    X, y = TRAIN[:200], LABELS[:200]
    ours, theirs = (SparseKernelLDA(max_support=12).fit(X, labels) for labels in (relabel(y), y))
    assert_array_equal(ours.transform(TEST), theirs.transform(TEST))
    assert len(ours.classes_) == 10


@pytest.mark.parametrize("form", [np.asarray, lambda X: dask.array.from_array(X, (7000, 3))])
def test_a_rare_class_that_lies_among_the_other_rows(form):
    X, y = randn(0, 30_000, 3), np.arange(30_000) % 2
    X[:, 0] += 3 * y
    X[:8], y[:8] = 0.01 * randn(1, 8, 3) + [1.5, 2, 2], 2
    model = SparseKernelLDA(max_support=10, gamma=2.0, alpha=0).fit(form(X), y)
    assert np.abs(model.transform(X[:8])).max(axis=1).min() > 10
    assert_allclose(model.score(X, y), -model.costs_.mean(), rtol=1e-6)


def test_the_default_has_as_many_features_as_there_can_be():
    for model in (SparseKernelLDA(max_support=3), SparseKernelLDA(kernel="linear")):
        assert model.fit_transform(TRAIN[:, 20:23], LABELS[:1300]).shape == (1300, 3)


@pytest.mark.parametrize(
    ("y", "cause"),
    [
        (np.zeros(40), "one class"),
        (randn(0, 40), "continuous"),
        (np.resize([0, 1, 2, np.nan], 40), "NaN"),
        (np.resize(["a", "b", None], 40), "missing"),
        (np.arange(40) % 2, "n_components is 2, but 2 classes give only 1"),
    ],
)
def test_bad_labels(y, cause):
    with pytest.raises(ValueError, match=cause):
        SparseKernelLDA(2).fit(randn(1, 40, 3), y)


# ---- A share of loss


@pytest.mark.parametrize("move_points", [True, False])
def test_max_loss_holds_on_rows_beyond_the_sample(move_points):
    X, Y = randn(0, 2, 12_000, 60)
    X[:, 0] += 0.4 * Y[:, 0]
    model = SparseKernelCCA(1, kernel="linear", move_points=move_points)
    best = model.set_params(max_support=200).fit(X, Y).score(X, Y)
    assert model.set_params(max_support="auto", max_loss=0.05).fit(X, Y).score(X, Y) > 0.95 * best
    assert model.n_support_ < 60


@pytest.mark.parametrize("move_points", [True, False])
@pytest.mark.parametrize("limit", [{"max_loss": 0.05}, {"max_support": 3}])
def test_a_limit_on_columns_in_raw_units(limit, move_points):
    X = (randn(0, 300, 4) + 3) * [2e4, 12, 1.4, 0.4]
    model = SparseKernelPCA(3, kernel="linear", move_points=move_points, **limit).fit(X)
    shares = model.transform(X).var(axis=0, ddof=1) / PCA(3).fit(X).explained_variance_
    assert model.n_support_ <= limit.get("max_support", 4)
    assert shares.min() > (0.999 if move_points else 0.5) and shares[0] > 0.95


# ---- A small budget


def test_cca_on_a_few_points_is_close_to_the_dense_model():
    shortfalls = []
    for seed in range(4):
        X, Y = two_views(1200, seed)
        models = [SparseKernelCCA(1, max_support=size, gamma=1.0) for size in (None, 16)]
        dense, few = (model.fit(X[:600], Y[:600]).score(X[600:], Y[600:]) for model in models)
        shortfalls.append(dense - few)
    assert np.mean(shortfalls) < 0.007  # It is 0.003, and 0.015 after forward selection alone.
