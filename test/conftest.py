import os
from pathlib import Path

import pytest
from support import drivers


def pytest_configure(config):
    """Gives the suite a cache of driver binaries that is not the user's, and that lasts between runs."""
    os.environ["TEXELC_CACHE_DIR"] = str(Path(config.rootpath, ".pytest_cache", "texelc"))


@pytest.fixture(scope="session")
def device():
    """The default `cl.Device`. `TEXELC_DEVICE` moves the suite to another."""
    return drivers.default()


@pytest.fixture(scope="session", params=list(drivers.PLATFORMS))
def each_device(request):
    """The `cl.Device` of each CPU driver in turn."""
    return drivers.find(request.param)
