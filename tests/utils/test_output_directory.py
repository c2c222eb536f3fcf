"""These tests verify that a command replaces or deletes only files that it wrote."""

import io
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from PIL import Image, PngImagePlugin

import forgedeploy
from forgedeploy.errors import UsageError
from forgedeploy.utils.output_directory import get_producer_tag, lock_output_directory, write_file
from tests.helpers import COMMAND, ROOT, make_image, read_directory, run_cli, save_image, write_dataset

# Each entry holds a command line and the file names that it writes. {out} is the output directory.
COMMANDS = {
    "build": ("build {checkpoint} --gate-photos 2 --batch 1,1,1 --out {out}", "manifest.json model.onnx golden.npz"),
    "locate": (
        "locate {bundle} {data}/images --csv --out {out}",
        "report.html results.csv results.jsonl f0.jpg.mask.png",
    ),
    "eval": ("eval {bundle} --data {data} --out {out}", "evaluation.csv evaluation.json evaluation.html"),
    "synth": ("synth {data}/authentic --count 2 --out {out}", "manifest.csv authentic/000000.jpg"),
    "train": (
        "train --model fltnet-small --data {data} --max-steps 1 --batch-size 2 --resume --out {out}",
        "best.safetensors run.json train.csv resume.state",
    ),
    "triton": ("export {bundle} --triton-repository {out}", "fltnet-small/config.pbtxt"),
    "export": ("export {checkpoint} --out {out}/m.onnx", "m.onnx"),
    "bench": ("bench {bundle} --seconds 0.02 --batch-sizes 1 --out {out}/b.json --plot {out}/b.png", "b.json b.png"),
    "calibrate": ("calibrate {bundle} --data {unseen} --false-alarm-rate 0.7 --out {out}", "manifest.json seen.npz"),
    "calibrate a checkpoint": ("calibrate {checkpoint} --data {unseen} --false-alarm-rate 0.7 --out {out}/c", "c"),
    "compress": (
        "compress {checkpoint} --data {data} --minutes 0.001 --resume --out {out}",
        "best.safetensors pruned.safetensors",
    ),
    "import": ("import {data}/w.pth --model fltnet-small --out {out}/c", "c"),
    "data check": ("data check {data} --sheet {out}/photo.jpg", "photo.jpg"),
}
# Training rewrites this large file often, so no digest is recorded for it.
MUTABLE_FILES = {"resume.state"}


@pytest.fixture(scope="module")
def small_data(tmp_path_factory):
    directory = write_dataset(tmp_path_factory.mktemp("small"), 4, 3, size=64)
    torch.save(forgedeploy.models.create("fltnet-small").state_dict(), directory / "w.pth")
    return directory


@pytest.mark.parametrize("command", COMMANDS)
def test_command_preserves_user_files(command, checkpoint, bundle, small_data, tmp_path):
    command_template, names = COMMANDS[command][0], COMMANDS[command][1].split()
    rng = random.Random(command)

    def run_command(output_directory):
        return run_cli(
            *command_template.format(
                checkpoint=checkpoint,
                bundle=bundle,
                data=small_data,
                unseen=small_data / "authentic",
                out=output_directory,
            ).split()
        )

    assert (
        run_command(tmp_path / "previous").exit_code == 0 and set(names) <= read_directory(tmp_path / "previous").keys()
    )
    for index, name in enumerate([*names, *names, "notes.txt", "notes.txt"]):
        output_directory, has_previous_output = tmp_path / str(index), index >= len(names) and index != 2 * len(names)
        if has_previous_output:
            if name in MUTABLE_FILES:
                continue
            shutil.copytree(tmp_path / "previous", output_directory)
        user_files = {
            file_name: rng.randbytes(300)
            for file_name in (name, *rng.sample(["a.jpg", "sub/b.png", ".hidden"], rng.randrange(3)))
        }
        for file_name, content in user_files.items():
            (output_directory / file_name).parent.mkdir(parents=True, exist_ok=True)
            (output_directory / file_name).write_bytes(content)
        output_directory.chmod(0o700)
        cli_result = run_command(output_directory)
        assert (
            user_files.items() <= read_directory(output_directory).items()
            and output_directory.stat().st_mode & 0o777 == 0o700
        ), (
            name,
            cli_result.output,
        )
        assert cli_result.exit_code == 0 or "Error: " in cli_result.stderr


def encode_tagged_png(tag):
    (png_info := PngImagePlugin.PngInfo()).add_text("Software", tag)
    Image.fromarray(make_image()).save(file := io.BytesIO(), "PNG", pnginfo=png_info)
    return file.getvalue()


@pytest.mark.parametrize(
    "encode", [encode_tagged_png, lambda tag: bytes(100_000) + tag.encode() + b"end"], ids=["PNG", "tag at the end"]
)
def test_standalone_file_is_replaced_only_while_unmodified(tmp_path, encode):
    content = encode(get_producer_tag("bench"))
    write_file(tmp_path / "first", "bench", content)
    write_file(path := Path(shutil.copy(tmp_path / "first", tmp_path / "copy")), "bench", content)
    written = path.read_bytes()
    for edited in (written + b"\n", written[:-1] + b"!", written[:20] + b"!" + written[21:]):
        path.write_bytes(edited)
        with pytest.raises(UsageError, match="has been changed since `bench` wrote it"):
            write_file(path, "bench", content)
        assert read_directory(tmp_path) == {"first": written, "copy": edited}


def test_png_with_embedded_digest_has_valid_checksums(tmp_path):
    write_file(tmp_path / "a.png", "bench", encode_tagged_png(get_producer_tag("bench")))
    with Image.open(tmp_path / "a.png") as image:
        image.verify()
        assert image.info["Software"] != get_producer_tag("bench")


KILLED_WRITE_SCRIPT = """
import os, pathlib, sys
from forgedeploy.utils.output_directory import get_producer_tag, write_file
if sys.argv[2] == "False":
    del os.O_TMPFILE
os.fsync = lambda _: os.kill(os.getpid(), 9)
write_file(pathlib.Path(sys.argv[1]), "import", get_producer_tag("import").encode())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
@pytest.mark.parametrize("has_unnamed_files", [True, False])
def test_killed_write_leaves_no_partial_file(tmp_path, has_unnamed_files):
    command = [sys.executable, "-c", KILLED_WRITE_SCRIPT, tmp_path / "model", str(has_unnamed_files)]
    assert subprocess.run(command, cwd=ROOT).returncode == -signal.SIGKILL
    assert len(os.listdir(tmp_path)) == (0 if has_unnamed_files else 1)
    write_file(tmp_path / "model", "import", get_producer_tag("import").encode())
    assert os.listdir(tmp_path) == ["model"]


@pytest.mark.parametrize(
    ("modify", "is_writable"),
    [
        (lambda content: content, True),
        (lambda content: content[:-4], True),
        (lambda content: content + b'{"row": 2}\n', True),
        (lambda content: content.replace(b"1", b"7"), False),
        (lambda content: content.partition(b"\n")[2], False),
        (lambda content: content + b"checked by Ann", False),
    ],
    ids=["unchanged", "cut line", "cut shadow copy", "edited row", "deleted row", "appended note"],
)
def test_edit_after_killed_append_is_detected(tmp_path, modify, is_writable):
    with lock_output_directory(tmp_path / "running", "locate") as directory:
        directory.write("rows", b'{"row": 0}\n')
        with directory.append_json_lines("rows") as append_line:
            append_line({"row": 1})
            shutil.copytree(tmp_path / "running", tmp_path / "killed")
    (path := tmp_path / "killed" / "rows").write_bytes(modify(path.read_bytes()))
    with lock_output_directory(tmp_path / "killed", "locate") as directory:
        assert directory.is_writable("rows") == is_writable


def test_demo_uses_numbered_directory_when_output_exists(tmp_path, monkeypatch):
    from forgedeploy.commands import demo

    save_image(tmp_path / "demo" / "user.png", make_image())
    monkeypatch.setattr(demo, "_run_demo", lambda directory: directory)
    assert demo.demo(tmp_path / "demo") == tmp_path / "demo-2" and list(read_directory(tmp_path)) == ["demo/user.png"]


def test_staging_preserves_concurrent_files_and_directory_inode(tmp_path):
    """A mount point, such as a Docker volume, cannot be renamed."""
    (output_directory := tmp_path / "out").mkdir()
    original_inode = output_directory.stat().st_ino
    with lock_output_directory(output_directory, "build") as directory, directory.stage_files() as staging_directory:
        assert staging_directory.parent == output_directory
        (staging_directory / "model").write_text("new")
        (output_directory / "notes.txt").write_text("user")
    assert output_directory.stat().st_ino == original_inode and {b"new", b"user"} <= set(
        read_directory(output_directory).values()
    )


def test_staging_keeps_empty_directories(tmp_path):
    with lock_output_directory(tmp_path, "export") as directory, directory.stage_files() as staging_directory:
        (staging_directory / "ensemble" / "1").mkdir(parents=True)
        (staging_directory / "ensemble" / "config.pbtxt").write_text("new")
    assert list((tmp_path / "ensemble" / "1").iterdir()) == []


def test_staging_does_not_replace_concurrently_created_file(tmp_path):
    def write_outputs():
        with lock_output_directory(tmp_path, "build") as directory, directory.stage_files() as staging_directory:
            for name in ("a", "b"):
                (staging_directory / name).write_text("new")
            (tmp_path / "b").write_text("user")

    with pytest.raises(UsageError, match="was not written"):
        write_outputs()
    assert read_directory(tmp_path) == {"b": b"user"}


def test_file_manifest_entries_outside_directory_are_ignored(tmp_path):
    (tmp_path / "user").write_text("user")
    with lock_output_directory(tmp_path / "out", "build") as directory:
        directory.write("old", b"old")
    with (tmp_path / "out" / ".forgedeploy-files").open("a") as file_manifest:
        file_manifest.write(f'\n["build", "../user", null]\n["build", "{tmp_path}/user", null]\n["build", "truncated')
    with lock_output_directory(tmp_path / "out", "build") as directory, directory.stage_files():
        pass
    assert (tmp_path / "user").exists() and not (tmp_path / "out" / "old").exists()


@pytest.mark.slow
@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGKILL])
def test_terminated_command_leaves_no_temporary_files(small_data, tmp_path, signal_number):
    with subprocess.Popen(
        [*COMMAND, "synth", small_data / "authentic", "--count", "1000000", "--out", tmp_path]
    ) as process:
        while process.poll() is None and not any(files for _, _, files in list(os.walk(tmp_path))[1:]):
            time.sleep(0.01)
        process.send_signal(signal_number)
    if signal_number == signal.SIGKILL:  # SIGKILL cannot be handled, so the next command cleans up.
        with lock_output_directory(tmp_path, "synth"):
            pass
    assert list(tmp_path.iterdir()) == []
