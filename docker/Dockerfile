# Build from the repository's root:  docker build -f docker/Dockerfile -t ringside .
FROM python:3.11-slim

COPY pyproject.toml README.md /src/
COPY configs /src/configs
COPY runtime /src/runtime
COPY aicore_sim /src/aicore_sim
COPY orchestrator /src/orchestrator
RUN pip install --no-cache-dir "/src[cluster]" \
    && rm -r /src \
    && useradd --create-home --uid 1000 ringside

USER ringside
WORKDIR /home/ringside
# A volume mounted on `keys` takes this folder's owner. The run compiles the runtime into the
# cache, which is keyed by CPU: on another model, a container compiles again when it starts.
RUN mkdir -m 700 keys && python -m orchestrator run vector_example

HEALTHCHECK --interval=10s --timeout=10s --start-period=120s \
    CMD ["python", "-m", "orchestrator", "pool", "--check"]
CMD ["python", "-m", "orchestrator", "pool"]
