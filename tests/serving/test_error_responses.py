"""Test the responses to invalid requests and to a faulty server environment."""

import tempfile
from contextlib import contextmanager

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import forgedeploy
from forgedeploy.errors import UsageError
from forgedeploy.images import render
from forgedeploy.serving.app import create_app
from forgedeploy.serving.middleware import ServerConfig
from tests.helpers import ROOT, make_image

JPEG_BYTES = render.encode_jpeg(make_image())
ONE_FILE = [("image", ("a.jpg", JPEG_BYTES))]


@pytest.fixture(scope="module")
def create_client():
    @contextmanager
    def open_client(**config_options):
        with TestClient(create_app(localizer, ServerConfig(**config_options)), base_url="http://127.0.0.1") as client:
            yield client

    with forgedeploy.load(ROOT / "tests/formats/2/bundle", "onnxruntime") as localizer:
        yield open_client


@pytest.mark.parametrize(
    ("path", "request_options", "expected"),
    [
        ("locate-many", {"files": ONE_FILE * 101}, "more than 100 files"),
        ("locate-many", {"files": [("image", ("a", b""))] * 1001}, "more than 100 files"),
        ("locate-many", {"data": {"image": ["A" * 1000] * 50}}, "must be a file"),
        ("locate", {"data": {"image": "A" * 100_000}}, "must be a file"),
        ("locate", {"json": {"image": "A" * 100_000}}, "must be a file"),
        ("locate", {"files": {"photo": JPEG_BYTES}}, "must be a file"),
        ("locate", {"files": ONE_FILE, "data": {"x" * 3000: "1"}}, "only the `image` field, got `xxx"),
        ("locate", {"files": ONE_FILE, "params": {"page": 0}}, "`page` is invalid. Input should be greater"),
        ("locate", {"files": ONE_FILE, "params": {"mask": "y" * 5000}}, "got 'yyy"),
        ("locate", {"files": ONE_FILE, "params": {f"p{index}": 1 for index in range(500)}}, "`p0` is not a parameter"),
    ],
)
def test_validation_error_is_short_and_names_cause(create_client, path, request_options, expected):
    with create_client() as client:
        response = client.post(f"/v1/{path}", **request_options)
    assert response.status_code == 422 and len(response.content) < 1000
    assert expected in response.json()["detail"][0]["msg"]
    assert all(item.keys() == {"type", "loc", "msg"} for item in response.json()["detail"])


def test_full_temporary_directory_returns_503_and_fails_readiness(create_client, monkeypatch):
    large_upload = {"image": JPEG_BYTES + bytes(2 << 20)}
    with create_client() as client:
        with monkeypatch.context() as patch:
            patch.setattr(tempfile, "TemporaryFile", lambda **_: open("/dev/full", "w+b"))  # noqa: SIM115
            for response in (client.get("/readyz"), client.post("/v1/locate", files=large_upload)):
                assert response.status_code == 503 and "temporary directory is full" in response.json()["detail"]
            assert client.get("/healthz").status_code == 200
        assert client.get("/readyz").status_code == client.post("/v1/locate", files=large_upload).status_code == 200


@pytest.mark.parametrize("api_key", ["sesame\n", "\ufeffsesame\r\n", " sesame\t"])
def test_api_key_from_file_is_accepted(create_client, api_key):
    with create_client(api_key=api_key) as client:
        assert client.get("/v1/model", headers={"Authorization": "Bearer sesame"}).status_code == 200
        assert client.get("/v1/model").status_code == 401


@pytest.mark.parametrize("api_key", ["\n", "first\nsecond\n", "caf\udce9"])
def test_api_key_that_cannot_be_sent_is_rejected(api_key):
    with pytest.raises(UsageError, match="blank or contains a control character"):
        ServerConfig(api_key=api_key)


def test_counters_are_exported_before_first_request(create_client):
    with create_client() as client:
        families = {
            family.name: family.samples for family in text_string_to_metric_families(client.get("/metrics").text)
        }
        documented_statuses = client.get("/openapi.json").json()["paths"]["/v1/locate"]["post"]["responses"]
    assert {sample.labels["status"] for sample in families["forgedeploy_requests"]} == {*documented_statuses, "500"}
    assert {sample.labels["forged"] for sample in families["forgedeploy_verdicts"]} == {"true", "false", "none"}
    assert families["forgedeploy_request_seconds"][0].labels == {"le": "0.001"}


def test_operation_ids_match_first_release(create_client):
    with create_client() as client:
        paths = client.get("/openapi.json").json()["paths"]
    assert {path: operation["operationId"] for path in paths for operation in paths[path].values()} == {
        "/v1/locate": "locate_v1_locate_post",
        "/v1/locate-many": "locate_many_v1_locate_many_post",
        "/v1/model": "model_v1_model_get",
        "/healthz": "health_healthz_get",
        "/readyz": "ready_readyz_get",
        "/metrics": "prometheus_metrics_get",
    }
