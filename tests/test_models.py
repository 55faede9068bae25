"""The solvers' inner formulas, against finite differences and exact eigenvalues."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hecgd
import yardstick
from problems import randn, spd


@pytest.mark.parametrize("M", [0, 3])
@pytest.mark.parametrize("seed", range(3))
def test_the_newton_model_matches_finite_differences(seed, M):
    N, be = 9, 0.7
    C, D, scale = spd(seed, N), spd(seed + 1, N) - np.eye(N), np.exp(randn(seed, N) / 3)
    blocks = hecgd._Blocks(C, D, scale, be, rounding=0.0)
    origin = hecgd._first_basis(randn(seed + 2, M, N), np.full(N, True))
    iterate, active = hecgd._enter(origin, randn(seed + 3, N)), np.empty(N, np.intp)
    hecgd._restore_basic_weights(iterate)
    assert hecgd._settle_active_set(iterate, active, be) == N
    y, terms = iterate.y, hecgd._normalise(blocks, iterate.y, active)
    hecgd._reduce_gradient(blocks, iterate, active, terms)
    model = hecgd._newton_model(blocks, iterate, active, terms)
    hessian = np.tril(model.hessian) + np.tril(model.hessian, -1).T

    def cost(step):
        v = y.copy()
        v[active] += np.r_[model.followers @ step, step]
        return v @ D @ v / (v @ C @ v) + be * yardstick.penalty(scale * v)

    for step in randn(seed + 4, 5, N - M):
        step -= model.normal * (model.normal @ step) / (model.normal @ model.normal)
        h = 1e-2 * np.abs(y).min() / np.abs(np.r_[model.followers @ step, step]).max()
        ahead, here, behind = cost(h * step), cost(0 * step), cost(-h * step)
        assert_allclose(
            2 * terms.gradient[active[M:]] @ step, (ahead - behind) / (2 * h), rtol=1e-3
        )
        assert_allclose(2 * step @ hessian @ step, (ahead - 2 * here + behind) / h**2, rtol=1e-3)


@pytest.mark.parametrize(("size", "count"), [(1, 1), (2, 4), (4, 4), (9, 1), (9, 4)])
def test_the_bound_on_an_arrowheads_gain_is_above_it_and_close(size, count):
    values, tips = np.sort(randn(size, size)), 2 + 2 * randn(2, 300)
    borders, exact = randn(count, size, 300) * np.geomspace(1e-3, 3, 300), []
    for border, tip in zip(borders.T, tips, strict=True):
        arrowhead = np.block([[np.diag(values), border[:, None]], [border, tip]])
        exact.append(values[:count].sum() - np.linalg.eigvalsh(arrowhead)[:count].sum())
    excess = hecgd._arrowhead_gains(values[None], borders[None] ** 2, tips[None], count) - exact
    assert excess.min() >= -1e-10 and np.median(excess) < 0.01


def test_the_log_hides_rounding_and_nothing_more():
    log = hecgd._Log(np.ones(2), 1.0, hecgd._Options(verbose=False))
    log.add(np.ones(2), 1 + 1e-15, lambda: 1e-14)
    log.add(np.ones(2), 1 + 1e-13, lambda: 1e-14)
    assert log.costs == [1, 1, 1 + 1e-13]
