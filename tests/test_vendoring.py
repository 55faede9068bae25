"""The two files, copied into someone else's package. Each test runs new interpreters."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest

import errsokm
import estimators
import hecgd
from interpreters import ROOT, launch, run, vendor

FLAT = "import hecgd; check(hecgd); print(misses(hecgd))"
CLASSIC = "import hecgd; assert hecgd.hecgd([1], 1, 1, 1, method='classic').elg[0] == 2"
NESTED = "from pkg._vendor import hecgd; check(hecgd); print(misses(hecgd))"


@pytest.mark.parametrize("order", [1, -1])
def test_flat_and_nested_share_a_cache_folder(order, tmp_path):
    imports = [(vendor(tmp_path), FLAT), (tmp_path, NESTED)][::order]
    assert all(int(run(*how)) > 0 for how in imports)
    assert all(int(run(*how)) == 0 for how in imports)


def test_two_copies_in_one_process_keep_to_their_own_siblings(tmp_path):
    vendor(tmp_path, "one"), vendor(tmp_path, "two")
    (tmp_path / "errsokm.py").write_text("raise ImportError('the wrong errsokm')")
    code = """
        import one._vendor.hecgd as a, two._vendor.hecgd as b
        assert a.base is not b.base and a._Blocks.__name__ != b._Blocks.__name__
        assert np.array_equal(check(a), check(b))
        for module in (a, b):
            assert module.hecgd([1, 2], np.eye(2), [[1, 0], [0, 2]], 0, method="classic").converged
    """
    run(tmp_path, code)


def test_no_cache_folder_is_writable(tmp_path):
    # Files stand where the folders would go, because root ignores permissions.
    blocked = vendor(tmp_path) / "__pycache__"
    blocked.touch()
    run(tmp_path, NESTED, HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert not list(tmp_path.rglob("*.nbi"))


def test_a_full_disk_fails_no_solve(tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
    run(vendor(tmp_path), limit + CLASSIC)


COST = "import errsokm; print(errsokm.errsokm([1, 2], np.eye(2), 1)[0])"


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_is_written_again(pattern, tmp_path):
    run(folder := vendor(tmp_path), COST)
    for file in folder.rglob(pattern):
        file.write_bytes(b"")
    assert float(run(folder, COST)) == pytest.approx(6.8)
    assert run(folder, COST + "; print(len(errsokm.cost_and_gradient.stats.cache_hits))")[-2] == "1"


def test_a_nearly_full_disk_leaves_no_stale_code(tmp_path):
    """numba writes its index first. If the data then fails, the index names the old code."""
    source, code = vendor(tmp_path) / "errsokm.py", "import errsokm; print(errsokm.version())"
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)); "
    text = source.read_text()
    for version, limit in [(1, ""), (22, full), (22, "")]:
        if version == 1 or limit:
            source.write_text(f"{text}@jit\ndef version():\n    return {version}\n")
        assert int(run(source.parent, limit + code, PYTHONDONTWRITEBYTECODE="1")) == version


def test_no_cache_folder_and_a_path_that_looks_like_a_zip_file(tmp_path):
    ((folder := vendor(tmp_path, "app.zip_extracted")) / "__pycache__").touch()
    run(folder, COST, HOME=os.devnull, XDG_CACHE_HOME=os.devnull)


def test_from_a_zip_file_with_no_home_folder(tmp_path):
    archive = shutil.make_archive(tmp_path / "app", "zip", vendor(tmp_path))
    run(tmp_path, CLASSIC, PYTHONPATH=archive, HOME=os.devnull, XDG_CACHE_HOME=os.devnull)


def test_everything_runs_with_the_jit_switched_off():
    code = """
        import errsokm, hecgd
        X = np.random.default_rng(0).standard_normal((25, 3))
        C = np.exp(-((X[:, None] - X) ** 2).sum(axis=2) / 4)
        for fields in [
            {"be": 0}, {"be": 0.1, "W": C[0], "effort": 0.05}, {"be": 0, "max_support": 6},
            {"be": 0.1, "method": "classic", "Nit": 3, "reduction": True},
            {"be": 0.1, "errfun": lambda *a: errsokm.errsokm(*a), "effort": 0},
        ]:
            fields |= {"n_components": 2, "rng": 0, "verbose": False}
            found = hecgd.hecgd_components(C, -C @ C, **fields)
            print(found.costs.sum(), int(found.converged))
    """
    plain, compiled = (run(ROOT, code, NUMBA_DISABLE_JIT=off).split() for off in "10")
    # Sums round differently in the two, which can lead to neighbouring local minima.
    assert list(map(float, plain)) == pytest.approx(list(map(float, compiled)), rel=0.01)


def test_editing_one_file_leaves_no_stale_code(tmp_path):
    folder = vendor(tmp_path)
    code = "import hecgd; print(hecgd.hecgd([1], 1, 1, 1, method='classic', verbose=False).elg[0])"
    assert float(run(folder, code)) == 2
    with (folder / "errsokm.py").open("a") as file:
        file.write(
            f"@jit\ndef {errsokm.cost_and_gradient.__name__}(w, Dw, be, G):\n    return 42.0\n"
        )
    assert float(run(folder, code)) == 42


def test_threads_and_fork():
    code = """
        import hecgd, math, threading
        from concurrent.futures import ThreadPoolExecutor
        N, started, start = math.isqrt(hecgd.base._THREADED) + 1, [], threading.Thread.start
        threading.Thread.start = lambda self: (started.append(1), start(self))
        with ThreadPoolExecutor(4) as pool:
            results = list(pool.map(check, [hecgd] * 8, [N] * 8))
        assert len(started) >= 4 + 8, 'no solve started its second thread'
        assert all(np.array_equal(w, results[0]) for w in results)
        assert threading.active_count() == 1
        if not (child := os.fork()):
            os._exit(not np.array_equal(check(hecgd, N), results[0]))
        assert os.waitpid(child, 0)[1] == 0
    """
    run(ROOT, code)


@pytest.mark.parametrize("fields", ["method='classic', Nit=10**7, tol=[0, 0, 0]", "method='auto'"])
def test_ctrl_c(fields):
    code = f"""
        import hecgd, signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        A = np.random.default_rng(0).standard_normal((2500, 2500))
        for N, opt in ((80, dict(Nit=5, method="classic")), (80, None)):
            hecgd.hecgd(A[0, :N], np.eye(N), A[:N, :N], 0.1, opt=opt, verbose=False)
        print("solving", flush=True)
        try:
            while True:
                hecgd.hecgd(A[0], np.eye(2500), A, 1e-3, verbose=False, {fields})
        except KeyboardInterrupt:
            print("interrupted")
    """
    with launch(ROOT, code) as process:
        try:
            assert process.stdout.readline() == "solving\n"
            time.sleep(1)
            process.send_signal(signal.SIGINT)
            # A guard against hanging. The benchmark measures the delay.
            assert process.communicate(timeout=30)[0] == "interrupted\n"
        finally:
            process.kill()


def test_import_is_inert(tmp_path):
    code = """
        import logging, threading, warnings
        import numba, scipy.linalg, scipy.sparse.linalg

        def settings():
            return repr([
                os.environ, sys.path, warnings.filters, np.geterr(), np.get_printoptions(),
                np.random.get_state(), logging.root.handlers, threading.enumerate(),
                {name: value for name, value in vars(numba.config).items() if name.isupper()},
            ])

        before, known = settings(), {name.split(".")[0] for name in sys.modules}
        import hecgd
        assert settings() == before and misses(hecgd) == 0
        new = {name.split(".")[0] for name in sys.modules} - known - sys.stdlib_module_names
        assert new == {"hecgd", "errsokm"}, new
    """
    assert run(vendor(tmp_path), code) == ""


@pytest.mark.parametrize("module", [hecgd, errsokm, estimators])
def test_each_file_carries_its_licence_version_and_citation(module):
    header = Path(module.__file__).read_text().split('"""')[0].replace("#", "")
    licence = (ROOT / "LICENSE").read_text().split("\n", 1)[1]
    assert " ".join(licence.split()) in " ".join(header.split())
    assert "Vollgraf" in module.__doc__ or module is estimators
    assert module.__version__ == hecgd.__version__
