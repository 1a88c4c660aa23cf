global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: gateway
    authorization: {credentials_file: /run/secrets/metrics_key}
    static_configs: [{targets: ["gateway:8080"]}]

  - job_name: triton
    static_configs: [{targets: ["triton:8002"]}]
