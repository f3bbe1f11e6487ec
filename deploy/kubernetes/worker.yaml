apiVersion: apps/v1
kind: Deployment
metadata:
  name: stepfleet-worker
spec:
  # No `replicas`: KEDA sets it.
  strategy:
    rollingUpdate: {maxSurge: 25%, maxUnavailable: 0}
  selector:
    matchLabels:
      app.kubernetes.io/name: stepfleet-worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: stepfleet-worker
    spec:
      # Longer than STEPFLEET_GRACE, so that the worker can hand back what it did not finish.
      terminationGracePeriodSeconds: 45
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
              app.kubernetes.io/name: stepfleet-worker
      containers:
        - name: worker
          image: stepfleet
          args: [worker]
          envFrom:
            - secretRef: {name: stepfleet-redis}
            - secretRef: {name: stepfleet-worker}
            - configMapRef: {name: stepfleet-worker}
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
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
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
  name: stepfleet-worker
spec:
  maxUnavailable: 25%
  # Pods that are not ready, as in a Redis outage, must not block a node's drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      app.kubernetes.io/name: stepfleet-worker
