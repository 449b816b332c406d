# For `promtool test rules`: each alert fires for the sick server, and none for the well one.
rule_files: [../../deploy/prometheus/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="clinfer", instance="sick"}', values: 0x20 }
      - { series: 'up{job="clinfer", instance="well"}', values: 1x20 }
      - { series: 'clinfer_requests_total{instance="sick", network="n", status="OK"}', values: 0+90x20 }
      - { series: 'clinfer_requests_total{instance="sick", network="n", status="INTERNAL"}', values: 0+10x20 }
      - { series: 'clinfer_requests_total{instance="well", network="n", status="OK"}', values: 0+90x20 }
      - { series: 'clinfer_requests_total{instance="well", network="n", status="NOT_FOUND"}', values: 0+10x20 }
      - { series: 'clinfer_queue_seconds_sum{instance="sick", network="n"}', values: 0+600x20 }
      - { series: 'clinfer_queue_seconds_sum{instance="well", network="n"}', values: 0+60x20 }
      - { series: 'clinfer_server_info{instance="sick"}', values: 1x20 }
      - { series: 'clinfer_server_info{instance="well", device="Mali-G610"}', values: 1x20 }
      - { series: 'process_open_fds{job="clinfer", instance="sick"}', values: 900x20 }
      - { series: 'process_max_fds{job="clinfer", instance="sick"}', values: 1000x20 }
      - { series: 'process_open_fds{job="clinfer", instance="well"}', values: 90x20 }
      - { series: 'process_max_fds{job="clinfer", instance="well"}', values: 1000x20 }
      - { series: 'clinfer_load_failed{instance="sick", network="n"}', values: 1x20 }
      - { series: 'clinfer_load_failed{instance="well", network="n"}', values: 0x20 }
      - { series: 'clinfer_front_end_cpu_seconds_total{instance="sick", front_end="0"}', values: 0+58x20 }
      - { series: 'clinfer_front_end_cpu_seconds_total{instance="well", front_end="0"}', values: 0+58x20 }
      - { series: 'clinfer_front_end_cpu_seconds_total{instance="well", front_end="1"}', values: 0+6x20 }
      - { series: 'clinfer_front_end_restarts_total{instance="sick"}', values: 0+1x20 }
      - { series: 'clinfer_front_end_restarts_total{instance="well"}', values: 0x10 1x10 }
    promql_expr_test:
      - expr: count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="ClinferLoadFailed", instance="sick"}', value: 1 }
          - { labels: '{alertname="ClinferFrontEndsAreBusy", instance="sick"}', value: 1 }
          - { labels: '{alertname="ClinferFrontEndsDie", instance="sick"}', value: 1 }
          - { labels: '{alertname="ClinferDown", instance="sick"}', value: 1 }
          - { labels: '{alertname="ClinferRequestsFail", instance="sick"}', value: 1 }
          - { labels: '{alertname="ClinferQueueIsLong", instance="sick"}', value: 1 }
          - { labels: '{alertname="ClinferHasNoDevice", instance="sick"}', value: 1 }
          - { labels: '{alertname="ClinferDescriptorsRunOut", instance="sick"}', value: 1 }
