# One image for the CPU and for NVIDIA cards: torch brings the CUDA libraries, and the host brings the driver.
#
#   docker build --tag radixserve .
#   docker run --init --publish 127.0.0.1:30000:30000 --volume radixserve:/home/radixserve/.cache radixserve --api-key KEY
#
# The model and the server's flags follow the image's name, without the word `serve`. Before that name, put
# `--gpus all --shm-size 8g` for cards, or `--entrypoint radixserve` for another command, such as `inspect`.
FROM python:3.12-slim

# Triton compiles a small launcher in C when it first meets a card.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# torch and Triton are most of the image, so a change to the source must not install them again.
WORKDIR /source
COPY constraints.txt .
RUN pip install --no-cache-dir --requirement constraints.txt

COPY pyproject.toml README.md LICENSE ./
COPY radix radix
COPY runtime runtime
COPY kernels kernels
ARG EXTRAS=vision
RUN pip install --no-cache-dir --constraint constraints.txt ".[${EXTRAS}]"

# Models and compiled kernels all go under ~/.cache, so one volume keeps them between starts.
RUN useradd --create-home --uid 1000 radixserve
USER radixserve
WORKDIR /home/radixserve
RUN mkdir .cache
ENV TRITON_CACHE_DIR=/home/radixserve/.cache/triton

EXPOSE 30000
ENTRYPOINT ["radixserve", "--host", "0.0.0.0"]
