"""The state folder, which is all that jobs have in common.

    devices/N     the lock of device N; while it is held, it names the job
    queue/T-ID    a beacon for each waiting job, in order of arrival
    jobs/ID/      a job's public record, its private log, and its named pipes
    pool          the devices that `--device auto` hands out, if set
    maintenance   present while no job may start

An environment is never written here: it stays in the memory of the job's supervisor.
"""

import contextlib
import os
import stat
from collections.abc import Iterator

from orchestrator.jobs.request import Request, format_ids, parse_ids
from orchestrator.statuses import FAILED, NOT_STARTED, Refusal


class StateFolder:
    def __init__(self) -> None:
        chosen = os.environ.get("TASK_SUBMIT_DIR")
        # Not TMPDIR, which varies between one user's shells and CI runs: they must share locks.
        self.path = os.path.abspath(chosen or f"/tmp/ringside-{os.geteuid()}")
        os.makedirs(self.path, 0o700, exist_ok=True)
        status = os.stat(self.path) if chosen else os.lstat(self.path)
        if not chosen and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
            raise Refusal(f"{self.path} is not your private folder; set TASK_SUBMIT_DIR to another")
        self._owner = status.st_uid
        self._mode = stat.S_IMODE(status.st_mode)
        for name in ("devices", "queue", "jobs"):
            if not os.path.isdir(self.join(name)):
                # Sticky, so that nobody can remove or replace what another user put there.
                with _no_umask(), contextlib.suppress(FileExistsError):
                    os.mkdir(self.join(name), self._mode | stat.S_ISVTX)

    def join(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def open_lock(self, device: int) -> int:
        """A descriptor of the device's lock, a file that every user of the folder may write."""
        path, flags = self.join("devices", str(device)), os.O_RDWR | os.O_NOFOLLOW
        # Exclusive, as Linux may refuse a plain O_CREAT on another user's file in a sticky folder.
        with _no_umask(), contextlib.suppress(FileExistsError):
            return os.open(path, flags | os.O_CREAT | os.O_EXCL, self._mode & 0o666)
        return os.open(path, flags)

    def chosen_pool(self) -> list[int] | None:
        try:
            with open(self.join("pool"), encoding="utf-8-sig") as file:
                return parse_ids(file.read())
        except FileNotFoundError:
            return None
        except ValueError as error:
            raise Refusal(f"{self.join('pool')}: {error}; run --devices reset") from None

    def choose_pool(self, ids: list[int] | None) -> None:
        self._set("pool", None if ids is None else format_ids(ids))

    def in_maintenance(self) -> bool:
        return os.path.exists(self.join("maintenance"))

    def set_maintenance(self, on: bool) -> None:
        self._set("maintenance", "" if on else None)

    def candidates(self, request: Request) -> list[int]:
        """The devices that would do for the request, which is refused if they are too few."""
        devices = request.candidates(self.chosen_pool())
        if len(devices) < request.number:
            raise Refusal(
                f"--device-num {request.number} is more than the pool can give this job: "
                f"it has {len(devices)} ({format_ids(devices) or 'none'})"
            )
        return devices

    def admit(self, request: Request) -> None:
        self.candidates(request)
        if self.in_maintenance():
            raise Refusal("no job is accepted until `task-submit --maintenance off`", NOT_STARTED)

    def _set(self, name: str, text: str | None) -> None:
        if os.geteuid() not in (0, self._owner):
            raise Refusal(f"only the owner of {self.path} may change its {name}", FAILED)
        if text is None:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.join(name))
        else:
            publish(self.join(name), text)


def publish(path: str, text: str) -> None:
    """Write a file that every user of the folder can read, and none sees half-written."""
    draft = f"{path}.{os.urandom(4).hex()}"
    with open(draft, "x", encoding="utf-8") as file:
        os.fchmod(file.fileno(), 0o644)
        file.write(text)
    os.replace(draft, path)


@contextlib.contextmanager
def _no_umask() -> Iterator[None]:
    """A shared file is born with its mode; `chmod` would leave a moment of refusing others."""
    previous = os.umask(0)
    try:
        yield
    finally:
        os.umask(previous)
