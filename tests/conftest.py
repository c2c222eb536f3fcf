"""Define the shared fixtures. Their imports are local, so that the kernel tests need only torch, Triton and pytest."""

import logging
import os
import shutil
from pathlib import Path

import pytest

from forgedeploy import hardware
from forgedeploy.benchmarking.timer import measure_median_ms

if not hardware.list_gpus():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    """Mark each test in `items` as slow if it needs a trained model, a real dataset or a browser."""
    for item in items:
        if {"checkpoint", "casia", "page", "compiled", "full_size"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _isolate_cache(tmp_path_factory):
    os.environ["FORGEDEPLOY_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def _shorten_timing():
    """Minimize the timing rounds: each build would time its backends for seconds, and no test needs stable timings."""
    measure_median_ms.__defaults__ = 3, 0.0


@pytest.fixture
def warnings(caplog, monkeypatch):
    """Return a function that lists the warnings logged so far.

    The logger's handlers are replaced, because a previous CLI invocation may have redirected the log.
    """
    monkeypatch.setattr(logger := logging.getLogger("forgedeploy"), "handlers", [caplog.handler])
    monkeypatch.setattr(logger, "propagate", False)
    return lambda: [record.getMessage() for record in caplog.records if record.levelno == logging.WARNING]


@pytest.fixture(scope="session")
def casia():
    """Return the CASIA v1 directory in `FORGEDEPLOY_CASIA1`, or skip the test."""
    if not (path := os.environ.get("FORGEDEPLOY_CASIA1")):
        pytest.skip("set FORGEDEPLOY_CASIA1 to a copy of CASIA v1")
    return Path(path)


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Return a synthetic dataset of 200 authentic images and 40 forgeries, in the plain layout."""
    from tests.helpers import write_dataset

    return write_dataset(tmp_path_factory.mktemp("dataset"), forged=40, authentic=200)


@pytest.fixture(scope="session")
def checkpoint(dataset, tmp_path_factory):
    """Return the path of a checkpoint that is trained just enough to predict masks and to have a threshold."""
    import forgedeploy

    settings = {"max_steps": 150, "batch_size": 8, "validation": 0.25, "test": 0.0, "synthetic": 0.0, "validations": 1}
    output_directory = tmp_path_factory.mktemp("run")
    return forgedeploy.train(
        "fltnet-small", dataset, output_directory, "small-data", learning_rate=3e-3, device="cpu", **settings
    )


@pytest.fixture(scope="session")
def bundle(checkpoint, dataset, tmp_path_factory):
    """Return the directory of an FP16 bundle built from `checkpoint`. Tests must not modify it."""
    import forgedeploy

    output_directory = tmp_path_factory.mktemp("built") / "bundle"
    forgedeploy.build(checkpoint, "fp16", dataset, output_directory)
    return output_directory


@pytest.fixture
def bundle_copy(bundle, tmp_path):
    """Return a copy of `bundle` that the test may modify."""
    return Path(shutil.copytree(bundle, tmp_path / "bundle"))


@pytest.fixture(scope="session")
def localizer(bundle):
    import forgedeploy

    return forgedeploy.load(bundle)


@pytest.fixture
def image_directory(dataset, tmp_path):
    """Return a directory with four forged images from `dataset`."""
    directory = tmp_path / "photos"
    directory.mkdir()
    for path in sorted((dataset / "images").iterdir())[:4]:
        shutil.copy(path, directory)
    return directory
