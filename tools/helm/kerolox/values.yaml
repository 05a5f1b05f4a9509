# docs/guides/deploying.md says how to use this chart.

# No image is published. Build tools/docker/Dockerfile, and push it to a registry that your cluster can reach.
image:
  repository: kerolox
  # The default is the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  # The names of Secrets.
  pullSecrets: []

# Each group is a StatefulSet with one primary, and `replicas` counts all of its pods. The first three pods of the first
# group are the cluster's voters, so add new groups at the end.
groups:
  - name: broker-a
    replicas: 3

# Flags of `kerolox serve`, without the dashes: for example `retention: 24h` or `retention-size: 15GiB`.
settings:
  # Without this or a CPU limit, a pod would start a shard for nearly every core of its machine.
  shards: 2

# The volume of each pod. Kubernetes does not let a StatefulSet change these two afterwards.
storage:
  size: 20Gi
  # Empty means the cluster's default class.
  className: ""

# The broker's memory budget is three quarters of the limit, and at most 1GiB unless `settings.memory` gives more.
resources:
  requests:
    cpu: "1"
    memory: 1536Mi
  limits:
    memory: 1536Mi

security:
  # The accounts and their rights, as in docs/guides/security.md. Each gets a generated secret. Set one to null to remove it.
  # `kerolox` commands that run in a pod use the account `admin`.
  accounts:
    admin:
      topics: {admin: ["*"]}
      groups: {admin: ["*"]}
      cluster: [admin]
    app:
      topics: {send: ["*"], consume: ["*"]}
      groups: {consume: ["*"]}
  # Go's pull consumer needs this, because it does not sign its route lookups.
  publicRoutes: false
  # A Secret of your own in place of the generated one, with the keys acl.toml, peer-secret, http-token and
  # account-admin. Tools that render the chart without a cluster need it, or they make new secrets each time.
  existingSecret: ""
  # Serves clients that have no account, so anyone who can reach the Services can send, read and delete everything.
  allowAnonymous: false

tls:
  # A Secret with the keys tls.crt, tls.key and ca.crt. With it, clients and the links between nodes use TLS.
  existingSecret: ""

# A way in for clients outside the cluster. All clients then get these addresses in their routes.
external:
  # None, LoadBalancer or NodePort.
  type: None
  # The host at which clients reach a pod. {pod} stands for the pod's name, as in "{pod}.mq.example.com".
  # With NodePort, one host that leads to any machine of the cluster serves all pods.
  host: ""
  # The hosts of single pods, by pod name, in place of `host`.
  hosts: {}
  # With NodePort, the name server has this port, and gRPC the next.
  # Pod P of group G, counted from 0, has this port + 40 G + 4 P + 4.
  firstNodePort: 30900
  # For the Service of each pod. In a value, {pod} stands for the pod's name and {host} for its host.
  annotations: {}
  # For the name server's Service.
  nameServerAnnotations: {}
  # These must include the pods, which relay to each other through the load balancers.
  loadBalancerSourceRanges: []

# The ServiceMonitor is made only where the cluster has the Prometheus operator's API.
serviceMonitor:
  enabled: true
  interval: 30s
  labels: {}

# A PrometheusRule with the alerts, for the Prometheus operator. The rules cover every Kerolox that Prometheus scrapes,
# so give them to one release only.
prometheusRule:
  # The text of the rules. Set it with `--set-file prometheusRule.rules=tools/prometheus/alerts.yml`.
  rules: ""
  labels: {}

# Keeps a group's pods apart. `required` needs a machine for each pod of a group, and `preferred` does not.
antiAffinity:
  mode: required
  topologyKey: kubernetes.io/hostname

# Lets a drain take only one pod of a group at a time.
disruptionBudget:
  enabled: true

# It must cover 5 s for the Services to drop the pod, a handover, and `relay-grace`, which is 35 s by default.
terminationGracePeriodSeconds: 60

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 10911
  runAsGroup: 10911
  fsGroup: 10911
  fsGroupChangePolicy: OnRootMismatch
  # This profile usually blocks io_uring, and the broker then does without. docs/guides/deploying.md says how to allow it.
  seccompProfile:
    type: RuntimeDefault

securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

clusterDomain: cluster.local
# The kind of address that pods have: IPv4 or IPv6.
ipFamily: IPv4
# Replaces the first part of every object's name, which by default comes from the release's name.
fullnameOverride: ""
extraEnv: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
nodeAffinity: {}
tolerations: []
topologySpreadConstraints: []
priorityClassName: ""
