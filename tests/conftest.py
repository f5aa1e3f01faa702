import gc

import pytest
import torch
from stepwell.tools.cli import main

pytest.register_assert_rewrite("harness")


def pytest_addoption(parser):
    parser.addoption("--backend", default="auto", help="the back end of every test that uses harness.check")


@pytest.fixture(autouse=True, scope="session")
def _backend(request):
    import harness

    harness.DEFAULTS["backend"] = request.config.getoption("--backend")


def pytest_collection_modifyitems(items):
    gc.freeze()  # or each collection would walk through all that importing torch has made
    gc.set_threshold(50_000)  # the default of 700 costs a twentieth of the time
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)  # tests run side by side


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns what it printed: on stdout, or on stderr if that has an error."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, fails=False):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        assert (status != 0) == fails, out + err
        return err if "stepwell: error" in err else out

    return run


@pytest.fixture
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("STEPWELL_CACHE_DIR", str(tmp_path / "cache"))
