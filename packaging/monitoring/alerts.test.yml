# promtool test rules alerts.test.yml
rule_files: [alerts.yml]
tests:
  - name: a deploy with clean drains raises nothing
    interval: 1m
    input_series:
      - { series: 'ebbgate_drains_total{verdict="clean"}', values: 0+1x20 }
      - { series: 'ebbgate_drains_total{verdict="forced"}', values: 0x20 }
      - { series: 'ebbgate_pool_available_backends{pool="orders"}', values: 1x20 }
      - { series: 'ebbgate_pool_min_active{pool="orders"}', values: 1x20 }
      - { series: 'ebbgate_calls_total{listener="rpc"}', values: 0+1000x20 }
      - { series: 'ebbgate_call_errors_total{listener="rpc"}', values: 0+1x20 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 20m, exp_samples: [] }

  - name: a forced drain, an empty pool and failing calls each raise theirs
    interval: 1m
    input_series:
      - { series: 'ebbgate_drains_total{verdict="forced"}', values: 0x10 1x10 }
      - { series: 'ebbgate_pool_available_backends{pool="orders"}', values: 0x20 }
      - { series: 'ebbgate_pool_min_active{pool="orders"}', values: 1x20 }
      - { series: 'ebbgate_calls_total{listener="rpc"}', values: 0+1000x20 }
      - { series: 'ebbgate_call_errors_total{listener="rpc"}', values: 0+50x20 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="EbbgateDrainNotClean"}', value: 1 }
          - { labels: '{alertname="EbbgatePoolEmpty"}', value: 1 }
          - { labels: '{alertname="EbbgateCallsFailing"}', value: 1 }
