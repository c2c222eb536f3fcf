"""Load-test the server with 16 clients on loopback. One upload in ten is corrupt.

python -m benchmarks.server BUNDLE --photos DIR [--requests 5000]
"""

import argparse
import http.client
import itertools
import json
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import forgedeploy
from benchmarks.targets import Targets
from forgedeploy.images.discovery import find_images_recursive

CLIENT_COUNT, IMAGE_COUNT, ROUND_COUNT = 16, 48, 5
_MULTIPART_HEADER = b'--part\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'


class Client(threading.local):
    """This HTTP client keeps one connection per thread. It uses `http.client`, since it shares the server's cores."""

    def __init__(self, port: int) -> None:
        self._connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        self._last_request_time = 0.0

    def send_request(self, path: str, upload: bytes | None = None) -> tuple[int, bytes]:
        """POST `upload` to `path`, or GET `path` if there is none, and return the status code and the body."""
        if time.monotonic() - self._last_request_time > 2:  # The server drops idle connections.
            self._connection.close()
        body = upload and _MULTIPART_HEADER + upload + b"\r\n--part--\r\n"
        self._connection.request(
            "POST" if upload else "GET", path, body, {"Content-Type": "multipart/form-data; boundary=part"}
        )
        response = self._connection.getresponse()
        self._last_request_time = time.monotonic()
        return response.status, response.read()


@contextmanager
def start_server(bundle: str) -> Iterator[tuple[int, Client]]:
    """Serve `bundle` on loopback, and yield the server's process ID and a client."""
    command = [sys.executable, "-m", "forgedeploy", "serve", bundle, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as server:
        try:
            port = next(int(match[1]) for line in server.stderr if (match := re.search(r"1:(\d+) with", line)))
            yield server.pid, Client(port)
        finally:
            server.terminate()


def measure_server_memory(bundle: str, image_paths: list[Path]) -> float:
    """Return the peak memory in GB of a server for `bundle`, after `image_paths` were uploaded concurrently."""
    with start_server(bundle) as (pid, client), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        if set(
            pool.map(lambda path: client.send_request("/v1/locate?mask=true", path.read_bytes())[0], image_paths)
        ) != {200}:
            sys.exit("The server responded to an upload with a status other than 200.")
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--photos", type=Path, required=True)
    parser.add_argument("--requests", type=int, default=5000)
    arguments, targets = parser.parse_args(), Targets()
    uploads = [path.read_bytes() for path in itertools.islice(find_images_recursive(arguments.photos), IMAGE_COUNT)]
    localizer = forgedeploy.load(arguments.bundle)
    scores = [result.score for result in localizer.locate_many(uploads)]
    with start_server(arguments.bundle) as (_, client), ThreadPoolExecutor(CLIENT_COUNT) as pool:

        def check_response(request_index: int) -> bool:
            index = request_index % len(uploads)
            if request_index % 10 == 9:
                return client.send_request("/v1/locate", uploads[index][: 10 + request_index % 2000])[0] == 400
            status, body = client.send_request("/v1/locate", uploads[index])
            return status == 200 and abs(json.loads(body)["score"] - scores[index]) < 1e-3

        requests_per_round, incorrect_count, resident_bytes, server_rate, library_rate = (
            arguments.requests // ROUND_COUNT,
            0,
            [],
            0.0,
            0.0,
        )
        for _ in range(ROUND_COUNT):
            start_time = time.perf_counter()
            incorrect_count += requests_per_round - sum(pool.map(check_response, range(requests_per_round)))
            server_rate += (
                (requests_per_round - requests_per_round // 10) / (time.perf_counter() - start_time) / ROUND_COUNT
            )
            resident_bytes.append(
                float(re.search(rb"\nprocess_resident_memory_bytes (\S+)", client.send_request("/metrics")[1])[1])
            )
            start_time = time.perf_counter()
            sample = itertools.islice(itertools.cycle(uploads), max(IMAGE_COUNT, requests_per_round // 5))
            library_rate += (
                len([result.summarize() for result in localizer.locate_many(sample)])
                / (time.perf_counter() - start_time)
                / ROUND_COUNT
            )
    targets.check_minimum(
        f"{server_rate:.1f} images per second, as a fraction of the library's {library_rate:.1f}",
        server_rate / library_rate,
        0.8,
    )
    targets.check_maximum(f"incorrect responses in {ROUND_COUNT * requests_per_round} requests", incorrect_count, 0)
    targets.check_maximum(
        f"memory at the end, {resident_bytes[-1] / 1e9:.2f} GB, over that after a fifth",
        resident_bytes[-1] / resident_bytes[0],
        1.1,
    )
    targets.exit()


if __name__ == "__main__":
    main()
