# This image has never been built: no Docker engine was at hand. Its steps are those of
# `make wheel`, and of the tests that install that wheel.
#
#   docker build --tag inphase .
#   docker run --gpus all --ipc host --volume "$PWD:/job" inphase train recipe.yaml

FROM nvidia/cuda:13.0.1-devel-ubuntu24.04 AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make python3-dev python3-venv
WORKDIR /source
COPY . .
RUN make wheel

# Torch's wheels bring the CUDA libraries, and the container runtime brings the driver.
FROM ubuntu:24.04
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates libgomp1 python3-venv \
    && rm -rf /var/lib/apt/lists/*
RUN --mount=from=build,source=/source,target=/source \
    python3 -m venv /opt/inphase \
    && /opt/inphase/bin/pip install --no-cache-dir --constraint /source/requirements.lock \
        /source/dist/inphase-*.whl
ENV PATH=/opt/inphase/bin:$PATH NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /job
ENTRYPOINT ["inphase"]
