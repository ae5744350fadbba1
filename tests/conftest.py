import gc
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "quick",
    max_examples=25,
    deadline=None,
    derandomize=True,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="the device that tests put tensors on")


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each collection, and each search for optimizers, would walk all the libraries


@pytest.fixture(scope="session")
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(scope="session")
def data():
    """The folder of public test data."""
    folder = os.environ.get("STIEFEL_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("STIEFEL_TEST_DATA does not name the folder of test data")
    return Path(folder)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["kernel", "torch", "accelerator"])
def path(request, monkeypatch, device):
    """Runs a test once on the kernel, once in torch, and once with an accelerator's arithmetic."""
    from stiefel._base import devices
    from stiefel._kernel import library

    if request.param == "accelerator" and device.type != "cpu":
        pytest.skip("torch on this device is that already")
    if request.param != "kernel":
        monkeypatch.setattr(library, "module", None)
        monkeypatch.setattr(devices, "emulated", request.param == "accelerator")
    elif library.module is None or device.type != "cpu":
        pytest.skip("the kernel is not in use")
    return request.param
