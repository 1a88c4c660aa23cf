# NVIDIA's Triton, plus FAISS for releases with an index. Build from the root of the project.
# 24.10 is server 2.51.0, the version that Rankline's tests run.
ARG TRITON_TAG=24.10-py3
FROM nvcr.io/nvidia/tritonserver:${TRITON_TAG}
# With NumPy 2, this version's Python backend returns empty tensors.
RUN python3 -m pip install --no-cache-dir 'faiss-cpu>=1.11' 'numpy<2'
RUN install -d -o 1000 -g 1000 /data /data/models /run/triton
COPY docker/start-triton.sh /usr/local/bin/
USER 1000:1000
# Triton opens its metrics port last.
HEALTHCHECK --interval=5s --timeout=5s --start-period=60s CMD ["python3", "-I", "-S", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8002, timeout=4); c.request('GET', '/metrics'); raise SystemExit(c.getresponse().status != 200)"]
CMD ["sh", "/usr/local/bin/start-triton.sh", "--model-repository=/data/models", \
    "--grpc-address=0.0.0.0", "--metrics-address=0.0.0.0"]
