import functools

import pytest

from tests.native.building import build


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    """`library(name, source, *options)` is the path of `name.so`, built once."""

    @functools.cache
    def library(name, source, *options, cpp=False):
        return build(tmp_path_factory.mktemp(name) / f"{name}.so", source, *options, cpp=cpp)

    return library
