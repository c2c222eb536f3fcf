"""This module maintains the journal and the output images in the output directory of `locate`.

A row is written after its files, so its presence implies that they are complete.
"""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

from forgedeploy.batch.tasks import OUTPUT_SUFFIXES, PREVIEW_KIND, Task, TaskResult
from forgedeploy.images.discovery import OUTPUT_MARKER
from forgedeploy.metadata import DecisionThreshold
from forgedeploy.utils.concurrency import map_ordered
from forgedeploy.utils.files import escape_filename, hash_file, hash_json, parse_json
from forgedeploy.utils.output_directory import OutputDirectory
from forgedeploy.utils.progress import log

JOURNAL_NAME, REPORT_NAME, CSV_NAME = "results.jsonl", "report.html", "results.csv"
_BACKUP_NAME = "results.previous.jsonl"
_MAX_NAME_BYTES = 200
_REQUIRED_FIELDS = {"path", "page", "repeat", "model", "sha256", "error"}

Row = dict[str, Any]
_FileKey = tuple[str, int, str]
"""The path, the repeat count and the model identity."""
_PageKey = tuple[int | None, bool]
"""The page number, and whether the row is an error."""


def read_rows(directory: Path) -> Iterator[Row]:
    """Yield the journal rows in `directory`, skipping any truncated line left by a killed process."""
    with suppress(FileNotFoundError), (directory / JOURNAL_NAME).open("rb") as file:
        for line in file:
            with suppress(ValueError):
                if isinstance(row := parse_json(line), dict) and row.keys() >= _REQUIRED_FIELDS:
                    yield row


class ResultJournal:
    """The journal has a row per page and model. An error row is added to a previous result and never replaces it."""

    def __init__(self, directory: OutputDirectory, model_identity: str, decision_threshold: DecisionThreshold) -> None:
        self._directory, self._model_identity, self._decision_threshold = directory, model_identity, decision_threshold
        self._rows: dict[_FileKey, dict[_PageKey, Row]] = defaultdict(dict)
        for row in read_rows(directory.path):
            self._pop_superseded_rows(row)
            self._store_row(row)
        self._used_stems = {stem.casefold() for row in self.iter_rows() for stem in _list_stems(row)}
        self._task_names: dict[tuple[str, int], str] = {}
        self._current_page_keys: dict[_FileKey, list[_PageKey]] = defaultdict(list)
        self.reused_count = 0

    def iter_rows(self) -> Iterator[Row]:
        """Return an iterator of the rows of all runs."""
        return (row for rows in self._rows.values() for row in rows.values())

    def _store_row(self, row: Row) -> None:
        self._rows[_get_file_key(row)][_get_page_key(row)] = row

    def _pop_superseded_rows(self, row: Row) -> list[Row]:
        """Remove and return the results for any page of the file of `row` that came from other content."""
        rows = self._rows[_get_file_key(row)]
        keys = [key for key, other in rows.items() if not other["error"] and other["sha256"] != row["sha256"]]
        return [] if row["error"] else [rows.pop(key) for key in keys]

    def resume(self, tasks: Sequence[Task], outputs: Collection[str]) -> list[Task]:
        """Return `tasks`, each with the pages that have a result with all of `outputs` as its `completed_pages`."""
        self._task_names = {task.key: task.name for task in tasks}
        for task in tasks:
            rows = self._rows[*task.key, self._model_identity]
            for key in [key for key, row in rows.items() if row["error"]]:
                del rows[key]
        if (path := self._directory.path / JOURNAL_NAME).exists() and not self._directory.has_digest(JOURNAL_NAME):
            self._directory.write(_BACKUP_NAME, path.read_bytes())
            log.warning("%s has no recorded digest and may have been edited. Keeping it as %s.", path, _BACKUP_NAME)
        self._rewrite_journal()
        (self._directory.path / OUTPUT_MARKER).touch()

        def is_reusable(row: Row) -> bool:
            return (
                # A row without `page_count` was hashed after inference, so its digest may be that of other content.
                "page_count" in row
                # The overlay depends on the classification.
                and row["forged"] == self._decision_threshold.classify(row["score"])
                and all(kind in row for kind in outputs)
                and all(self._is_image_intact(row, kind) for kind in OUTPUT_SUFFIXES if kind in row)
            )

        def add_completed_pages(task: Task) -> Task:
            if not (rows := list(filter(is_reusable, self._rows[*task.key, self._model_identity].values()))):
                return task
            return task._replace(completed_sha256=rows[0]["sha256"], completed_pages=[row["page"] for row in rows])

        recorded_tasks = [task for task in tasks if self._rows[*task.key, self._model_identity]]
        resumed_tasks = {task.key: task for task in map_ordered(add_completed_pages, recorded_tasks)}
        return [resumed_tasks.get(task.key, task) for task in tasks]

    def _is_image_intact(self, row: Row, kind: str) -> bool:
        """Return whether the output image `kind` of `row` exists, and has the digest that `row` records for it."""
        path = self._directory.path / row[kind]
        with suppress(OSError):
            return path.is_file() and hash_file(path) == row.get(f"{kind}_sha256")
        return False

    def add_results(self, task_results: Iterable[TaskResult]) -> Generator[Row]:
        """Write the output images and the row of each of `task_results`, and yield the row of each file's first page.

        Errors are logged.
        """
        with self._directory.append_json_lines(JOURNAL_NAME) as append_row:
            for task_result in task_results:
                row = task_result.row
                self._current_page_keys[_get_file_key(row)].append(_get_page_key(row))
                if task_result.is_reused:
                    self.reused_count += 1
                else:
                    self._add_result(task_result, append_row)
                if row["error"] and not row["passed_over"]:
                    log.error("%s", row["error"])
                if row["page"] in (None, 1):
                    yield row

    def _add_result(self, task_result: TaskResult, append_row: Callable[[Row], None]) -> None:
        row, stale_names = dict(task_result.row), []
        for superseded_row in self._pop_superseded_rows(row):
            stale_names += [superseded_row[kind] for kind in OUTPUT_SUFFIXES if kind in superseded_row]
            self._used_stems -= {stem.casefold() for stem in _list_stems(superseded_row)}
        previous_row = self._rows[_get_file_key(row)].get(_get_page_key(row), {})
        for kind in (kind for kind in OUTPUT_SUFFIXES if kind in previous_row):
            if kind in ("overlay", PREVIEW_KIND) and previous_row["forged"] != row["forged"]:
                stale_names.append(previous_row[kind])
            elif self._is_image_intact(previous_row, kind):
                row |= {key: previous_row[key] for key in (kind, f"{kind}_sha256")}
        if stale_names:
            append_row(row)  # After a kill, no row may name a file that has come to hold another image.
        for name in stale_names:
            self._directory.remove(name)
        if missing_kinds := [kind for kind in task_result.output_images if kind not in row]:
            stem = self._reserve_stem(row, next(iter(_list_stems(previous_row)), None), missing_kinds)
            for kind in missing_kinds:
                content = task_result.output_images[kind]
                row[kind], row[f"{kind}_sha256"] = stem + OUTPUT_SUFFIXES[kind], hashlib.sha256(content).hexdigest()
                self._directory.write(row[kind], content, durable=False, digest=row[f"{kind}_sha256"])
        self._store_row(row)
        append_row(row)

    def _reserve_stem(self, row: Row, previous_stem: str | None, kinds: Sequence[str]) -> str:
        """Reserve and return a file name stem for the output `kinds` of `row`.

        The stem is `previous_stem` or the image's name with its extension. A hash is appended if that is in use
        (case-insensitively) or too long.
        """
        page_suffix = f".page{row['page']}" if row["page"] else ""
        name = PurePosixPath(self._task_names[row["path"], row["repeat"]] + page_suffix)
        stem, attempt = previous_stem or str(name), 0
        while (
            (stem != previous_stem and stem.casefold() in self._used_stems)
            or len(os.fsencode(PurePosixPath(stem).name)) > _MAX_NAME_BYTES + 20 * bool(attempt or previous_stem)
            or not all(self._directory.is_writable(stem + OUTPUT_SUFFIXES[kind]) for kind in kinds)
        ):
            attempt += 1
            hash_suffix = hash_json([_get_file_key(row), row["page"], attempt])[:12]
            stem = str(name.with_name(f"{name.name[: _MAX_NAME_BYTES // 4]}~{hash_suffix}"))
        self._used_stems.add(stem.casefold())
        return stem

    def finish(self, tasks: Sequence[Task]) -> list[Row]:
        """Return this run's rows, in the order of `tasks`, and move them to the end of the journal."""
        current_rows = []
        threshold_fields = {"threshold": self._decision_threshold.threshold, "verdict": str(self._decision_threshold)}
        for task in tasks:
            file_key = (*task.key, self._model_identity)
            rows = self._rows[file_key]
            for key in sorted(self._current_page_keys[file_key], key=lambda key: key[0] or 0):
                rows[key] = row = rows[key] | {"name": escape_filename(task.name), "columns": task.columns}
                if not row["error"]:
                    row |= threshold_fields
                current_rows.append(row)
        self._rewrite_journal(current_rows)
        return current_rows

    def _rewrite_journal(self, last_rows: Sequence[Row] = ()) -> None:
        last_row_ids = set(map(id, last_rows))
        rows = [*(row for row in self.iter_rows() if id(row) not in last_row_ids), *last_rows]
        self._directory.write(JOURNAL_NAME, (json.dumps(row).encode() + b"\n" for row in rows))


def _get_file_key(row: Row) -> _FileKey:
    return row["path"], row["repeat"], row["model"]


def _get_page_key(row: Row) -> _PageKey:
    return row["page"], bool(row["error"])


def _list_stems(row: Row) -> list[str]:
    """Return the file name stem of each output image of `row`."""
    return [row[kind].removesuffix(suffix) for kind, suffix in OUTPUT_SUFFIXES.items() if kind in row]
