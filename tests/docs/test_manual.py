"""Test that the documentation is consistent with the code."""

import ast
import re
import shlex
import tomllib

import click

from forgedeploy.cli import main
from forgedeploy.cli.reference import render_reference
from forgedeploy.training.recipe import Recipe, list_builtin_recipes
from tests.helpers import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_command_reference_is_up_to_date():
    assert (ROOT / "docs" / "commands.md").read_text() == render_reference()


def test_links_and_anchors_resolve():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            assert (target_path := page.parent / target if target else page).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"(?m)^#+ (.*)", target_path.read_text())
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, (page.name, anchor)


def test_troubleshooting_quotes_occur_in_source():
    trees = (ast.parse(path.read_text()) for path in (ROOT / "forgedeploy").rglob("*.py"))
    string_constants = " ".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    )
    quotes = re.findall(r"(?m)^\| `([^`]+)` \|", (ROOT / "docs" / "troubleshooting.md").read_text())
    assert len(quotes) > 20 and [quote for quote in quotes if quote not in string_constants] == []


def test_documented_commands_parse():
    lines = [
        line
        for page in PAGES
        for block in re.findall(r"(?ms)^```.*?^```$", page.read_text())
        for line in re.findall(r"(?m)^(?:\.venv/bin/)?forgedeploy (.+)$", block)
    ]
    assert len(lines) > 15
    for line in lines:
        command, arguments = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.commands[arguments.pop(0)]
        parameters = command.make_context("forgedeploy", arguments).params
        if parameters.get("recipe") and not re.search(r"\.toml|[$A-Z]", parameters["recipe"]):
            assert parameters["recipe"] in list_builtin_recipes(parameters["model"])


def test_every_recipe_and_key_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert [
        name
        for name in (*vars(Recipe()), *list_builtin_recipes("dfst-unet"), *list_builtin_recipes("fltnet"))
        if f"`{name}`" not in text
    ] == []


def test_requirements_files_match_pyproject():
    serve_requirements = (ROOT / "requirements-serve.txt").read_text().splitlines()[1:]
    assert (
        serve_requirements
        == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["serve"]
    )
    edge_requirements = [
        line for line in (ROOT / "requirements-edge.txt").read_text().splitlines() if not line.startswith("#")
    ]
    assert (
        edge_requirements
        == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"][: len(edge_requirements)]
    )
