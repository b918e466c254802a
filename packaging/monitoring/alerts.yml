# Prometheus alert rules. They expect the scrape job to be named ebbgate.
groups:
  - name: ebbgate
    rules:
      - alert: EbbgateDown
        expr: up{job="ebbgate"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "The gateway {{ $labels.instance }} does not answer"

      - alert: EbbgatePoolEmpty
        expr: ebbgate_pool_available_backends == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Pool {{ $labels.pool }} has no healthy, open backend"

      - alert: EbbgatePoolBelowMinimum
        expr: ebbgate_pool_available_backends > 0 and ebbgate_pool_available_backends < ebbgate_pool_min_active
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Pool {{ $labels.pool }} is below its min_active"

      - alert: EbbgateCallsFailing
        expr: rate(ebbgate_call_errors_total[5m]) > 0.01 * rate(ebbgate_calls_total[5m])
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The gateway fails more than 1% of the calls on listener {{ $labels.listener }}"

      - alert: EbbgateConnectionsRejected
        expr: rate(ebbgate_connections_rejected_total[5m]) > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Listener {{ $labels.listener }} turns connections away, at a limit or in their handshake"

      - alert: EbbgateDrainNotClean
        expr: increase(ebbgate_drains_total{verdict=~"forced|unconfirmed"}[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "A drain at {{ $labels.instance }} ended {{ $labels.verdict }}"

      - alert: EbbgateBackendUnhealthy
        expr: ebbgate_backend_state{state="starting"} == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Backend {{ $labels.backend }} fails its checks, and nobody drained it"

      - alert: EbbgateBackendStillDraining
        expr: ebbgate_backend_state{state="draining"} == 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "Backend {{ $labels.backend }} is still draining; `ebbgate status` says what it waits for"

      - alert: EbbgateBackendLeftDrained
        expr: ebbgate_backend_state{state="drained"} == 1
        for: 6h
        labels: { severity: info }
        annotations:
          summary: "Backend {{ $labels.backend }} has been drained for six hours"
