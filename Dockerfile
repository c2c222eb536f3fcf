# docker build --target cpu -t forgedeploy .    or    --target gpu
# docs/deployment.md says how to run each.

FROM python:3.14-slim AS base
ENV PIP_NO_CACHE_DIR=1 \
    PIP_DISABLE_PIP_VERSION_CHECK=1 \
    PATH=/opt/forgedeploy/bin:$PATH \
    FORGEDEPLOY_CACHE=/var/cache/forgedeploy \
    FORGEDEPLOY_HOST=0.0.0.0 \
    FORGEDEPLOY_MODEL=/model
RUN python3 -m venv /opt/forgedeploy \
    && useradd --uid 10001 --create-home forgedeploy \
    && install --directory --owner 10001 /var/cache/forgedeploy
WORKDIR /src
COPY pyproject.toml README.md LICENSE requirements-edge.txt requirements-serve.txt ./
COPY forgedeploy forgedeploy
EXPOSE 8000
HEALTHCHECK --start-period=180s CMD ["python3", "-c", "import os, urllib.request; urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f\"http://127.0.0.1:{os.environ.get('FORGEDEPLOY_PORT', 8000)}/healthz\")"]
ENTRYPOINT ["forgedeploy"]
CMD ["serve"]

# The wheels provide CUDA and both TensorRT libraries, and the container toolkit provides the driver.
FROM base AS gpu
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
# Triton compiles its kernel launchers with the system's C compiler on first use.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*
RUN pip install --requirement requirements-serve.txt '.[tensorrt]'
USER 10001

FROM base AS cpu
RUN pip install --requirement requirements-edge.txt --requirement requirements-serve.txt \
    && pip install --no-deps .
USER 10001
