"""Run the command-line interface as `python -m forgedeploy`."""

from forgedeploy.cli import main

main(prog_name="forgedeploy")
