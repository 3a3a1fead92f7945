# No image is published. Build it with "make image", and push it to a registry of yours.
image:
  repository: localhost/lbservice
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# API servers to start from, as host:port. Without them, a first start asks the kubernetes Service.
servers: []
# Steer the pods that use the kubernetes Service.
pods: true
# Other addresses to steer, as host:port, such as the central balancer that kubelets and kube-proxy dial.
# The API servers' certificates must cover each host.
steer: []
# More of the service's flags, such as ["--policy", "spread"].
extraArgs: []
# Ports of the node. Talos has 7445 for KubePrism, and RKE2 has 6443 and 6444.
listen: 127.0.0.1:7446
adminPort: 9180
# /metrics on the node's address, with no token. It is opened only for the PodMonitor, or by monitor.enabled.
monitor:
  enabled: false
  port: 9181
# A folder of the node. An upgrade hands over through it.
stateDir: /var/lib/lbservice-pod

# Set it to false if deploy/fleet-rbac.yaml has been applied already.
fleetRoles: true

# These two need the Prometheus operator.
podMonitor:
  enabled: false
  labels: {}
alerts:
  enabled: false
  # The URL of your copy of the project's docs folder, to which each alert links.
  docs: docs
  labels: {}

# How many nodes an upgrade takes at once.
maxSurge: 10%
# A new pod is ready, and an upgrade goes on, once the pod has worked for this long without a break.
soakSeconds: 20
# The time that it has besides, to start and to take over. After that it is stopped, and the old pod serves again.
startSeconds: 100
# No CPU limit: throttling would stall every connection of the node.
resources:
  requests: {cpu: 50m, memory: 100Mi}
priorityClassName: system-node-critical
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{operator: Exists}]
affinity: {}
# Where SELinux enforces, the pod needs {type: spc_t} to write the node's folder.
seLinuxOptions: {}
