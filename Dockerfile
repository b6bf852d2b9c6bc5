FROM python:3.12-slim

# cpu or cuda. Torch's CUDA build brings its own libraries, so both have this base.
ARG TORCH=cpu

RUN useradd --create-home --uid 1000 studio && install -d -o studio -g studio /data

WORKDIR /app
COPY requirements.txt .
RUN if [ "$TORCH" = cpu ]; then \
        pip install --no-cache-dir --no-deps --index-url https://download.pytorch.org/whl/cpu torch==2.13.0; \
    fi \
    && pip install --no-cache-dir --requirement requirements.txt
COPY . .
RUN pip install --no-cache-dir --no-deps --editable .

USER 1000
ENV CONSENSUS_HOST=0.0.0.0 \
    CONSENSUS_PORT=7860 \
    CONSENSUS_DATA_DIR=/data \
    HF_HOME=/data/hub \
    NUMBA_CACHE_DIR=/data/kernels
VOLUME /data
EXPOSE 7860
HEALTHCHECK --start-period=60s \
    CMD ["python", "-c", "import os, urllib.request as r; r.urlopen(f'http://127.0.0.1:{os.environ[\"CONSENSUS_PORT\"]}/robots.txt')"]
CMD ["consensus", "serve"]
