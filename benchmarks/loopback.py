"""A server of our own on loopback, and a client that takes little of the CPU from it."""

import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Reply(NamedTuple):
    status: int
    body: bytes
    times: list[float]  # since the request, of each event


class Server(NamedTuple):
    process: subprocess.Popen[bytes]
    port: int
    log: Path

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def metrics(self) -> dict[str, float]:
        with urllib.request.urlopen(f"{self.url}/metrics") as response:
            found = re.findall(r"^(?:forerun:)?(\w+)\S* (\S+)$", response.read().decode(), re.M)
        return {name: float(value) for name, value in found}

    def wait_until_idle(self, seconds: float = 30) -> bool:
        busy = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
        deadline = time.monotonic() + seconds
        while any(map(self.metrics().get, busy)) and time.monotonic() < deadline:
            time.sleep(0.02)
        return not any(map(self.metrics().get, busy))

    async def post(self, path: str, body: object, patience: float | None = None) -> Reply | None:
        """None if it has left, after `patience` seconds."""
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        began, received, times = time.perf_counter(), b"", []
        reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
        head = f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(data)}\r\n\r\n".encode() + data)
        try:
            async with asyncio.timeout(patience):
                while piece := await reader.read(1 << 16):
                    received += piece
                    times += [time.perf_counter() - began] * piece.count(b"data: {")
        except TimeoutError:
            return None
        finally:
            writer.close()
        return Reply(int(received.split()[1]), received.partition(b"\r\n\r\n")[2], times)


@contextmanager
def serving(model: object, *flags: object, launcher: Sequence[str] = ()) -> Iterator[Server]:
    with tempfile.NamedTemporaryFile() as log:
        command = [sys.executable, "-m", "forerun", "serve", *map(str, (model, "--port=0", *flags))]
        process = subprocess.Popen(
            [*launcher, *command], stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
        try:
            while not (found := re.search(rb":(\d+)/v1\n", Path(log.name).read_bytes())):
                if process.poll() is not None:
                    raise RuntimeError(Path(log.name).read_text())
                time.sleep(0.05)
            yield Server(process, int(found[1]), Path(log.name))
        finally:
            process.kill()
            process.wait()
