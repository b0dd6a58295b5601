# Targets: cpu, the default, and cuda. Any Debian-like base will do; one without Python gets Debian's.
ARG BASE_IMAGE=python:3.11-slim

FROM ${BASE_IMAGE} AS base
RUN python3 -c "import ensurepip" 2>/dev/null || { \
      apt-get update && \
      apt-get install -y --no-install-recommends ca-certificates python3 python3-venv && \
      rm -rf /var/lib/apt/lists/*; }

FROM base AS source
COPY pyproject.toml README.md LICENSE constraints.txt /source/
COPY engine /source/engine
COPY entrenar /source/entrenar
COPY entrenar_cli /source/entrenar_cli
RUN python3 -m venv /opt/entrenar
ENV PIP_NO_CACHE_DIR=1 PIP_CONSTRAINT=/source/constraints.txt

FROM source AS build-cpu
ARG EXTRAS=
RUN /opt/entrenar/bin/pip install "/source${EXTRAS:+[$EXTRAS]}" && \
    /opt/entrenar/bin/pip uninstall --yes pip setuptools && \
    find /opt/entrenar -type d -name tests -prune -exec rm -r {} +

FROM source AS build-cuda
ARG EXTRAS=parquet
RUN /opt/entrenar/bin/pip install "/source[cuda13${EXTRAS:+,$EXTRAS}]"

# Every cache is in /cache, which any user may write. Each user's files stay that user's.
FROM base AS runtime
ENV PATH=/opt/entrenar/bin:/usr/local/bin:/usr/sbin:/usr/bin:/bin \
    HOME=/cache \
    HF_HOME=/cache/huggingface \
    ENTRENAR_CACHE=/cache/entrenar
RUN useradd --uid 1000 --home-dir /cache --no-create-home entrenar && mkdir -m 1777 /cache /project
VOLUME /cache /tmp
WORKDIR /project
USER 1000
ENTRYPOINT ["entrenar"]
CMD ["--help"]

FROM runtime AS cuda
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
COPY --from=build-cuda /opt/entrenar /opt/entrenar

FROM runtime AS cpu
COPY --from=build-cpu /opt/entrenar /opt/entrenar
