import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose
from scipy.sparse.linalg import aslinearoperator

from errsokm import errsokm
from problems import matvec_only, randn


def test_gradient_matches_finite_differences_for_asymmetric_D():
    w, D = randn(0, 9), randn(1, 9, 9)
    slopes = [
        (errsokm(w + h, D, 0.7)[0] - errsokm(w - h, D, 0.7)[0]) / 2e-6 for h in 1e-6 * np.eye(9)
    ]
    assert_allclose(errsokm(w, D, 0.7)[1], slopes, rtol=0, atol=1e-7)


@pytest.mark.parametrize("N", [1, 2, 3, 4, 5, 6, 7, 8])
@pytest.mark.parametrize(
    "form", [np.array, np.asfortranarray, scipy.sparse.csc_array, aslinearoperator]
)
def test_matches_the_formula_at_every_block_remainder(N, form):
    assert_matches_the_formula(N, form)


@pytest.mark.parametrize("extra", range(4))
def test_matches_the_formula_on_two_threads(extra, second_thread):
    assert_matches_the_formula(second_thread + extra, np.array)


def assert_matches_the_formula(N, form):
    w, D = randn(0, N), randn(1, N, N)
    w[1::3] = 0
    l1, l2 = np.abs(w).sum(), w @ w
    E, G = errsokm(w, form(D), 2)
    assert_allclose(E, w @ D @ w + 2 * l1**2 / l2, rtol=1e-12)
    assert_allclose(G, (D + D.T) @ w + 4 * l1 / l2 * (np.sign(w) - l1 / l2 * w), rtol=0, atol=1e-11)


@pytest.mark.parametrize("shape", [(4,), (4, 1), (1, 4)])
def test_gradient_has_the_shape_of_w(shape):
    E, G = errsokm(np.ones(shape), np.eye(4), [[1]])
    assert type(E) is float and E == 8
    assert G.shape == shape


def test_matvec_is_enough_only_for_a_symmetric_operator():
    w, D = randn(0, 6), randn(1, 6, 6)
    assert_allclose(errsokm(w, matvec_only(D + D.T), 1)[1], errsokm(w, D + D.T, 1)[1])
    with pytest.raises(ValueError, match=r"D .* not symmetric and has no rmatvec"):
        errsokm(w, matvec_only(D), 1)


@pytest.mark.parametrize(
    ("w", "D", "be", "message"),
    [
        ([0, 0], np.eye(2), 1, "w is all zeros"),
        ([1, np.nan], np.eye(2), 1, "w holds NaN"),
        ([1, 0], [[1, 0], [0, np.inf]], 1, "D holds NaN or Inf"),
        ([1, 0], scipy.sparse.csr_array(np.diag([1, np.nan])), 1, "D holds NaN or Inf"),
        ([1, 0], np.eye(3), 1, "D has shape"),
        (np.eye(2), np.eye(4), 1, "w must be a vector"),
        ([1, 0], np.eye(2), -1, "be must be"),
    ],
)
def test_bad_input(w, D, be, message):
    with pytest.raises(ValueError, match=message):
        errsokm(w, D, be)
