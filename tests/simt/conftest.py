import pytest

from orchestrator import Device


@pytest.fixture(scope="module", params=["a5", "wave64"])
def chip(request):
    """A device for each warp size."""
    with Device(request.param) as dev:
        yield dev
