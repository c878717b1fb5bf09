import importlib
import os
from contextlib import contextmanager
from pathlib import Path

import pyro
import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def kernel_cache(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder  # for all workers
    os.environ["PYRO_SDE_CACHE"] = str(folder / "kernels")


@pytest.fixture(autouse=True)
def fresh_state():
    pyro.clear_param_store()
    pyro.set_rng_seed(0)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def shared_data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data sets are not beside this checkout")
    return folder


needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.fixture
def replay_on(monkeypatch):
    """The GPU's executor, which on the CPU does all but capture its graphs."""
    module = importlib.import_module("pyro_sde.engine.scan")

    @contextmanager
    def choose(device):
        def replayed(*arguments):
            return module.Replayed(*arguments, torch.device(device))

        with monkeypatch.context() as patch:
            patch.setattr(module, "Compiled", replayed)
            yield

    return choose
