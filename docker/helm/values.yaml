# Where `rankline releases push` publishes, such as s3://shop/rankline.
url: ""

# The name of your Secret. It holds RANKLINE_READ_KEYS, RANKLINE_WRITE_KEYS, RANKLINE_METRICS_KEY
# and RANKLINE_STORE, and the bucket's keys unless the service account gives access.
secret: rankline

# Build them from docker/, and push them to your registry.
images:
  gateway: rankline-gateway:0.1.0
  triton: rankline-triton:0.1.0
  training: rankline-training:0.1.0
  pullSecrets: []

# For the gateway and the nightly job, such as AWS_REGION.
env: {}

serviceAccount:
  # Such as eks.amazonaws.com/role-arn.
  annotations: {}

gateway:
  workers: 2
  port: 8080
  # More options for `rankline serve`.
  args: []
  resources:
    requests: {cpu: "2", memory: 1Gi}
    limits: {memory: 2Gi}

triton:
  grpcPort: 8001
  metricsPort: 8002
  # Run the models on one NVIDIA GPU in each pod.
  gpu: false
  resources:
    requests: {cpu: "1", memory: 2Gi}
    limits: {memory: 4Gi}

# More containers, such as one that ships the impression log. They stop after the gateway, whose
# /tmp is the subPath `gateway` of the volume `scratch`.
sidecars: []
volumes: []

# How long a stopping pod takes new requests, while the Service forgets it.
drainSeconds: 5
# How long a pod may take to fetch and load the live release.
startSeconds: 600
nodeSelector: {}
tolerations: []

# Without autoscaling, there are minReplicas.
minReplicas: 2
autoscaling:
  enabled: true
  maxReplicas: 10
  # Of the gateway's CPU request. Queues begin at half of its capacity.
  cpuPercent: 50

networkPolicy:
  enabled: true
  # Who may call the gateway: by default, the pods of its namespace.
  clients:
    - podSelector: {}
  # Who may read the metrics.
  monitors:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

# It needs the Prometheus operator.
serviceMonitor:
  enabled: false
  labels: {}

# First push a release with --runs.
nightly:
  enabled: false
  schedule: "30 3 * * *"
  # The address of the item file that your shop keeps current, if you have one.
  items: ""
  keep: 7
  gpu: false
  resources:
    requests: {cpu: "2", memory: 8Gi}
    limits: {memory: 16Gi}
