apiVersion: 1
providers:
  - name: clinfer
    type: file
    options:
      path: /dashboards
