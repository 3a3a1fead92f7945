# Scrapes every node's monitoring port. Each node's settings need: monitor.listen = "0.0.0.0:9181"
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # The alerts and the dashboard take a job to be one cluster. Name others lbservice-SOMETHING.
  - job_name: lbservice
    # A fixed list, since Kubernetes discovery stops just when these metrics matter most.
    static_configs:
      - targets: ["192.0.2.21:9181", "192.0.2.22:9181", "192.0.2.23:9181"]
