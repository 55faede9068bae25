"""Several components."""

import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose, assert_array_equal

import problems
import yardstick
from hecgd import ConvergenceWarning, hecgd_components
from problems import checked_components as components
from problems import kernel, pca, randn, sample, small_pca


@pytest.mark.parametrize("N", [12, 300])
def test_dense_components_are_the_lowest_eigenvectors(N):
    _, C, D, _ = small_pca(N)
    assert_allclose(components(C, D, 0, 10).costs, scipy.linalg.eigvalsh(D, C)[:10], rtol=1e-9)


def test_repeated_eigenvalues_are_not_skipped():
    Q, values = np.linalg.qr(randn(0, 200, 200))[0], np.r_[1, 1, 1, 2, 2, 3:198]
    assert_allclose(components(np.eye(200), Q * values @ Q.T, 0, 6).costs, values[:6])


@pytest.mark.parametrize("centred", [False, True])
def test_each_sparse_component_is_a_minimum_given_those_before(centred):
    C, D = pca(kernel(sample("digits", 400)), centred)
    result = components(C, D, 0.2, 8)
    W = np.empty((400, 0))
    for j, w in enumerate(result.W.T):
        assert yardstick.optimality(w, C, D, 0.2, result.W[:, :j]) <= 1e-5
        assert_allclose(result.costs[j], yardstick.cost(w, D, 0.2))
        W = np.c_[W, problems.solve(randn(j, 400), C, D, 0.2, W).w]
    assert_allclose(result.costs.sum(), sum(yardstick.cost(w, D, 0.2) for w in W.T), rtol=0.02)


def test_components_far_down_the_spectrum_are_not_rounding_noise():
    K = kernel(sample("moons", 600))
    A = K - K.mean(axis=0)
    expected = np.linalg.eigvalsh(A - A.mean(axis=1, keepdims=True))[:-31:-1]
    assert_allclose(components(*pca(K), 0, 30).costs, -expected, rtol=1e-7)


@pytest.mark.parametrize("strength", [0.002, 0.01, 0.05])
def test_sparse_pca_whose_supports_leave_multipliers_open(strength):
    C, D = np.eye(64), -np.cov(sample("digits", 1797).T)
    result = components(C, D, strength, 12)
    for j, w in enumerate(result.W.T):
        assert yardstick.optimality(w, C, D, strength, result.W[:, :j]) <= 1e-5


@pytest.mark.parametrize("seed", range(4))
def test_many_nearly_disjoint_components_stay_orthogonal(seed):
    loadings = randn(seed, 8, 100) * (randn(seed + 9, 8, 100) > 0.8)
    R = np.cov((randn(seed, 100, 8) @ loadings + 0.1 * randn(seed, 100, 100)).T)
    W = components(np.eye(100), -R, 0.1 * 3**seed, 30).W
    assert_allclose(W.T @ W, np.eye(30), rtol=0, atol=1e-10)
    for j, w in enumerate(W.T):
        assert yardstick.optimality(w, np.eye(100), -R, 0.1 * 3**seed, W[:, :j]) <= 1e-5


def test_a_budget_on_a_kernel_saved_with_five_decimals():
    K = kernel(sample("moons", 600))
    exact, coarse = (components(*pca(A), 0, 3, max_support=30) for A in (K, K.round(5)))
    assert_allclose(coarse.costs, exact.costs, rtol=0.02)


def test_classic_components_are_the_page_loop():
    _, C, D, be = small_pca()
    rng, W = np.random.default_rng(5), np.empty((60, 0))
    for _ in range(3):
        W = np.c_[
            W, problems.solve(rng.standard_normal(60), C, D, be, W, method="classic", Nit=5).w
        ]
    result = components(C, D, be, 3, {"Nit": 5}, method="classic", rng=np.random.default_rng(5))
    assert_allclose(result.W, W, rtol=0, atol=1e-8)


def test_a_users_cost():
    C, D = np.eye(6), np.diag([4.0, 1, 3, 2, 6, 5])
    assert_allclose(
        components(C, D, 0, 3, errfun=lambda w, D, be: (w @ D @ w, 2 * D @ w)).costs, [1, 2, 3]
    )


def test_progress_warnings_and_seeds(capsys):
    _, C, D, be = small_pca(200)
    result = components(C, D, be, 3, verbose=True)
    assert [line[:22] for line in capsys.readouterr().out.splitlines()] == [
        f"hecgd component {j} of 3" for j in (1, 2, 3)
    ]
    assert_array_equal(components(C, D, be, 3).W, result.W)
    with pytest.warns(ConvergenceWarning, match="component"):
        assert not hecgd_components(C, D, be, 2, Nit=1, Nit_inner=1, verbose=False).converged


def test_one_component_that_stops_short_spoils_converged():
    C, D = np.eye(41), scipy.linalg.block_diag(-100, -np.cov(randn(0, 40, 60)))
    with pytest.warns(ConvergenceWarning) as caught:
        found = problems.components(C, D, 0.01, 2, Nit=1, Nit_inner=1)
    assert [str(warning.message)[:22] for warning in caught] == ["hecgd component 2 of 2"]
    assert not found.converged


@pytest.mark.parametrize("be", [0, 0.1])
def test_with_no_rng_a_call_repeats_itself(be):
    _, C, D, _ = small_pca()
    first, second = (hecgd_components(C, D, be, 12, verbose=False).W for _ in range(2))
    assert_array_equal(first, second)


def test_each_eigenvector_takes_its_sign_from_its_own_start():
    _, C, D, _ = small_pca()
    W = components(C, D, 0, 12, rng=3).W
    assert np.all(np.vecdot(randn(3, 12, 60), W.T @ C) > 0)


@pytest.mark.parametrize(
    "fields", [{}, {"be": 0.1}, {"max_support": 14}, {"max_loss": 0.1}, {"method": "classic"}]
)
def test_going_on_from_components_already_found(fields):
    (_, C, D, _), fields = small_pca(150), {"be": 0} | fields
    first = components(C, D, n_components=3, **fields)
    more = components(C, D, n_components=2, W=first.W, **fields)
    assert_allclose(first.W.T @ C @ more.W, np.zeros((3, 2)), rtol=0, atol=1e-9)
    assert len(more.support) <= fields.get("max_support", 150)
    share = more.costs.sum() / scipy.linalg.eigvalsh(D, C)[3:5].sum()
    assert share > (1 - 1e-9 if fields == {"be": 0} else 0.6)


@pytest.mark.parametrize("N", [20, 200])
@pytest.mark.parametrize(
    "fields", [{"be": 0}, {"be": 0.1}, {"be": 0, "max_support": 9}, {"be": 0, "max_nonzero": 9}]
)
def test_the_rank_of_C_is_the_limit(fields, N):
    X = randn(0, N, 4)
    components(*pca(X @ X.T), n_components=4, **fields)
    with pytest.raises(
        ValueError, match="n_components is 5, but the numerical rank of C allows only 4"
    ):
        components(*pca(X @ X.T), n_components=5, **fields)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"n_components": 0}, "n_components must"),
        ({"n_components": 1101}, "rank of C"),
        ({"n_components": 3, "max_support": 2}, "max_support .* at least n_components"),
        (
            {"n_components": 2, "max_support": 3, "W": randn(0, 1100, 2)},
            "max_support is 3.*at least 4, to leave room",
        ),
        ({"n_components": 1, "W": np.ones(7)}, "W has shape"),
        ({"n_components": 1, "effort": -1}, "effort must"),
        ({"n_components": 1, "effort": 1e9}, "effort must be at most"),
        ({"n_components": 3, "max_support": 4.5}, "max_support must"),
        ({"n_components": 3, "max_support": 1001}, "max_support must be at most 1000"),
        ({"n_components": 3, "max_nonzero": [5, 5]}, r"max_nonzero must hold 1 or .*\(3\)"),
        ({"n_components": 2, "max_nonzero": [5, 0]}, "max_nonzero must be a whole number"),
        ({"n_components": 1, "max_nonzero": 1001}, "max_nonzero must be at most 1000"),
        ({"n_components": 1, "max_loss": -0.1}, "max_loss must be finite and at least 0"),
    ],
)
def test_bad_sizes(arguments, message):
    with pytest.raises(ValueError, match=message):
        components(np.eye(1100), np.eye(1100), 0, **arguments)
