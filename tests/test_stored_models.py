"""Estimators that earlier releases pickled. The files are never made again.

Each holds a list of a fitted model, the views that it was then applied to, and their features.
Beside it, from format 2 on, is what the other methods of those models gave in that release.
"""

import pickle
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import InconsistentVersionWarning

import estimators
from interpreters import ROOT, run, vendor

DATA = Path(__file__).parent / "data"


def stored(version):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        entries = pickle.loads((DATA / f"model_format_{version}.pickle").read_bytes())
    # scikit-learn says so whenever its own version differs.
    assert {warning.category for warning in caught} <= {InconsistentVersionWarning}
    return entries


@pytest.mark.parametrize("version", range(1, estimators.MODEL_FORMAT + 1))
def test_a_stored_model_gives_the_same_features(version):
    entries = stored(version)
    assert len(entries) >= 12
    for model, views, features in entries:
        inputs = views[: len(model.views_)]  # Labels are not a view.
        assert_allclose(model.transform(*inputs), features, rtol=1e-9, atol=1e-11)
        again = pickle.loads(pickle.dumps(model))
        assert_allclose(again.transform(*inputs), features, rtol=1e-9, atol=1e-11)
        assert clone(model).fit(*views).n_support_ > 0 and abs(model.score(*views)) > 0


@pytest.mark.parametrize("version", range(2, estimators.MODEL_FORMAT + 1))
def test_the_other_methods_give_the_same_too(version):
    entries, outputs = stored(version), np.load(DATA / f"model_outputs_{version}.npz")
    assert len(outputs) > len(entries)
    for name, expected in outputs.items():
        method, place = name.split()
        model, views, features = entries[int(place)]
        arguments = [features] if method == "inverse_transform" else views
        for copy in (model, pickle.loads(pickle.dumps(model))):
            assert_allclose(getattr(copy, method)(*arguments), expected, rtol=1e-8, atol=1e-10)


@pytest.mark.parametrize(
    ("version", "method"), [(1, "inverse_transform"), *((v, "score_samples") for v in (1, 2, 3))]
)
def test_a_method_that_needs_what_was_not_stored_says_so(version, method):
    model, (X,), _ = stored(version)[0]
    with pytest.raises(ValueError, match=f"{method} needs: fit it again"):
        getattr(model, method)(X)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match="format 99"):
        estimators.SparseKernelPCA().__setstate__({"_format": 99})


def test_a_model_is_applied_without_numba_or_hecgd(tmp_path):
    shutil.copy(ROOT / "docs" / "examples" / "estimators.py", tmp_path)
    code = """
        import pickle
        sys.modules["numba"] = sys.modules["hecgd"] = None
        for model, views, features in pickle.load(open(os.environ["FILE"], "rb")):
            assert np.allclose(model.transform(*views), features)
    """
    run(tmp_path, code, FILE=str(DATA / "model_format_2.pickle"))


def test_a_copy_in_a_package_uses_the_modules_beside_it(tmp_path):
    shutil.copy(ROOT / "docs" / "examples" / "estimators.py", vendor(tmp_path))
    code = """
        sys.modules["hecgd"] = None
        from pkg._vendor.estimators import SparseKernelPCA
        assert SparseKernelPCA(kernel="linear").fit(np.eye(4)).n_support_ == 4
    """
    run(tmp_path, code)
