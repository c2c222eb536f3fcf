"""The output directory of a training run: its settings, checkpoints and resume state."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from forgedeploy.data.formats.manifests import encode_manifest
from forgedeploy.data.splits import Split
from forgedeploy.errors import ArtefactError, TrainingError, UsageError
from forgedeploy.metadata import BEST_CHECKPOINT_NAME
from forgedeploy.training.recipe import Recipe
from forgedeploy.utils.files import encode_json, parse_json
from forgedeploy.utils.output_directory import lock_output_directory

_SETTINGS_FILENAME, _STATE_FILENAME, _INITIAL_CHECKPOINT_FILENAME = "run.json", "resume.state", "pruned.safetensors"


@dataclass
class TrainerState:
    """The total step count, the number of completed steps and the best validation score of a run."""

    steps: int
    step: int = 0
    best: float = -1.0


def make_save_error(path: Path, error: Exception) -> TrainingError:
    """Return the exception to raise when writing `path` fails with `error`."""
    return TrainingError(
        f"{path} could not be written ({error}). Previously saved files are intact. "
        "Free disk space, and continue with --resume."
    )


class RunDirectory:
    """The files of one run. All processes read the directory, and only the one that holds the lock writes to it."""

    def __init__(self, directory: Path, command: str = "train") -> None:
        self.path, self.best_checkpoint_path, self._command = directory, directory / BEST_CHECKPOINT_NAME, command
        self.initial_checkpoint_path = directory / _INITIAL_CHECKPOINT_FILENAME
        """The pruned student that `compress` distills into. It is saved because no recipe can reproduce it."""
        self._settings: dict[str, Any] = {}

    @contextmanager
    def lock(self, resume: bool) -> Iterator[None]:
        """Lock the directory for writing. Raise `UsageError` if it contains a run and `resume` is False."""
        with lock_output_directory(self.path, self._command) as self._output_directory:
            if self._output_directory.list_owned_files() and not resume:
                raise UsageError(
                    f"{self.path} already contains a run. Continue it with --resume, or choose another --out."
                )
            yield

    def read_settings(self) -> dict[str, Any] | None:
        """Return the settings in run.json, or None for a new run. Raise `ArtefactError` if the file is unusable."""
        if not (path := self.path / _SETTINGS_FILENAME).exists():
            if self.best_checkpoint_path.exists() or (self.path / _STATE_FILENAME).exists():
                raise self._make_resume_error(f"{path} is missing")
            return None
        try:
            return dict(parse_json(path.read_bytes()))
        except (ValueError, TypeError):
            raise self._make_resume_error(f"{path} is corrupt") from None

    def check_same_settings(self, settings: dict[str, Any]) -> None:
        """Raise `UsageError` if `settings` differ from run.json, where a missing recipe key has its default value."""
        if (saved_settings := self.read_settings()) is None:
            return
        saved_values = asdict(Recipe()) | saved_settings
        if changed_keys := [
            key for key, value in json.loads(json.dumps(settings)).items() if saved_values.get(key) != value
        ]:
            raise UsageError(
                f"{self.path} was started with a different {', '.join(changed_keys)}. Repeat its command with "
                "--resume (run.json has the settings), or choose another --out."
            )
        self._settings = saved_settings

    def is_finished(self) -> bool:
        return bool(self._settings.get("finished")) and self.best_checkpoint_path.exists()

    def _make_resume_error(self, reason: str) -> ArtefactError:
        init_hint = f" with --init {self.best_checkpoint_path}" * self.best_checkpoint_path.exists()
        return ArtefactError(f"{reason}, so this run cannot be resumed. Start a new run in another --out{init_hint}.")

    def begin(self, settings: dict[str, Any], split: Split) -> None:
        """Write `settings` to run.json, and a manifest for each non-empty subset of `split`."""
        self._output_directory.require_writable([BEST_CHECKPOINT_NAME, _STATE_FILENAME, _INITIAL_CHECKPOINT_FILENAME])
        self._settings = settings
        self._output_directory.write(_SETTINGS_FILENAME, encode_json(settings))
        for name, samples in split._asdict().items():
            if samples and self._output_directory.is_writable(f"{name}.csv"):
                self._output_directory.write(f"{name}.csv", encode_manifest(self.path / f"{name}.csv", samples))

    def end(self) -> None:
        """Mark the run as finished in run.json."""
        self._output_directory.write(_SETTINGS_FILENAME, encode_json(self._settings | {"finished": True}))

    @property
    def can_resume(self) -> bool:
        return (self.path / _STATE_FILENAME).exists()

    @contextmanager
    def _write_atomically(self, name: str) -> Iterator[Path]:
        try:
            with self._output_directory.write_atomically(name, mutable=name == _STATE_FILENAME) as temporary_path:
                yield temporary_path
        except (OSError, SafetensorError) as error:
            raise make_save_error(self.path / name, error) from None

    def save(self, trainer_state: TrainerState, state: dict[str, Tensor]) -> None:
        """Write `trainer_state` and the tensors in `state` to resume.state."""
        with self._write_atomically(_STATE_FILENAME) as temporary_path:
            save_file(state, temporary_path, {"position": json.dumps(asdict(trainer_state))})

    def save_best(self, checkpoint: bytes) -> None:
        with self._write_atomically(BEST_CHECKPOINT_NAME) as temporary_path:
            temporary_path.write_bytes(checkpoint)

    def save_initial_checkpoint(self, checkpoint: bytes) -> None:
        with self._write_atomically(_INITIAL_CHECKPOINT_FILENAME) as temporary_path:
            temporary_path.write_bytes(checkpoint)

    def load(self) -> tuple[TrainerState, dict[str, Tensor]] | None:
        """Return the trainer state and tensors in resume.state, or None for a new run."""
        if not self.can_resume:
            if self.best_checkpoint_path.exists():  # A restart would overwrite the best checkpoint.
                raise self._make_resume_error(f"{self.path / _STATE_FILENAME} is missing")
            return None
        try:
            with safe_open(self.path / _STATE_FILENAME, "pt") as file:
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                return TrainerState(**parse_json(file.metadata()["position"])), state
        except (SafetensorError, ValueError, LookupError, TypeError) as error:
            raise self._make_resume_error(f"{self.path / _STATE_FILENAME} is corrupt ({error})") from None
