# A CPU image. Any Debian-like base will do; one without Python 3.11 or newer gets Debian's.
ARG BASE_IMAGE=python:3.12-slim

FROM ${BASE_IMAGE} AS base
RUN python3 -c "import ensurepip" 2>/dev/null || { \
      apt-get update && \
      apt-get install -y --no-install-recommends ca-certificates python3 python3-venv && \
      rm -rf /var/lib/apt/lists/*; }

FROM base AS build
COPY pyproject.toml README.md /source/
COPY engine /source/engine
COPY entrenar_cli /source/entrenar_cli
RUN python3 -m venv /opt/entrenar && /opt/entrenar/bin/pip install --no-cache-dir "/source[parquet]"

FROM base
COPY --from=build /opt/entrenar /opt/entrenar
ENV PATH=/opt/entrenar/bin:/usr/local/bin:/usr/bin:/bin \
    HF_HOME=/cache/huggingface \
    ENTRENAR_CACHE=/cache/entrenar
RUN mkdir -m 1777 /cache
WORKDIR /project
ENTRYPOINT ["entrenar"]
CMD ["--help"]
