"""A proxy on loopback that makes every round trip longer, the one that opens a connection too."""

import queue
import socket
import threading
import time
from contextlib import suppress


def in_background(work, *arguments) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()


def carry(source: socket.socket, destination: socket.socket, seconds: float) -> None:
    on_the_way: queue.Queue[tuple[float, bytes]] = queue.Queue(256)

    def deliver() -> None:
        with suppress(OSError):
            while (piece := on_the_way.get())[1]:
                time.sleep(max(0, piece[0] - time.monotonic()))
                destination.sendall(piece[1])
            destination.shutdown(socket.SHUT_WR)

    in_background(deliver)
    with suppress(OSError):
        while data := source.recv(1 << 20):
            on_the_way.put((time.monotonic() + seconds, data))
    on_the_way.put((0, b""))


def proxy(url: str, round_trip: float) -> str:
    """Returns the proxy's URL. It lasts as long as this process."""
    listener = socket.create_server(("127.0.0.1", 0))

    def join(near: socket.socket) -> None:
        time.sleep(round_trip)
        far = socket.create_connection(("127.0.0.1", int(url.rsplit(":")[-1])))
        for source, destination in ((near, far), (far, near)):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            in_background(carry, source, destination, round_trip / 2)

    def accept() -> None:
        while True:
            in_background(join, listener.accept()[0])

    in_background(accept)
    return f"http://127.0.0.1:{listener.getsockname()[1]}"
