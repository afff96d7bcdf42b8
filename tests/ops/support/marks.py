"""Decorators for tests."""

from __future__ import annotations

import pytest


def each(name, table):
    """Parametrises the argument `name` over a dict, whose keys become the tests' ids."""
    return pytest.mark.parametrize(name, table.values(), ids=table.keys())


def huge(test):
    return pytest.mark.huge(pytest.mark.xdist_group("huge")(test))


# In place of the `cuda` fixture, for a test whose other fixtures need `device`.
ON_CUDA = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
