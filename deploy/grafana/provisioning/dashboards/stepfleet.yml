apiVersion: 1
providers:
  - name: stepfleet
    folder: stepfleet
    type: file
    options:
      path: /etc/grafana/dashboards
