name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    env:
      # The CPU build of PyTorch, which is a small part of the size of the default one.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  # The three images, and the quick start of docs/guides/deploying.md against NVIDIA's container.
  containers:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    defaults:
      run:
        working-directory: docker
    steps:
      - uses: actions/checkout@v4
      - name: Make room for NVIDIA's image
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc /opt/hostedtoolcache
      - name: Build
        run: |
          for name in READ_KEYS WRITE_KEYS METRICS_KEY; do
            echo "RANKLINE_$name=$(openssl rand -hex 24)"
          done > .env
          docker compose --profile tools build
      - name: Train, export and serve
        run: |
          docker compose run --rm rankline train /input/events.csv.xz --items /input/items.csv.xz --out runs/first
          docker compose run --rm rankline export runs/first --repository models
          docker compose up --detach --wait
      - name: The model answers
        run: |
          # shellcheck disable=SC1091
          . ./.env
          curl --fail-with-body -H "Authorization: Bearer $RANKLINE_READ_KEYS" \
            localhost:8080/v1/recommend -d '{"user_id": "12347"}' > reply.json
          jq --exit-status '.source == "model" and (.items | length) == 10' reply.json
      - if: failure()
        run: docker compose logs
