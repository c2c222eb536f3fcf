import asyncio
import base64
import io
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import httpx
import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image

import forgedeploy
from forgedeploy.errors import UsageError
from forgedeploy.images import render
from forgedeploy.serving.app import create_app
from forgedeploy.serving.middleware import ServerConfig
from tests.helpers import make_image, run_cli

JPEG_BYTES = render.encode_jpeg(make_image())


def post_image(url, content=JPEG_BYTES, **options):
    return httpx.post(f"{url}/v1/locate", files={"image": ("a.jpg", content)}, trust_env=False, timeout=30, **options)


def get_url(url, **options):
    return httpx.get(url, trust_env=False, **options)


def test_locate_response_matches_localizer(url, localizer, image_directory):
    response, result = (
        post_image(url, (image_directory / "f0.jpg").read_bytes(), params={"mask": True}).json(),
        localizer.locate(image_directory / "f0.jpg"),
    )
    assert (response["score"], response["forged"]) == (pytest.approx(result.score, abs=1e-5), result.forged)
    assert response["regions"] == result.summarize()["regions"] != []
    assert np.array_equal(np.asarray(Image.open(io.BytesIO(base64.b64decode(response["mask"])))) > 0, result.mask)
    assert "mask" not in post_image(url).json()


def test_concurrent_requests_receive_matching_responses(url, localizer):
    uploads = [
        b"junk" if index % 7 == 0 else render.encode_jpeg(make_image(index, 40 + index, 64)) for index in range(64)
    ]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda upload: post_image(url, upload), uploads))
    for upload, response in zip(uploads, responses, strict=True):
        assert response.status_code == (400 if upload == b"junk" else 200)
        assert upload == b"junk" or response.json()["score"] == pytest.approx(localizer.locate(upload).score, abs=0.01)
    assert 'forgedeploy_requests_total{status="400"}' in get_url(f"{url}/metrics").text


def test_invalid_requests_are_rejected(url):
    def generate_chunks():
        yield b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
        yield bytes(1_100_000)

    endpoint, form_headers = f"{url}/v1/locate", {"content-type": "multipart/form-data; boundary=b"}
    assert post_image(url, bytes(1_100_000)).status_code == 413
    assert httpx.post(endpoint, content=generate_chunks(), headers=form_headers, trust_env=False).status_code == 413
    assert httpx.post(endpoint, content=b"junk", headers=form_headers, trust_env=False).status_code in (400, 422)
    assert httpx.post(endpoint, data={"image": f"{url}/healthz"}, trust_env=False).status_code == 422
    assert httpx.post(endpoint, files=[("image", ("a", JPEG_BYTES))] * 2, trust_env=False).status_code == 400
    assert post_image(url, headers={"host": "rebound.example"}).status_code == 403
    assert (
        get_url(f"{url}/healthz").json()["status"] == "ok"
        and "/v1/locate" in get_url(f"{url}/openapi.json").json()["paths"]
    )


def test_non_loopback_host_requires_api_key(tmp_path):
    for host in ("0.0.0.0", "::"):
        result = run_cli("serve", tmp_path / "absent", "--host", host)
        assert result.exit_code == 2 and "API key" in result.stderr
    with pytest.raises(UsageError, match="API key"):
        forgedeploy.serve(tmp_path / "absent", host="")


def test_api_key_is_enforced_and_shutdown_is_graceful(start_server):
    auth_headers = {"Authorization": "Bearer sesame"}
    with start_server("--api-key", "sesame") as (process, url):
        assert [
            post_image(url, headers=headers).status_code for headers in ({}, {"X-API-Key": "wrong"}, auth_headers)
        ] == [401, 401, 200]
        assert (get_url(f"{url}/metrics").status_code, get_url(f"{url}/healthz").status_code) == (401, 200)
        request = httpx.Request("POST", url, files={"image": ("a", JPEG_BYTES)}, headers=auth_headers)
        request_head = (
            "POST /v1/locate HTTP/1.1\r\n"
            + "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
            + "\r\n"
        )
        with socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30) as slow_connection:
            slow_connection.sendall(request_head.encode() + request.read()[:100])
            assert any("in_flight 1.0" in get_url(f"{url}/metrics", headers=auth_headers).text for _ in range(200))
            process.send_signal(signal.SIGTERM)
            time.sleep(0.5)
            slow_connection.sendall(request.read()[100:])
            assert slow_connection.recv(100).startswith(b"HTTP/1.1 200")
        assert process.wait(30) in (0, -signal.SIGTERM)


@pytest.mark.parametrize(
    "run", [lambda inputs: np.full(inputs.shape[:3], np.nan), lambda inputs: 1 / 0], ids=["NaN", "raises"]
)
def test_backend_failure_returns_503(bundle, monkeypatch, run):
    localizer = forgedeploy.load(bundle)
    with TestClient(create_app(localizer), base_url="http://127.0.0.1") as client:
        with monkeypatch.context() as patch:
            patch.setattr(localizer.backend, "_submit", lambda inputs: lambda: run(inputs))
            assert (
                client.post("/v1/locate", files={"image": JPEG_BYTES}).status_code
                == client.get("/healthz").status_code
                == 503
            )
        assert client.get("/healthz").status_code == 200
        assert 'requests_total{status="503"} 1.0' in client.get("/metrics").text


def test_full_queue_returns_429(localizer, monkeypatch):
    entered, release = threading.Event(), threading.Event()
    monkeypatch.setattr(
        localizer.backend,
        "_submit",
        lambda inputs, run=localizer.backend._submit: (entered.set(), release.wait(30), run(inputs))[2],
    )
    app = create_app(localizer, ServerConfig(queue=1))
    with TestClient(app, base_url="http://127.0.0.1") as client, ThreadPoolExecutor(1) as pool:
        first_future = pool.submit(client.post, "/v1/locate", files={"image": JPEG_BYTES})
        assert entered.wait(30)
        rejected = client.post("/v1/locate", files={"image": JPEG_BYTES})
        assert (client.get("/readyz").status_code, client.get("/healthz").status_code) == (503, 200)
        release.set()
        assert (rejected.status_code, rejected.headers["retry-after"], first_future.result().status_code) == (
            429,
            "1",
            200,
        )
        assert client.post("/v1/locate", files={"image": JPEG_BYTES}).status_code == 200


def test_stalled_upload_returns_408(localizer, monkeypatch):
    async def generate_stalled_body():
        yield b'--b\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
        await asyncio.sleep(30)

    async def send_upload():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(localizer))) as client:
            form_headers = {"content-type": "multipart/form-data; boundary=b"}
            return await client.post(
                "http://127.0.0.1/v1/locate", content=generate_stalled_body(), headers=form_headers
            )

    monkeypatch.setattr("forgedeploy.serving.middleware.READ_TIMEOUT_SECONDS", 0.05)
    assert asyncio.run(send_upload()).status_code == 408


def test_multi_page_file_requires_page_parameter(url, localizer):
    Image.fromarray(make_image(1)).save(
        file := io.BytesIO(), "TIFF", save_all=True, append_images=[Image.fromarray(make_image(2))]
    )
    assert "has 2 pages" in post_image(url, file.getvalue()).json()["detail"]
    second_page = post_image(url, file.getvalue(), params={"page": 2}).json()
    assert second_page["score"] == pytest.approx(localizer.locate(make_image(2)).score, abs=1e-3)


PARTIAL_REQUEST = b"POST /v1/locate HTTP/1.1\r\nHost: 127.0.0.1\r\n"
PARTIAL_REQUEST += b"Content-Type: multipart/form-data; boundary=b\r\nContent-Length: 9999\r\n\r\n--b"


@pytest.mark.parametrize("payload", [b"", PARTIAL_REQUEST], ids=["idle", "stalled uploads"])
def test_inactive_connections_do_not_block_requests(start_server, payload):
    """The connection count, 768, is three times the server's limit on open files."""
    with start_server(max_open_files=256) as (process, url), ExitStack() as connections:
        for _ in range(768):
            connections.enter_context(socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=30)).sendall(
                payload
            )
        assert post_image(url).status_code == get_url(f"{url}/healthz").status_code == 200
        process.send_signal(signal.SIGTERM)
        assert process.wait(20) in (0, -signal.SIGTERM) and process.stderr.read() == ""
