# Two workers. Build the image from the Dockerfile, and create the secret first:
#
#   kubectl create secret generic order-release \
#     --from-literal=database-url=… --from-literal=amqp-url=… --from-literal=token="$(openssl rand -hex 32)"
apiVersion: v1
kind: ConfigMap
metadata:
  name: order-release
data:
  # A mapping of the shop's own tables goes here too.
  config.toml: |
    database.url_file = "/run/secrets/order-release/database-url"
    broker.url_file = "/run/secrets/order-release/amqp-url"
    http.token_file = "/run/secrets/order-release/token"
    http.listen = "0.0.0.0:7370"
    log.format = "json"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: order-release
spec:
  replicas: 2
  selector:
    matchLabels: { app: order-release }
  template:
    metadata:
      labels: { app: order-release }
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "7370"
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: worker
          image: order-release:0.1.0
          args: [run, --config, /etc/order-release/config.toml]
          ports:
            - { name: http, containerPort: 7370 }
          # A restart does not help a worker whose database or broker is down, so only the readiness probe checks them.
          livenessProbe:
            httpGet: { path: /healthz, port: http }
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            timeoutSeconds: 3
          resources:
            requests: { cpu: 50m, memory: 64Mi }
            limits: { memory: 512Mi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/order-release, readOnly: true }
            - { name: secrets, mountPath: /run/secrets/order-release, readOnly: true }
      volumes:
        - name: config
          configMap: { name: order-release }
        - name: secrets
          secret: { secretName: order-release }
---
apiVersion: v1
kind: Service
metadata:
  name: order-release
spec:
  selector: { app: order-release }
  ports:
    - { name: http, port: 7370, targetPort: http }
