"""Input as porters really have it, and the mistakes they really make."""

import itertools

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse.linalg import aslinearoperator

import errsokm
import hecgd
from problems import randn, small_pca, solve, spd

FLAG_NAMES = "squeeze_me", "simplify_cells", "struct_as_record", "chars_as_strings", "mat_dtype"
LOADMAT_FLAGS = [
    dict(zip(FLAG_NAMES, flags, strict=True))
    for flags in itertools.product([False, True], repeat=len(FLAG_NAMES))
] + [{"matlab_compatible": True}]
OPT = {
    "Nit": 7.0,
    "reduction": True,
    "verbose": False,
    "tol": [1e-5, 1e-5, 1e-2],
    "method": "classic",
}
OPT_IN_OCTAVE = (
    "struct('Nit', 7, 'reduction', true, 'verbose', false, 'tol', [1e-5 1e-5 1e-2], "
    "'method', 'classic')"
)


@pytest.mark.parametrize("saver", ["savemat", "octave"])
@pytest.mark.parametrize(("N", "M", "opt"), [(9, 2, OPT), (9, 1, {}), (9, 0, []), (1, 0, OPT)])
def test_loadmat_goes_straight_in(saver, N, M, opt, tmp_path, request):
    w, C, D, W = randn(0, N), spd(1, N), randn(2, N, N), randn(3, N, M)
    path = tmp_path / "problem.mat"
    scipy.io.savemat(path, {"w": w, "C": C, "D": D, "be": 0.25, "W": W if M else [], "opt": opt})
    if saver == "octave":
        struct = OPT_IN_OCTAVE if opt else "struct()" if opt == {} else "[]"
        code = f"load(getenv('file')); w = w(:); opt = {struct}; save('-v7', getenv('file'))"
        request.getfixturevalue("octave")(code, file=path)
    expected = solve(w, C, D, 0.25, W, opt)
    for flags in LOADMAT_FLAGS:
        m = scipy.io.loadmat(path, **flags)
        result = hecgd.hecgd(m["w"], m["C"], m["D"], m["be"], m["W"], m["opt"])
        assert result.w.shape == np.shape(m["w"])
        assert_allclose(result.plg, expected.plg, rtol=0, atol=1e-9)


def memory_map(A, folder):
    path = folder / f"{len(list(folder.iterdir()))}.npy"
    np.save(path, A)
    return np.load(path, mmap_mode="r")


def unaligned(A, _):
    return np.frombuffer(b"\0" + A.tobytes(), offset=1).reshape(A.shape)


def split_entries(A, _):
    A = scipy.sparse.coo_array(np.atleast_2d(A))
    twice = np.tile(A.data / 2, 2), (np.tile(A.row, 2), np.tile(A.col, 2))
    return scipy.sparse.coo_array(twice, A.shape)


def by_diagonals(A, _):
    A = np.atleast_2d(A)
    offsets = range(1 - len(A), A.shape[1])
    return scipy.sparse.diags([A.diagonal(k) for k in offsets], offsets, A.shape)


FORMS = {
    "list": lambda A, _: A.tolist(),
    "matrix": lambda A, _: np.atleast_2d(A).view(np.matrix),
    "memmap": memory_map,
    "fortran": lambda A, _: np.asfortranarray(A),
    "strided": lambda A, _: np.repeat(A[::-1], 2, axis=0)[::-2],
    "unaligned": unaligned,
    "duplicates": split_entries,
    "diagonals": by_diagonals,
    **{
        dtype: lambda A, _, t=dtype: A.astype(t)
        for dtype in (">f8", "f4", "f2", "g", "u1", ">i2", "i8")
    },
    **{
        f"{kind} {dtype}": lambda A, _, k=kind, t=dtype: getattr(scipy.sparse, k)(
            np.atleast_2d(A).astype(t)
        )
        for kind in ("csc_matrix", "csr_array", "coo_array", "lil_matrix", "dok_matrix")
        for dtype in ("f8", "u1")
    },
}


def kernels_compiled():
    kernels = [k for module in (hecgd, errsokm) for k in vars(module).values()]
    return {k.__name__: len(k.signatures) for k in kernels if hasattr(k, "py_func")}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_result_of_clean_input_with_the_same_kernels(form, tmp_path):
    rng = np.random.default_rng(0)
    A = rng.integers(0, 3, (70, 70))
    w, C, D, W = (
        rng.integers(1, 250, 70),
        A @ A.T + 40 * np.eye(70),
        100 * A,
        rng.integers(0, 250, (70, 2)),
    )
    clean = [array.astype(float) for array in (w, C, D, W)]
    odd = [FORMS[form](array, tmp_path) for array in clean]
    for be, fields in [(0, {}), (0.5, {}), (0.5, {"method": "classic", "Nit": 4})]:
        ours, theirs = (solve(w, C, D, be, W, **fields) for w, C, D, W in (odd, clean))
        assert_allclose(ours.w.ravel(), theirs.w, rtol=0, atol=1e-8)
    ours, theirs = (errsokm.errsokm(w, D, 1)[1] for w, _, D, _ in (odd, clean))
    assert_allclose(ours.ravel(), theirs, rtol=1e-13)
    assert max(kernels_compiled().values()) == 1, kernels_compiled()


def test_a_sparse_matrix_with_unsorted_duplicates_is_left_as_it_is():
    C = scipy.sparse.csr_array(([0.5, 1, 1, 2, 0.5], [1, 0, 0, 1, 0], [0, 3, 5]), (2, 2))
    assert_allclose(solve([1, 2], C, np.eye(2), 0).elg[-1], 0.4)
    assert_array_equal(C.indices, [1, 0, 0, 1, 0])


def poked(A, index, value, mirror=False):
    A = np.array(A)
    A[index] = value
    if mirror:
        A[index[::-1]] = value
    return A


w, C, D, be = small_pca(80)
INDEFINITE = np.eye(80) - 0.4 * (
    np.eye(80, k=1) + np.eye(80, k=-1) + np.eye(80, k=2) + np.eye(80, k=-2)
)
DEFINITE = "C must be symmetric and positive semidefinite"
MISTAKES_THAT_PRODUCTS_SHOW = [
    ({"C": D, "D": C}, "swap"),
    ({"C": poked(C, (3, 70), C[3, 70] - 0.01)}, DEFINITE + ".*transpose"),
    ({"C": poked(C, (5, 5), -1e-3)}, DEFINITE + ".*diagonal entry 5"),
    ({"C": poked(C, (3, 78), np.nan)}, "C holds NaN or Inf"),
    ({"D": poked(D, (3, 78), np.nan)}, "D holds NaN or Inf"),
    ({"C": C + 0j}, "C is complex"),
    ({"D": D[:, 1:]}, "D must be a square matrix"),
]
MISTAKES = [
    *MISTAKES_THAT_PRODUCTS_SHOW,
    ({"C": poked(C, (9, 77), 1.01, mirror=True)}, DEFINITE + ".*minor"),
    ({"C": INDEFINITE, "D": INDEFINITE @ INDEFINITE - 3 * np.eye(80), "be": 0}, DEFINITE),
    ({"C": INDEFINITE, "w": np.ones(80), "method": "classic"}, DEFINITE),
    ({"C": 0 * C}, "C is zero"),
    *[
        ({name: poked(A, index, bad), "w": np.eye(80)[0]}, f"{name} holds NaN or Inf")
        for name, A in (("C", C), ("D", D), ("W", np.ones((80, 79))))
        for index in ((3, 78), (78, 3), (78, 78))
        for bad in (np.nan, -np.inf)
    ],
    ({"C": C[1:, 1:]}, "C has shape"),
    ({"w": poked(w, 1, np.inf)}, "w holds NaN"),
    ({"w": w * 1j}, "w is complex"),
    ({"w": np.ma.masked_less(w, 0)}, "w has masked"),
    ({"w": w.reshape(2, 40)}, "w must be a vector"),
    ({"w": []}, "w is empty"),
    ({"w": [[1, 2], [3]]}, "w is not a numeric array"),
    ({"w": 0 * w}, "w is all zeros"),
    ({"W": np.c_[w + C[0], C[0]]}, "w lies in the span of W"),
    ({"W": C}, "W leaves no admissible point"),
    ({"W": C[:2]}, "W has shape"),
    ({"W": {"Nit": 3}}, "W must hold real numbers"),
    ({"W": hecgd.Result(w, w, w, True, "", 0)}, r"hecgd\(...\).w"),
    *[({"be": bad}, "be ") for bad in (-1, np.nan, np.inf, [1, 2], "1", None, 1j)],
    ({"opt": {"nit": 5}}, "no field 'nit': did you mean 'Nit'"),
    ({"reduciton": True}, "did you mean 'reduction'"),
    ({"opt": 5}, "opt must be a dict"),
    *[({"Nit": bad}, "Nit must") for bad in (0, 2.5, np.inf, np.nan, "9", [1, 2])],
    ({"Nit_restart": -1}, "Nit_restart must"),
    *[({"symmetry": bad}, "symmetry must") for bad in (2, "false", [])],
    *[({"tol": bad}, "tol must") for bad in (1e-4, [1, 1, -1], [1, np.nan, 1])],
    ({"method": "newton"}, "method must"),
    ({"errfun": "@errsokm"}, "errfun must be a Python callable"),
    ({"errfun": lambda w, D, be: 1.0}, "errfun must return a pair"),
    ({"errfun": lambda w, D, be: (w, w)}, "errfun must return one number"),
    ({"errfun": lambda w, D, be: (1, w[1:])}, "gradient of shape"),
    ({"errfun": lambda w, D, be: (1, w + w[:, None])}, "errfun's G must be a vector"),
    ({"errfun": lambda w, D, be: (np.nan, w)}, "E or G holds NaN or Inf at the start"),
    ({"errfun": lambda w, D, be: (1, w * np.nan)}, "E or G holds NaN or Inf at the start"),
]


@pytest.mark.parametrize("form", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize(("change", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistakes_are_named(change, message, form):
    arguments = {"w": w, "C": C, "D": D, "be": be} | change
    with pytest.raises((ValueError, TypeError), match=message):
        solve(**arguments | {name: form(arguments[name]) for name in "CD"})


@pytest.mark.parametrize(("change", "message"), MISTAKES_THAT_PRODUCTS_SHOW)
def test_mistakes_in_operators_are_named(change, message):
    matrices = {name: aslinearoperator(A) for name, A in ({"C": C, "D": D} | change).items()}
    with pytest.raises((ValueError, TypeError), match=message):
        solve(w, be=be, **matrices)


@pytest.mark.parametrize("index", [(2, -9), (-9, 2), (-1, -2), (5, 4)])
def test_both_threads_of_a_large_scan_report(index, second_thread):
    identity = np.eye(second_thread)
    for bad, message in [
        (poked(identity, index, np.inf), "NaN"),
        (poked(identity, index, 2, True), "minor"),
    ]:
        with pytest.raises(ValueError, match=message):
            solve(identity[0], bad, identity, 1)


@pytest.mark.parametrize(("c", "d"), [(1e-100, 1e100), (1e100, 1e-100), (1e-150, 1e-150)])
def test_extreme_units(c, d):
    assert_allclose(solve(1e200 * w, c * C, d * D, be * d / c).w * c**0.5, solve(w, C, D, be).w)


def test_rounding_in_C_is_tolerated():
    twins = np.r_[:80, :10]
    K, cost = C[np.ix_(twins, twins)], D[np.ix_(twins, twins)]
    exact = solve(w[twins], K, cost, be).elg[-1]
    for noise in (1e-15, 1e-7):
        assert_allclose(
            solve(w[twins], K * (1 + noise * randn(0, 90, 90)), cost, be).elg[-1], exact, rtol=1e-2
        )
