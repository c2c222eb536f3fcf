"""The command line only parses arguments and prints results. Heavy modules are imported when a command runs."""

import logging
import sys
from typing import Any

import click

import forgedeploy
from forgedeploy.cli import (
    bench,
    build,
    calibrate,
    compress,
    data_check,
    demo,
    doctor,
    export,
    import_weights,
    inspect,
    locate,
    serve,
    synth,
    train,
    verify,
)
from forgedeploy.cli.eval import evaluate
from forgedeploy.cli.options import reject_empty_strings
from forgedeploy.cli.terminal import escape_terminal_text
from forgedeploy.errors import ForgedeployError, UsageError


class _StderrHandler(logging.Handler):
    """This handler looks up `sys.stderr` for each record, because a running progress bar replaces the stream."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_terminal_text(self.format(record)), file=sys.stderr, flush=True)


class _MainGroup(click.Group):
    """This group configures logging and converts expected exceptions to an error message and an exit code."""

    def invoke(self, ctx: click.Context) -> Any:
        logger = logging.getLogger("forgedeploy")
        logger.handlers, logger.propagate = [_StderrHandler()], False
        logger.setLevel(logging.INFO)
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except ForgedeployError as error:
            message, exit_code = str(error), 2 if isinstance(error, UsageError) else 1
        except ModuleNotFoundError as error:
            message, exit_code = (
                f"This command needs {error.name}, which is not installed. `forgedeploy doctor` shows the remedy.",
                1,
            )
        except OSError as error:
            message, exit_code = f"{error}. Check the path, its permissions and the free disk space.", 1
        except MemoryError:
            message, exit_code = "Out of memory. Raise the memory limit, or use smaller images or batches.", 1
        logger.error("Error: %s", message)
        ctx.exit(exit_code)


@click.group(cls=_MainGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(forgedeploy.__version__, prog_name="forgedeploy")
def main() -> None:
    """Localize the forged regions of photos.

    Start with `forgedeploy locate starter PHOTOS`. With your own dataset, run train, build, then locate.
    """


for _command in (
    demo.demo,
    train.train,
    build.build,
    locate.locate,
    calibrate.calibrate,
    compress.compress,
    evaluate,
    verify.verify,
    bench.bench,
    serve.serve,
    export.export,
    import_weights.import_weights,
    inspect.inspect,
    synth.synth,
    data_check.data_group,
    doctor.doctor,
):
    main.add_command(_command)
reject_empty_strings(main)
