# The server for NVIDIA GPU machines. This file has not been built or run: see docs/scaling.md.
# The devel image, because Triton needs a C compiler when it first runs a kernel.
FROM nvidia/cuda:13.0.1-devel-ubuntu24.04

RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH

COPY . /src
RUN pip install --no-cache-dir "/src[gpu,ray]" && rm -rf /src

# The model, compiled engines and saved voices all go under the home folder.
RUN useradd --create-home --home-dir /data cosyvoice
USER cosyvoice
WORKDIR /data
ENV COSYVOICE_VOICES=/data/voices COSYVOICE_HOST=0.0.0.0 RAY_USAGE_STATS_ENABLED=0
VOLUME /data

EXPOSE 8000
HEALTHCHECK --start-period=30m \
    CMD ["python", "-c", "import os, urllib.request as u; u.urlopen(f'http://127.0.0.1:{os.getenv(\"COSYVOICE_PORT\", 8000)}/health')"]
# On this address the server refuses to start without COSYVOICE_API_KEY, unless it is given --allow-open.
ENTRYPOINT ["cosyvoice", "serve"]
CMD ["--vllm"]
