# Two gateways in front of a Deployment of Dubbo providers. Consumers dial orders:20880.
#
#   kubectl create secret generic ebbgate --from-literal=token="$(openssl rand -hex 16)"
#   kubectl apply -f kubernetes.yaml
#
# The provider's image needs the binary too: COPY --from=ebbgate:0.1.0 /usr/bin/ebbgate /usr/bin/
apiVersion: v1
kind: ConfigMap
metadata:
  name: ebbgate
data:
  ebbgate.toml: |
    state_dir = "/var/lib/ebbgate/state"

    [admin]
    listen = "0.0.0.0:9900"
    probes = "0.0.0.0:9901"
    # The NetworkPolicy below keeps all but the providers away. Or set admin.tls.
    allow_plaintext = true

    [listener.rpc]
    listen = "0.0.0.0:20880"
    protocol = "dubbo"
    pool = "orders"

    [pool.orders.discovery]
    dns = "orders-pods.default.svc.cluster.local:20880"

    [drain]
    # A stopping gateway serves on for this long, while its Service forgets it.
    announce = "5s"
    timeout = "20s"

    [kernel]
    # Every call passes through the proxy here, so the pod needs no privileges.
    mode = "off"

    [log]
    format = "json"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: ebbgate
spec:
  replicas: 2
  selector:
    matchLabels: { app: ebbgate }
  template:
    metadata:
      labels: { app: ebbgate }
    spec:
      terminationGracePeriodSeconds: 30
      containers:
        - name: ebbgate
          image: ebbgate:0.1.0
          env:
            - name: EBBGATE_TOKEN
              valueFrom:
                secretKeyRef: { name: ebbgate, key: token }
          ports:
            - { name: rpc, containerPort: 20880 }
            - { name: admin, containerPort: 9900 }
            - { name: probes, containerPort: 9901 }
          readinessProbe:
            httpGet: { path: /ready, port: probes }
            periodSeconds: 2
          livenessProbe:
            httpGet: { path: /live, port: probes }
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: config, mountPath: /etc/ebbgate }
            - { name: state, mountPath: /var/lib/ebbgate }
      volumes:
        - name: config
          configMap: { name: ebbgate }
        - name: state
          emptyDir: {}
---
# What consumers dial.
apiVersion: v1
kind: Service
metadata:
  name: orders
spec:
  selector: { app: ebbgate }
  ports:
    - { name: rpc, port: 20880 }
---
# One name for all the gateways. It includes those that are stopping, which may still hold calls.
apiVersion: v1
kind: Service
metadata:
  name: ebbgate-admin
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: { app: ebbgate }
  ports:
    - { name: admin, port: 9900 }
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ebbgate
spec:
  podSelector:
    matchLabels: { app: ebbgate }
  ingress:
    - ports: [{ port: rpc }, { port: probes }]
    - ports: [{ port: admin }]
      from:
        - podSelector:
            matchLabels: { app: orders }
---
# One name for all the providers, from which the gateways discover them.
apiVersion: v1
kind: Service
metadata:
  name: orders-pods
spec:
  clusterIP: None
  selector: { app: orders }
  ports:
    - { name: rpc, port: 20880 }
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: orders
spec:
  replicas: 3
  # Longer than the cluster's DNS cache, so that the gateways know a new pod before an old one goes.
  minReadySeconds: 40
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app: orders }
  template:
    metadata:
      labels: { app: orders }
    spec:
      # Covers the drain's 30 s, and the provider's own shutdown after it.
      terminationGracePeriodSeconds: 45
      containers:
        - name: orders
          image: orders:1.0.0
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - { name: EBBGATE_ADMIN, value: "ebbgate-admin:9900" }
            - name: EBBGATE_TOKEN
              valueFrom:
                secretKeyRef: { name: ebbgate, key: token }
          ports:
            - { name: rpc, containerPort: 20880 }
          readinessProbe:
            tcpSocket: { port: rpc }
          lifecycle:
            # Returns the moment that the last call has finished, at every gateway. TERM follows.
            preStop:
              exec:
                command: [sh, -c, 'ebbgate drain "$POD_IP" --force --until gone --timeout 30s']
