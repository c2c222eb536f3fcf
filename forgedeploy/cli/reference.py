"""Generate the command reference from the help texts: python -m forgedeploy.cli.reference > docs/commands.md"""

from collections.abc import Iterator

import click

from forgedeploy.cli import main

_HEADER = """# Command reference

This page is generated from the commands' help texts by `python -m forgedeploy.cli.reference`.

Every command exits with 0 on success, with 1 when a check or some input failed, and with 2 on a usage error.
With `--json`, a command prints its result as JSON on stdout. Progress and errors always go to stderr.
"""


def _iter_sections(context: click.Context) -> Iterator[str]:
    if isinstance(context.command, click.Group):
        for name, command in context.command.commands.items():
            yield from _iter_sections(click.Context(command, context, name))
    else:
        yield f"## {context.command_path}\n\n```text\n{context.get_help()}\n```\n"


def render_reference() -> str:
    """Return the Markdown text of docs/commands.md."""
    root_context = click.Context(main, info_name="forgedeploy", terminal_width=110, **main.context_settings)
    return "\n".join([_HEADER, *_iter_sections(root_context)])


if __name__ == "__main__":
    print(render_reference(), end="")
