#!/bin/sh
# One night's retraining, in an empty folder. The object store at $URL keeps all that it needs.
set -eu
afresh=$([ "$(date +%d)" != 01 ] || echo --afresh)
set -- ${ITEMS:+--items "$ITEMS"}
rankline releases pull "$URL" --repository models --runs runs
rankline events dump --new --repository models --out events.parquet
rankline train events.parquet "$@" --warm-start models $afresh --out runs/new
# With code 3 the release did not go live. It is pushed all the same, for someone to look at.
verdict=0
rankline export runs/new "$@" --repository models || verdict=$?
[ "$verdict" = 0 ] || [ "$verdict" = 3 ] || exit "$verdict"
rankline releases prune --keep "$KEEP" --repository models
rankline releases push "$URL" --repository models --runs
exit "$verdict"
