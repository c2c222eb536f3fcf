"""A synchronous writer for TensorBoard event files.

`SummaryWriter` writes from a background thread, where a full disk raises an exception that the caller cannot catch.
"""

import io
import time
from pathlib import Path
from typing import Any

import numpy as np
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

from forgedeploy.training.run_directory import make_save_error


class TensorBoardWriter:
    """Appends events to a new event file, and raises `TrainingError` if a write fails."""

    def __init__(self, directory: Path, first_step: int) -> None:
        """Create the event file in `directory`, hiding previous events from `first_step` on: those steps rerun."""
        self._path = directory / f"events.out.tfevents.{time.time_ns()}"
        self._write_event(0, file_version="brain.Event:2")
        self._write_event(first_step, session_log=SessionLog(status=SessionLog.START))

    def add_scalars(self, step: int, prefix: str, values: dict[str, float]) -> None:
        """Log each of `values` at `step` under the tag `prefix/name`."""
        for name, value in values.items():
            self._write_event(step, summary=summary.scalar(f"{prefix}/{name}", value))

    def add_image(self, step: int, name: str, image: np.ndarray) -> None:
        """Log the [height, width, channels] `image` at `step` under the tag `name`."""
        self._write_event(step, summary=summary.image(name, image, dataformats="HWC"))

    def _write_event(self, step: int, **event_fields: Any) -> None:
        RecordWriter(record := io.BytesIO()).write(
            Event(wall_time=time.time(), step=step, **event_fields).SerializeToString()
        )
        try:
            self._path.parent.mkdir(exist_ok=True)
            with self._path.open("ab") as file:
                file.write(record.getvalue())
        except OSError as error:
            raise make_save_error(self._path, error) from None
