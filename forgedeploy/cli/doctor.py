"""Define the `forgedeploy doctor` command."""

import click

import forgedeploy
from forgedeploy.cli import options
from forgedeploy.cli.terminal import Json, format_versions, print_lines, print_result, print_table


@click.command()
@options.as_json
def doctor(as_json: bool) -> None:
    """List the available backends and features, and how to install the others."""
    print_result(forgedeploy.doctor(), as_json, _print_diagnostics)


def _print_diagnostics(diagnostics: Json) -> None:
    gpu_lines = [
        f"GPU {index}: {gpu['name']}, SM {gpu['sm']}: {gpu['tensorrt']}"
        for index, gpu in enumerate(diagnostics["gpus"])
    ]
    print_lines(
        f"CPU: {diagnostics['cpu']}, {diagnostics['cores']} cores",
        *gpu_lines or ["GPU: none"],
        format_versions(diagnostics),
        f"Cache: {diagnostics['cache']}",
    )
    _, *headings = diagnostics["cards"][0]  # The first JSON key is "Cards".
    print_table([["GPUs", *headings], *(list(family.values()) for family in diagnostics["cards"])])
    for title, key in (("Backend", "backends"), ("Feature", "features")):
        print_table(
            [
                [title, "Available", "Reason"],
                *([name, "no" if reason else "yes", reason or ""] for name, reason in diagnostics[key].items()),
            ]
        )
