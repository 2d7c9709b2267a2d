# docker build -t veribench .                    for NVIDIA GPUs
# docker build -t veribench:cpu --target cpu .
ARG CUDA=13.0.1
ARG EXTRAS=timm,transformers,diffusers,pruning,plots

FROM nvidia/cuda:${CUDA}-devel-ubuntu24.04 AS nvbandwidth
ARG NVBANDWIDTH=v0.8
# The distribution drops old versions, so pinning them would only break the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates cmake git libboost-program-options-dev \
    && rm -rf /var/lib/apt/lists/*
WORKDIR /src
RUN git clone --depth 1 --branch "${NVBANDWIDTH}" https://github.com/NVIDIA/nvbandwidth . \
    && cmake -DCMAKE_BUILD_TYPE=Release -DCMAKE_CUDA_ARCHITECTURES=all-major . \
    && make -j4

FROM ubuntu:24.04 AS base
# g++ and Python's headers are for the compile and aot variants; the two libraries are for OpenCV.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        ca-certificates g++ libgl1 libglib2.0-0 python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv \
    && install -d -o 1000 -g 1000 /results /cache
ENV PATH=/opt/venv/bin:$PATH \
    VERIBENCH_RESULTS=/results \
    VERIBENCH_CACHE=/cache/veribench \
    HF_HOME=/cache/huggingface \
    TORCH_HOME=/cache/torch
COPY . /src
VOLUME ["/results", "/cache"]
WORKDIR /results
ENTRYPOINT ["veribench"]
CMD ["--preset", "quick"]

FROM base AS cpu
ARG EXTRAS
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[cpu,${EXTRAS}]"
USER 1000:1000

# PyTorch's wheels bring the CUDA libraries, and the container toolkit brings the driver.
FROM base AS cuda
ARG EXTRAS
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/src[gpu,${EXTRAS}]"
COPY --from=nvbandwidth /src/nvbandwidth /usr/local/bin/
USER 1000:1000
