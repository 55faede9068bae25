"""Estimators that earlier releases pickled. The files are never made again.

Each holds a list of a fitted model, the views that it was then applied to, and their features.
"""

import pickle
import shutil
import warnings
from pathlib import Path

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
        assert_allclose(model.transform(*views), features, rtol=1e-9, atol=1e-11)
        again = pickle.loads(pickle.dumps(model))
        assert_allclose(again.transform(*views), features, rtol=1e-9, atol=1e-11)
        assert clone(model).fit(*views).n_support_ > 0 and abs(model.score(*views)) > 0


def test_the_map_back_lasts_too():
    for version in (2, 3):
        model, (X,), features = stored(version)[0]
        assert (model.inverse_transform(features) - X).var() < 0.5 * X.var(axis=0).mean()
    model, _, features = stored(1)[0]
    with pytest.raises(ValueError, match="fit it again"):
        model.inverse_transform(features)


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
