groups:
  - name: rankline
    rules:
      - alert: GatewayDown
        expr: up{job="gateway"} == 0
        for: 1m
      - alert: TritonDown
        expr: rankline_triton_up == 0
        for: 1m
      - alert: StoreDown
        expr: rankline_store_up == 0
        for: 1m
      - alert: LiveReleaseNotServed
        expr: rankline_release_behind == 1
        for: 10m
        annotations: {summary: "GET /v1/releases has the reason."}
      - alert: VariantNotServed
        expr: rankline_variants_behind > 0
        for: 10m
        annotations: {summary: "GET /v1/releases has the reason."}
      - alert: RepeatedRestarts
        expr: increase(rankline_worker_restarts_total[15m]) > 2 or increase(rankline_triton_restarts_total[15m]) > 2
      - alert: PopularFallbacks
        expr: sum(rate(rankline_fallbacks_total[5m])) > 0.01 * sum(rate(rankline_requests_total[5m]))
        for: 5m
      - alert: ServerErrors
        expr: sum(rate(rankline_requests_total{status=~"5.."}[5m])) > 0.01 * sum(rate(rankline_requests_total[5m]))
        for: 5m
      - alert: StaleRelease
        expr: rankline_release_age_seconds > 7 * 86400
      - alert: StaleCopy
        expr: rankline_remote_stale_seconds > 600
        annotations: {summary: "This replica's copy has not matched the remote for ten minutes."}
