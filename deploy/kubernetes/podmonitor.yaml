apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: stepfleet
spec:
  # Makes the jobs stepfleet-worker and stepfleet-exporter, which the rules and the scaler name.
  jobLabel: app.kubernetes.io/name
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/name, operator: In, values: [stepfleet-worker, stepfleet-exporter]}
  podMetricsEndpoints:
    - {port: metrics, interval: 15s}
