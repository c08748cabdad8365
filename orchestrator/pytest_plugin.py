"""Devices for tests. A top conftest.py turns it on:

pytest_plugins = ["orchestrator.pytest_plugin"]
"""

import contextlib
import functools
import warnings
from collections.abc import Generator, Iterator

import pytest

from orchestrator.device import Device
from orchestrator.jobs.inside import held_ids, require_held
from orchestrator.jobs.request import parse_ids
from runtime.errors import DeviceLostError, UsageError
from runtime.settings import load_chip

_DRAIN_SECONDS = 2.0
_PLATFORM = pytest.StashKey[str]()
_IDS = pytest.StashKey[list[int]]()
_PASSED = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("ringside")
    group.addoption("--platform", default="a5", help="the chip: a5 (the default), a2a3 or wave64")
    group.addoption(
        "--device", metavar="IDS", help="such as 0, 4-7 or 0,2-4 (default: TASK_DEVICE, else 0)"
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "platforms(*names): skip the test on any other --platform")
    try:
        config.stash[_PLATFORM] = _chip_name(config.getoption("platform"))
        given = config.getoption("device")
        config.stash[_IDS] = (held_ids() or [0]) if given is None else parse_ids(given)
        for device_id in [] if given is None else config.stash[_IDS]:
            require_held(device_id)
    except UsageError as error:
        raise pytest.UsageError(error.message) from None
    except ValueError as error:
        raise pytest.UsageError(f"--device: {error}") from None


@functools.cache
def _chip_name(platform: str) -> str:
    return load_chip(platform).name


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    platform = config.stash[_PLATFORM]
    for item in items:
        if marker := item.get_closest_marker("platforms"):
            # simpler's tests give one list, and call the simulators a5sim and a2a3sim.
            groups = ([each] if isinstance(each, str) else each for each in marker.args)
            try:
                names = [_chip_name(str(name)) for group in groups for name in group]
            except UsageError as error:  # a typing mistake would skip the test for ever
                raise pytest.UsageError(f"{item.nodeid}: {error.message}") from None
            if not names:
                raise pytest.UsageError(f"{item.nodeid}: `platforms` needs a platform's name")
            if platform not in names:
                reason = f"runs on {', '.join(names)}, not {platform}"
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.when == "call":
        item.stash[_PASSED] = report.passed
    return report


class _Lender:
    """Opening a device takes longer than most tests, so one that comes back clean is kept."""

    def __init__(self, platform: str) -> None:
        self._platform = platform
        self._open: dict[int, Device] = {}

    def lend(self, device_id: int, test: pytest.FixtureRequest) -> Device:
        if device_id not in self._open:
            self._open[device_id] = Device(self._platform, id=device_id)
        test.addfinalizer(functools.partial(self._take_back, device_id, test.node))
        return self._open[device_id]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()

    def _take_back(self, device_id: int, test: pytest.Item) -> None:
        __tracebackhide__ = True
        device, clean = self._open.get(device_id), False
        if device is None:  # the test had it from both fixtures
            return
        try:
            # A failed test may have left a kernel spinning, and has its error already.
            with contextlib.suppress(DeviceLostError):
                passed = test.stash.get(_PASSED, False)
                clean = passed and not device.closed and _drains_clean(device)
        finally:
            if not clean:
                self._open.pop(device_id).close()


def _drains_clean(device: Device) -> bool:
    """Whether the device is as good as new. Raises a task's error that the test never saw."""
    __tracebackhide__ = True
    device.submit(None)  # only a device that still works can retire this
    if not device._connection.wait_until(device._connection.state.submitted, _DRAIN_SECONDS):
        busy = "; ".join(device.running()) or "the device does not answer"
        warnings.warn(f"dropped the tasks that the test left running: {busy}", stacklevel=1)
        return False
    device.wait()
    left = device.statistics()
    return not (left.failures or left.scope_depth or left.scope_bytes or left.peers)


@pytest.fixture(scope="session")
def _lender(pytestconfig: pytest.Config) -> Iterator[_Lender]:
    lender = _Lender(pytestconfig.stash[_PLATFORM])
    yield lender
    lender.close()


@pytest.fixture
def device(request: pytest.FixtureRequest, _lender: _Lender) -> Device:
    """A clean device with the first id of --device. pytest-xdist's workers take the ids in turn."""
    ids = request.config.stash[_IDS]
    worker = getattr(request.config, "workerinput", {}).get("workerid", "gw0")
    return _lender.lend(ids[int(worker.removeprefix("gw")) % len(ids)], request)


@pytest.fixture
def devices(request: pytest.FixtureRequest, _lender: _Lender) -> list[Device]:
    """A clean device for each id of --device."""
    return [_lender.lend(device_id, request) for device_id in request.config.stash[_IDS]]
