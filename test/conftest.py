import os
from pathlib import Path

import pytest
from support import drivers

from texelc.runtime.build import build_processes


def pytest_configure(config):
    """Gives the suite a cache of driver binaries that is not the user's, and that lasts between runs."""
    os.environ["TEXELC_CACHE_DIR"] = str(Path(config.rootpath, ".pytest_cache", "texelc"))
    if "PYTEST_XDIST_WORKER" in os.environ:  # The workers keep the cores busy.
        build_processes.MAX_CHILDREN = 0


@pytest.fixture(autouse=True)
def without_plan_cache(request, monkeypatch):
    """Makes tests exercise the compiler, and keeps the faults that some plant out of the cache."""
    if "plan_cache" not in request.fixturenames:
        monkeypatch.setattr("texelc._compile.cached", lambda source, start, *_: start(source))


@pytest.fixture
def plan_cache(tmp_path, monkeypatch):
    """The folder of an empty cache of plans."""
    monkeypatch.setenv("TEXELC_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "plans"


@pytest.fixture(scope="session")
def device():
    """The default `cl.Device`. `TEXELC_DEVICE` moves the suite to another."""
    return drivers.default()


@pytest.fixture(scope="session", params=list(drivers.PLATFORMS))
def each_device(request):
    """The `cl.Device` of each CPU driver in turn."""
    return drivers.find(request.param)


@pytest.fixture
def layers_apart(monkeypatch):
    """Keeps a kernel for each layer, for a test that looks at the tensors between them."""
    for name in "MARGIN", "MARGIN_FOR_MEMORY":
        monkeypatch.setattr(f"texelc.compiler.passes.regions.fuse_layers.{name}", 0)
