"""Define the `forgedeploy serve` command."""

from typing import Any

import click

import forgedeploy
from forgedeploy.cli import options


@click.command()
@click.argument("model", envvar="FORGEDEPLOY_MODEL")
@click.option("--host", default="127.0.0.1", help="Any address but loopback needs an API key.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 selects any free port.")
@click.option("--api-key", help="Prefer the environment variable: other users can read a command line.")
@click.option("--max-upload-mb", type=click.IntRange(1), default=64, help="Larger uploads get 413.")
@click.option(
    "--queue", type=click.IntRange(1), default=64, help="Requests waiting or running before the server answers 429."
)
@options.backend
@options.device
def serve(**settings: Any) -> None:
    """Serve a model over HTTP, with a web page at /.

    MODEL may also be given as FORGEDEPLOY_MODEL. Each request is logged on stdout, as a line of JSON.
    """
    forgedeploy.serve(**settings)


for _option in serve.params:
    if isinstance(_option, click.Option):
        _option.envvar, _option.show_envvar = f"FORGEDEPLOY_{str(_option.name).upper()}", True
