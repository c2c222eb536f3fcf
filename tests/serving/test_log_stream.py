"""Test that the server's logs never block it."""

import fcntl
import os
import signal
import subprocess

import httpx
import pytest

from forgedeploy.serving import log_stream
from forgedeploy.serving.log_stream import LogStream

LINES = [f"{index:0999}\n" for index in range(300)]
"""Several times the capacity of a pipe."""


@pytest.fixture
def pipe(monkeypatch):
    monkeypatch.setattr(log_stream, "DRAIN_TIMEOUT_SECONDS", 30)
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor) as reader, open(write_descriptor, "w") as writer:
        yield reader, writer


@pytest.mark.parametrize("is_blocking", [True, False])
def test_late_reader_receives_every_line(pipe, warnings, is_blocking):
    reader, writer = pipe
    os.set_blocking(writer.fileno(), is_blocking)
    (stream := LogStream(writer)).writelines(LINES)
    assert [reader.readline() for _ in LINES] == LINES
    stream.drain()
    assert not warnings()


def test_lines_beyond_buffer_limit_are_dropped_and_counted(pipe, warnings, monkeypatch):
    reader, writer = pipe
    monkeypatch.setattr(log_stream, "MAX_BUFFER_BYTES", 10_000)
    (stream := LogStream(writer)).writelines(LINES)
    with subprocess.Popen(["wc", "-l"], stdin=reader, stdout=subprocess.PIPE) as line_counter:
        stream.drain()
        writer.close()
        dropped_count = len(LINES) - int(line_counter.stdout.read())
    first_warning, last_warning = warnings()
    assert "buffer is full" in first_warning and last_warning.startswith(f"{dropped_count} log lines")


def test_closed_pipe_is_reported_once(pipe, warnings):
    reader, writer = pipe
    reader.close()
    (stream := LogStream(writer)).writelines(LINES)
    stream.drain()
    first_warning, last_warning = warnings()
    assert "Broken pipe" in first_warning and last_warning.startswith("300 log lines")


def test_server_responds_and_stops_while_output_is_unread(start_server):
    with start_server(stdout=subprocess.PIPE) as (process, url), httpx.Client(trust_env=False, timeout=30) as client:
        for stream in (process.stdout, process.stderr):
            fcntl.fcntl(stream, fcntl.F_SETPIPE_SZ, 4096)
        form_headers = {"content-type": "multipart/form-data; boundary=b"}
        for _ in range(150):  # Each logs a line on stdout, and the form parser's warning on stderr.
            assert client.post(f"{url}/v1/locate", content=b"junk", headers=form_headers).status_code == 400
        process.terminate()
        assert process.wait(30) == -signal.SIGTERM
        assert len(process.stderr.read()) > 3900  # The pipe was full.
