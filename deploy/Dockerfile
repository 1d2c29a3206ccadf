# In the checkout: docker build --file deploy/Dockerfile --tag dalsegno .
# torch's wheels bring CUDA's libraries, so the host needs only the driver and NVIDIA's container toolkit.
FROM python:3.12-slim-bookworm

# torch.compile and Triton build their kernels with a C++ compiler, at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/dalsegno
COPY pyproject.toml constraints.txt overrides.txt README.md LICENSE train.py ./
COPY callbacks callbacks
COPY dalsegno dalsegno
COPY llm llm
COPY yamls yamls
RUN pip install --no-cache-dir uv \
    && uv pip install --system --no-cache --compile-bytecode --constraints constraints.txt --overrides overrides.txt .

ENV DALSEGNO_CACHE=/cache TORCHINDUCTOR_CACHE_DIR=/cache/inductor
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility PYTHONUNBUFFERED=1
WORKDIR /work

# No shell in between, so that the launcher gets the container's SIGTERM.
ENTRYPOINT ["dalsegno"]
CMD ["--help"]
