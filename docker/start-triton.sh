#!/bin/sh
# Starts Triton on loopback with no models, for a gateway to load and unload them. Arguments go to
# tritonserver and win over these, such as --grpc-address=0.0.0.0.
set -eu
controls=model-repository,shared-memory,trace,logging

# To close those calls for good, Triton is told to expect a header that no client can send. A name
# holds no capitals in HTTP/2, and no colon in HTTP/1.
if [ -n "${RANKLINE_TRITON_SOCKET:-}" ]; then
    if [ -S "$RANKLINE_TRITON_SOCKET" ]; then rm "$RANKLINE_TRITON_SOCKET"; fi
    # Only this user can open the socket.
    umask 077
    set -- --http-address="unix:$RANKLINE_TRITON_SOCKET" \
        --grpc-restricted-protocol="$controls:CLOSED=always" "$@"
else
    : "${RANKLINE_TRITON_KEY:?Set RANKLINE_TRITON_SOCKET or RANKLINE_TRITON_KEY, as for the gateway.}"
    set -- --http-address=127.0.0.1 --http-restricted-api="$controls:closed:=always" \
        --grpc-restricted-protocol="$controls:key=$RANKLINE_TRITON_KEY" "$@"
fi

# Without --strict-readiness=false, the server would be unready during every switch.
exec tritonserver \
    --model-control-mode=explicit \
    --strict-readiness=false \
    --disable-auto-complete-config \
    --grpc-address=127.0.0.1 \
    --metrics-address=127.0.0.1 \
    --http-thread-count=32 \
    "$@"
