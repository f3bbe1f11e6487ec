# Scaling and the no-workers alert both rest on the exporter, so there are two. It is given no API key.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepfleet-exporter
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: stepfleet-exporter
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stepfleet-exporter
    spec:
      automountServiceAccountToken: false
      # A Service named stepfleet-metrics would otherwise overwrite STEPFLEET_METRICS_PORT.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: stepfleet-exporter
      containers:
        - name: exporter
          image: stepfleet
          args: [exporter]
          envFrom:
            - secretRef: {name: stepfleet-redis}
          ports:
            - {name: metrics, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          # This does not depend on Redis or the provider, so their outages restart nothing.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          resources:
            requests: {cpu: 50m, memory: 128Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: stepfleet-exporter
spec:
  maxUnavailable: 1
  # Pods that are not ready, as in a Redis outage, must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stepfleet-exporter
