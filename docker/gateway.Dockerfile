# `rankline serve` and `rankline releases`, without torch. Build from the root of the project.
FROM python:3.11-slim-bookworm AS build
WORKDIR /source
COPY pyproject.toml constraints.txt ./
COPY docker/requirements.py docker/
RUN python -m venv /opt/rankline \
 && python docker/requirements.py serving > requirements.txt \
 && /opt/rankline/bin/pip install --no-cache-dir -c constraints.txt -r requirements.txt
COPY . .
RUN /opt/rankline/bin/pip install --no-cache-dir --no-deps .

FROM python:3.11-slim-bookworm
RUN useradd --uid 1000 --create-home rankline \
 && install -d -o 1000 -g 1000 /data /data/models /run/triton
COPY --from=build /opt/rankline /opt/rankline
ENV PATH=/opt/rankline/bin:$PATH
USER 1000:1000
WORKDIR /data
EXPOSE 8080
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["python", "-I", "-S", "-c", \
    "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8080, timeout=4); c.request('GET', '/health/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["rankline"]
CMD ["serve", "--repository", "/data/models", "--host", "0.0.0.0", "--port", "8080"]
