#!/bin/sh
# Starts Triton with no models. A gateway that has the key loads and unloads them.
set -eu
: "${RANKLINE_TRITON_KEY:?Set RANKLINE_TRITON_KEY, to the same value as for the gateway.}"
controls=model-repository,shared-memory,trace,logging

# Without --strict-readiness=false, the server would be unready during every switch.
exec tritonserver \
    --model-control-mode=explicit \
    --strict-readiness=false \
    --disable-auto-complete-config \
    --grpc-restricted-protocol="$controls:key=$RANKLINE_TRITON_KEY" \
    --http-restricted-api="$controls:key=$RANKLINE_TRITON_KEY" \
    "$@"
