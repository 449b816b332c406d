groups:
  - name: clinfer
    rules:
      - alert: ClinferDown
        expr: up{job="clinfer"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      # A caller's own mistakes, such as INVALID_ARGUMENT, do not count.
      - alert: ClinferRequestsFail
        expr: |
          sum by (instance, network) (rate(clinfer_requests_total{status=~"INTERNAL|UNKNOWN|UNAVAILABLE|RESOURCE_EXHAUSTED|DEADLINE_EXCEEDED"}[5m]))
            / sum by (instance, network) (rate(clinfer_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.network }} fail."

      # Seconds waited per second is the mean length of the queue.
      - alert: ClinferQueueIsLong
        expr: sum by (instance, network) (rate(clinfer_queue_seconds_sum[5m])) > 8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value | humanize }} requests wait for {{ $labels.network }}. Add replicas."

      - alert: ClinferLoadFailed
        expr: clinfer_load_failed == 1
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot load {{ $labels.network }}. Its log says why."

      # A front end runs Python, so it can use about one core.
      - alert: ClinferFrontEndsAreBusy
        expr: avg by (instance) (rate(clinfer_front_end_cpu_seconds_total[5m])) > 0.85
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The front ends of {{ $labels.instance }} limit its speed. Raise --workers."

      - alert: ClinferFrontEndsDie
        expr: increase(clinfer_front_end_restarts_total[15m]) > 2
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} keeps replacing its front ends. Check its memory limit and its log."

      - alert: ClinferHasNoDevice
        expr: clinfer_server_info{device=""}
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} serves without OpenCL. Run `clinfer devices` there."

      - alert: ClinferDescriptorsRunOut
        expr: process_open_fds{job="clinfer"} / process_max_fds > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has used {{ $value | humanizePercentage }} of its descriptors."
