"""Run the commands in docs/tutorial.md, and compare or regenerate the output blocks that follow them.

`python -m tests.docs.tutorial` regenerates the output blocks. A `text` block holds the stdout of the block before it.
Its opening fence accepts two options: `last=N` keeps only the last N lines, and `tolerance=X` lets each fraction differ
by X, for results that depend on the CPU's arithmetic. Integers are always compared exactly.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

TUTORIAL_PATH = Path(__file__).parents[2] / "docs" / "tutorial.md"
_CODE_BLOCK = re.compile(r"(?ms)^```(?P<language>\w+)(?P<options>[^\n]*)\n(?P<content>.*?)^```$")
_FRACTION = re.compile(r"(\d+(?:\.\d+)?%|\d+\.\d+)")
_MACHINE_SPECIFIC = re.compile(r"(?<= on )[\w-]+ \((?:fp|bf|int)\d+\)|\b[\d.]+ (?:ms|s|(?:photos|images)/s)\b")
"""Matches the backend that this machine selected, and timings."""


class OutputBlock(NamedTuple):
    """An output block's character range in the page, its documented and actual text, and its tolerance."""

    span: tuple[int, int]
    expected: str
    actual: str
    tolerance: float


def run_command(command, working_directory):
    """Run `command` with this interpreter's scripts on PATH, assert that it succeeds, and return its stdout."""
    search_path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    process = subprocess.run(
        command, cwd=working_directory, env=os.environ | {"PATH": search_path}, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return process.stdout


def run_page(page, working_directory) -> Iterator[OutputBlock]:
    """Run the `sh` and `python` blocks of the Markdown text `page` in order, and yield each of its output blocks."""
    stdout = ""
    for block in _CODE_BLOCK.finditer(page):
        if block["language"] != "text":
            interpreter = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}[block["language"]]
            stdout = run_command([*interpreter, block["content"]], working_directory)
            continue
        options = dict(option.split("=") for option in block["options"].split())
        lines = "\n".join(line.rstrip() for line in stdout.splitlines()).strip("\n").splitlines()
        actual = "".join(f"{line}\n" for line in lines[-int(options.pop("last", 0)) :])
        yield OutputBlock(block.span("content"), block["content"], actual, float(options.pop("tolerance", 0)))
        assert not options, f"Unknown code block options: {options}"


def is_same_output(expected, actual, tolerance):
    """Return whether `expected` and `actual` are equal, except for machine-specific text and for `tolerance`."""
    (expected_text, expected_values), (actual_text, actual_values) = map(_split_fractions, (expected, actual))
    return expected_text == actual_text and all(
        abs(first - second) <= tolerance + 1e-9 for first, second in zip(expected_values, actual_values, strict=True)
    )


def _split_fractions(output):
    """Return the text between the decimals and percentages in `output`, and their values as fractions."""
    parts = _FRACTION.split(_MACHINE_SPECIFIC.sub("<machine>", output))
    return parts[::2], [float(part.rstrip("%")) / (100 if part.endswith("%") else 1) for part in parts[1::2]]


def regenerate_page(path):
    """Replace each output block in the Markdown file at `path` with the actual output."""
    page = path.read_text()
    with tempfile.TemporaryDirectory() as working_directory:
        blocks = list(run_page(page, working_directory))
    for block in reversed(blocks):
        page = page[: block.span[0]] + block.actual + page[block.span[1] :]
    path.write_text(page)


if __name__ == "__main__":
    regenerate_page(TUTORIAL_PATH)
