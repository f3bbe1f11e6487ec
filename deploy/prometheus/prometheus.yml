# Prometheus for compose.yaml.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - rules.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: [alertmanager:9093]

scrape_configs:
  - job_name: stepfleet-exporter
    static_configs:
      - targets: [exporter:9464]
    relabel_configs:
      - {target_label: namespace, replacement: stepfleet}

  # Compose's DNS gives one address for each replica.
  - job_name: stepfleet-worker
    dns_sd_configs:
      - {names: [worker], type: A, port: 9464, refresh_interval: 15s}
    relabel_configs:
      - {target_label: namespace, replacement: stepfleet}
