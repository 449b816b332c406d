# Helm values for prometheus-adapter, which gives the autoscaler each pod's queue depth and device use.
# Seconds waited per second is the mean depth; the gauge would show only the instant of the scrape.
rules:
  custom:
    - seriesQuery: clinfer_queue_seconds_sum{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name: { matches: .*, as: clinfer_queue_depth }
      metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[1m]))
    - seriesQuery: clinfer_device_busy_seconds_total{namespace!="", pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name: { matches: .*, as: clinfer_device_use }
      metricsQuery: max by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[1m]))
