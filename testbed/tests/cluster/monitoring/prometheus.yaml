# Gives targets the labels that the chart's ServiceMonitors give them.
global: {scrape_interval: 1s}
scrape_configs:
  - job_name: ulb
    honor_labels: true
    kubernetes_sd_configs:
      - {role: pod, api_server: "http://127.0.0.1:8001", namespaces: {names: [ulb-system]}}
    relabel_configs:
      - {source_labels: [__meta_kubernetes_pod_container_port_name], regex: http, action: keep}
      - {source_labels: [__meta_kubernetes_namespace], target_label: namespace}
      - {source_labels: [__meta_kubernetes_pod_node_name], target_label: node}
      - {source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_component], replacement: ulb-$1, target_label: job}
