"""Run the install, start and health commands of the Dockerfile's CPU target, without a container engine.

python .ci/image.py ROOT_DIRECTORY BUNDLE IMAGE

Absolute paths are relocated under ROOT_DIRECTORY, the server listens on loopback, and no user is created. The GPU
target's packages are only resolved, because they are several gigabytes.
"""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def parse_stages(root_directory: Path) -> dict[str, list[list[str]]]:
    """Return each stage's [instruction, arguments] pairs, including inherited ones, relocated to `root_directory`."""
    text = re.sub(r"(?<=[ =])/(opt|var|src|model)\b", rf"{root_directory}/\1", (CHECKOUT / "Dockerfile").read_text())
    stages: dict[str, list[list[str]]] = {}
    for line in re.findall(r"(?m)^[A-Z].*", text.replace("\\\n", " ")):
        if line.startswith("FROM"):
            steps = stages[line.split()[-1]] = list(stages.get(line.split()[1], []))
        steps.append(line.split(maxsplit=1))
    return stages


def build_stage(steps: list[list[str]], root_directory: Path) -> tuple[dict[str, str], Path]:
    """Run `steps` under `root_directory`, and return the resulting environment and working directory."""
    environment, working_directory = dict(os.environ), root_directory
    for instruction, arguments in steps:
        if instruction == "ENV":
            pairs = shlex.split(arguments)
            environment |= dict(pair.replace("$PATH", environment["PATH"]).split("=", 1) for pair in pairs)
        elif instruction == "WORKDIR":
            (working_directory := Path(arguments)).mkdir(parents=True)
        elif instruction == "COPY":
            *sources, destination = arguments.split()
            for source in (CHECKOUT / name for name in sources):
                (shutil.copytree if source.is_dir() else shutil.copy)(source, working_directory / destination)
        elif instruction == "RUN":
            quiet_environment = environment | {"PIP_QUIET": "1"}
            for command in (part for part in arguments.split("&&") if not re.search("useradd|--owner", part)):
                subprocess.run(command, shell=True, check=True, cwd=working_directory, env=quiet_environment)
    return environment, working_directory


def check_gpu_stage(steps: list[list[str]], working_directory: Path) -> None:
    """Resolve the pip command that ends `steps`, and check that the stage has both TensorRT libraries and gcc."""
    *_, pip_command = commands = [arguments for instruction, arguments in steps if instruction == "RUN"]
    # Unlike pip, uv resolves from metadata without downloading the wheels.
    uv_command = [sys.executable, "-m", "uv", *shlex.split(pip_command), "--dry-run", "--reinstall"]
    process = subprocess.run(uv_command, capture_output=True, text=True, cwd=working_directory)
    assert process.returncode == 0, process.stderr
    assert all(f"+ {name}==" in process.stderr for name in ("tensorrt", "tensorrt-rtx")), process.stderr
    assert any("gcc" in command.split() for command in commands), "The gpu stage installs no C compiler."


def main(root_directory: Path, bundle: Path, image_path: Path) -> None:
    root_directory.mkdir()
    stages = parse_stages(root_directory)
    assert all(int(dict(stages[name])["USER"]) > 0 for name in ("cpu", "gpu"))
    environment, working_directory = build_stage(stages["cpu"], root_directory)
    check_gpu_stage(stages["gpu"], working_directory)

    shutil.copytree(bundle, environment["FORGEDEPLOY_MODEL"])
    last_arguments = dict(stages["cpu"])
    start_command = json.loads(last_arguments["ENTRYPOINT"]) + json.loads(last_arguments["CMD"])
    health_command = json.loads(last_arguments["HEALTHCHECK"].partition(" CMD ")[2])
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    environment |= {"FORGEDEPLOY_HOST": "127.0.0.1", "FORGEDEPLOY_PORT": port, "FORGEDEPLOY_API_KEY": "key\n"}
    with subprocess.Popen(start_command, cwd=working_directory, env=environment) as server:
        try:
            while subprocess.run(health_command, env=environment, capture_output=True).returncode:
                assert server.poll() is None, f"The server exited with status {server.returncode}."
                time.sleep(0.5)
            client_command = ["python3", CHECKOUT / "examples/http_client.py", f"http://127.0.0.1:{port}", image_path]
            subprocess.run(client_command, check=True, env=environment)
        finally:
            server.terminate()


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
