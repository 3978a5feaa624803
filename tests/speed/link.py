"""A network link on loopback: a proxy with a set rate and delay, which counts the bytes that it carries."""

import asyncio
import math
import socket
import threading
import time

# Rates are in bytes a second.
MBIT = 1e6 / 8
PACKET = 1460
# Connections take turns, each sending for at most this many seconds.
TURN = 0.004
# A connection asks for its next turn this many seconds early, so that a late timer wastes none of the rate.
EARLY = 0.01


async def sleep_until(moment: float) -> None:
    await asyncio.sleep(moment - time.monotonic())


class Direction:
    """One direction of a link, which all its connections share."""

    def __init__(self, rate: float | None, delay: float) -> None:
        self.rate, self.delay = rate, delay
        self.piece_size = max(PACKET, int(rate * TURN)) if rate else 1 << 20
        self.pieces_in_flight = math.ceil((delay + EARLY) / TURN) + 8 if rate else 256
        self.bytes, self.busy_until = 0, 0.0

    async def send(self, source: socket.socket, in_flight: asyncio.Queue[tuple[float, bytes]]) -> None:
        """Queues each piece with the time of its arrival. An empty piece is the end."""
        while True:
            piece = await asyncio.get_running_loop().sock_recv(source, self.piece_size)
            start = max(time.monotonic(), self.busy_until)
            self.busy_until = start + (len(piece) / self.rate if self.rate else 0)
            self.bytes += len(piece)
            await in_flight.put((self.busy_until + self.delay, piece))
            if not piece:
                return
            await sleep_until(start - EARLY)

    async def carry(self, source: socket.socket, destination: socket.socket) -> None:
        in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(self.pieces_in_flight)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.send(source, in_flight))
            while True:
                arrival, piece = await in_flight.get()
                await sleep_until(arrival)
                if not piece:
                    return destination.shutdown(socket.SHUT_WR)
                await asyncio.get_running_loop().sock_sendall(destination, piece)


class Link:
    """Inside a `with` block, `url` leads to `far_url`. Opening a connection takes a round trip too."""

    def __init__(self, far_url: str, rate: float | None = None, round_trip: float = 0) -> None:
        self.far_port, self.round_trip = int(far_url.rsplit(":")[-1]), round_trip
        self.up, self.down = Direction(rate, round_trip / 2), Direction(rate, round_trip / 2)

    def __enter__(self) -> "Link":
        self.listener = self.new_socket()
        self.listener.bind(("127.0.0.1", 0))
        self.listener.listen(socket.SOMAXCONN)
        self.url = f"http://127.0.0.1:{self.listener.getsockname()[1]}"
        self.loop = asyncio.new_event_loop()
        self.serving = self.loop.create_task(self.serve())
        self.thread = threading.Thread(target=self.loop.run_until_complete, args=[asyncio.wait([self.serving])])
        self.thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.loop.call_soon_threadsafe(self.serving.cancel)
        self.thread.join()
        self.loop.close()
        self.listener.close()

    def new_socket(self) -> socket.socket:
        """Accepted sockets inherit these options from the listener."""
        new = socket.socket()
        new.setblocking(False)
        new.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.up.rate:
            # Linux sizes a sender's buffer by the packet. With loopback's 64 KiB, megabytes would seem sent at once.
            new.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, PACKET)
            for buffer in (socket.SO_RCVBUF, socket.SO_SNDBUF):
                new.setsockopt(socket.SOL_SOCKET, buffer, 4 * self.up.piece_size)
        return new

    async def serve(self) -> None:
        async with asyncio.TaskGroup() as connections:
            while True:
                near, _ = await self.loop.sock_accept(self.listener)
                connections.create_task(self.join(near))

    async def join(self, near: socket.socket) -> None:
        """An error on either side ends both directions, so a closed connection stops using the rate."""
        with near, self.new_socket() as far:
            try:
                await asyncio.sleep(self.round_trip)
                await self.loop.sock_connect(far, ("127.0.0.1", self.far_port))
                async with asyncio.TaskGroup() as directions:
                    directions.create_task(self.up.carry(near, far))
                    directions.create_task(self.down.carry(far, near))
            except* OSError:
                pass
