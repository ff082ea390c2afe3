"""These tests need the files that `make dist` builds, in the folder that HOPKERN_DIST names."""

import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def dist():
    if "HOPKERN_DIST" not in os.environ:
        pytest.skip("run `make test-dist`")
    return Path(os.environ["HOPKERN_DIST"]).resolve()


@pytest.fixture(scope="session")
def wheel(dist):
    (path,) = dist.glob("hopkern-*.whl")
    return path


@pytest.fixture(scope="session")
def sdist(dist):
    (path,) = dist.glob("hopkern-*.tar.gz")
    return path
