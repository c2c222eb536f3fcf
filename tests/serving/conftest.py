import os
import re
import subprocess
from contextlib import contextmanager

import pytest

from tests.helpers import COMMAND


@pytest.fixture(scope="session")
def start_server(bundle):
    @contextmanager
    def run_server(*options, max_open_files=None, environment=None, stdout=subprocess.DEVNULL):
        ulimit_prefix = ["sh", "-c", f'ulimit -n {max_open_files} && exec "$@"', "sh"] if max_open_files else []
        default_variables = {"FORGEDEPLOY_MODEL": str(bundle), "FORGEDEPLOY_PORT": "0"}
        with subprocess.Popen(
            [*ulimit_prefix, *COMMAND, "serve", *options],
            env=os.environ | default_variables | (environment or {}),
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        ) as process:
            try:
                yield process, next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line)))
            finally:
                process.kill()

    return run_server


@pytest.fixture(scope="module")
def url(start_server):
    with start_server("--max-upload-mb", "1") as (_, server_url):
        yield server_url
