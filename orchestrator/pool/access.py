"""Who may reach a pool. It runs its clients' code, so every address is closed by default.

A local socket is open to its owner alone. Any TCP address, loopback included, needs CURVE keys.
"""

import os

from orchestrator.pool.protocol import Path, pool_error

LOCAL = "local"
TLS_FILE = "dask.pem"
_MAKE_KEYS = "python -m orchestrator pool --make-keys"


def endpoint(address: str) -> str:
    """`local`, `ipc://PATH` or `tcp://HOST:PORT`, as one of the last two with a full path."""
    if address == LOCAL:
        from orchestrator.jobs.folder import StateFolder

        return f"ipc://{StateFolder().join(f'pool-{os.geteuid()}.sock')}"
    scheme, _, place = address.partition("://")
    if scheme == "ipc" and place:
        return f"ipc://{os.path.abspath(place)}"
    if scheme == "tcp" and place:
        return address
    raise pool_error(f"{address!r} is not an address: use {LOCAL}, ipc://PATH or tcp://HOST:PORT")


def socket_path(address: str) -> str | None:
    """The file behind an endpoint, or None for TCP."""
    return address.removeprefix("ipc://") if address.startswith("ipc://") else None


def keys_folder(chosen: Path | None) -> str:
    if chosen := chosen or os.environ.get("RINGSIDE_KEYS"):
        return os.fspath(chosen)
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    return os.path.join(config, "ringside", "keys")


def key_file(keys: Path | None, name: str) -> str:
    path = os.path.join(keys_folder(keys), name)
    if not os.path.isfile(path):
        raise pool_error(
            f"a network address needs keys, and {path} is missing. Make them with "
            f"`{_MAKE_KEYS}`, or copy them from the pool's host."
        )
    return path


def public_key(keys: Path | None, role: str) -> bytes:
    return _load(key_file(keys, f"{role}.key"))[0]


def admitted_keys(keys: Path | None) -> list[bytes]:
    names = (name for name in os.listdir(keys_folder(keys)) if name.endswith(".key"))
    # A hidden file is no key: macOS puts a `._client.key` beside each file that it copies.
    return [_load(key_file(keys, name))[0] for name in names if not name.startswith(".")]


def key_pair(keys: Path | None, role: str) -> tuple[bytes, bytes]:
    path = key_file(keys, f"{role}.key_secret")
    public, secret = _load(path)
    if secret is None:
        raise pool_error(f"{path} holds no secret key")
    return public, secret


def make_keys(keys: Path | None) -> list[str]:
    """Make the keys that are missing, and name them. A key in use is never replaced."""
    import importlib.util

    from zmq.auth import create_certificates

    folder = keys_folder(keys)
    made: list[str] = []
    previous = os.umask(0o077)
    try:
        os.makedirs(folder, exist_ok=True)
        present = os.listdir(folder)
        for role in ("server", "client"):
            if not {f"{role}.key", f"{role}.key_secret"} & set(present):
                made += create_certificates(folder, role)
        if TLS_FILE not in present and importlib.util.find_spec("distributed"):
            from distributed import Security

            fresh = Security.temporary()
            made.append(os.path.join(folder, TLS_FILE))
            with open(made[-1], "x", encoding="ascii") as file:
                file.write(fresh.tls_client_key + fresh.tls_client_cert)
    finally:
        os.umask(previous)
    return made


def _load(path: str) -> tuple[bytes, bytes | None]:
    from zmq.auth import load_certificate

    try:
        pair = load_certificate(path)
    except (OSError, ValueError, IndexError) as error:
        raise pool_error(f"cannot read the key in {path}: {error}") from None
    if any(key is not None and len(key) != 40 for key in pair):
        raise pool_error(f"the key in {path} is damaged")
    return pair
