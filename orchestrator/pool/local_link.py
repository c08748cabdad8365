"""A client's end of a Unix socket. It sends its request, and shuts its side to say so."""

import _socket as socket  # all that is needed here; the wrapper would add 2 ms to a job of 45
import os
import select

from orchestrator.pool import protocol
from orchestrator.pool.protocol import Message, pool_error


class LocalLink:
    connected = True

    def __init__(self, path: str, request: bytes) -> None:
        self._address = f"ipc://{path}"
        self._unsent = memoryview(request)
        self._messages = protocol.unpacker()
        try:
            if os.stat(path).st_uid != os.geteuid():
                raise pool_error(f"{path} is another user's, so it cannot be your pool")
            self._socket = _connected_to(path)
        except (FileNotFoundError, ConnectionRefusedError):
            raise protocol.unreachable(self._address) from None
        except OSError as error:
            raise pool_error(f"cannot connect to {self._address}: {error}") from None

    def receive(self) -> Message | None:
        try:
            while self._unsent:
                self._unsent = self._unsent[self._socket.send(self._unsent, socket.MSG_NOSIGNAL) :]
                if not self._unsent:
                    self._socket.shutdown(socket.SHUT_WR)
            while (message := next(self._messages, None)) is None:
                if not (data := self._socket.recv(protocol.PIECE_BYTES)):
                    raise protocol.lost(self._address)
                self._messages.feed(data)
        except BlockingIOError:
            return None
        except ConnectionError:
            raise protocol.lost(self._address) from None
        except ValueError as error:
            raise protocol.senseless(error) from None
        return message

    def awaited(self) -> dict[int, int]:
        return {self._socket.fileno(): select.POLLOUT if self._unsent else select.POLLIN}

    def close(self) -> None:
        self._socket.close()


def _connected_to(path: str) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)  # a Unix socket still connects at once, or fails
        connection.connect(path)
    except BaseException:
        connection.close()
        raise
    return connection
