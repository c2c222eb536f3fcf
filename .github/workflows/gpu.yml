# For a self-hosted runner with an NVIDIA GPU. Copy it, and set MODEL and DATA to your own.
# It does not run for pull requests, since those from forks would run their code on the runner.
name: GPU

on:
  workflow_dispatch:
  push:
    branches: [main]

permissions:
  contents: read

concurrency: gpu # Timings need exclusive use of the GPU.

env:
  MODEL: ${{ vars.FORGEDEPLOY_MODEL || 'starter' }}
  DATA: ${{ vars.FORGEDEPLOY_DATA }} # A dataset on the runner.
  DEPLOYED: ${{ vars.FORGEDEPLOY_DEPLOYED }} # The bundle that is in production, on the runner.

jobs:
  verify:
    if: vars.FORGEDEPLOY_GPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version-file: .python-version
      - name: Install a C compiler, which Triton needs
        run: command -v gcc || { sudo apt-get update && sudo apt-get install --yes gcc libc6-dev; }
      - name: Install forgedeploy with both TensorRT libraries
        run: |
          python -m venv .venv
          .venv/bin/pip install --quiet '.[tensorrt]' pytest
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - name: Check the kernels and the backends on this GPU
        run: make gpu-check ARGS="--minutes 30"
      - name: Build, and check TensorRT's parity with PyTorch
        run: forgedeploy build "$MODEL" --precision fp16 ${DATA:+--data "$DATA"} --out bundle
      - name: Compare accuracy with the deployed model's
        if: env.DATA && env.DEPLOYED
        run: forgedeploy eval bundle --against "$DEPLOYED" --data "$DATA" --min image_auc_change=-0.02 --backend tensorrt
      - name: Compare latency with the deployed model's
        if: env.DEPLOYED
        run: forgedeploy bench bundle --against "$DEPLOYED" --min-speed-up 0.9 --backend tensorrt --out bench.json
      - uses: actions/upload-artifact@v7
        if: always()
        with:
          name: figures
          path: |
            bench.json
            gpu-check.json
