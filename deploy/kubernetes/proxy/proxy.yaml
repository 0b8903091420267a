# HAProxy before both enclaves and the relay, with deploy/haproxy.cfg. See docs/guides/replicas.md.
apiVersion: v1
kind: Service
metadata:
  name: sentinel-proxy
spec:
  type: LoadBalancer
  # Keeps the clients' addresses, by which HAProxy limits connections.
  externalTrafficPolicy: Local
  selector:
    app.kubernetes.io/name: sentinel-proxy
  ports:
    - {name: logs, port: 50051}
    - {name: inspections, port: 50052}
    - {name: letters, port: 50053}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sentinel-proxy
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: sentinel-proxy
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sentinel-proxy
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 320
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        fsGroup: 99
      containers:
        - name: haproxy
          image: haproxy:2.6
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            # HAProxy's resolver takes full names only.
            - {name: DOMAIN, value: $(NAMESPACE).svc.cluster.local}
            - name: SENTINEL_A
              value: sentinel-enclave-0.sentinel-enclave.$(DOMAIN):50051
            - name: SENTINEL_B
              value: sentinel-enclave-1.sentinel-enclave.$(DOMAIN):50051
            - name: SENTINEL_RELAY_A
              value: sentinel-enclave-0.sentinel-enclave.$(DOMAIN):50053
            - name: SENTINEL_RELAY_B
              value: sentinel-enclave-1.sentinel-enclave.$(DOMAIN):50053
            - name: SENTINEL_INSPECTION_A
              value: sentinel-enclave-inspection-0.sentinel-enclave-inspection.$(DOMAIN):50051
            - name: SENTINEL_INSPECTION_B
              value: sentinel-enclave-inspection-1.sentinel-enclave-inspection.$(DOMAIN):50051
          ports:
            - {name: logs, containerPort: 50051}
            - {name: inspections, containerPort: 50052}
            - {name: letters, containerPort: 50053}
          readinessProbe:
            tcpSocket: {port: logs}
          resources:
            requests: {cpu: 500m, memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: configuration, mountPath: /usr/local/etc/haproxy, readOnly: true}
            - {name: tls, mountPath: /etc/haproxy/sentinel, readOnly: true}
      volumes:
        - {name: configuration, configMap: {name: sentinel-proxy}}
        - {name: tls, secret: {secretName: sentinel-tls, defaultMode: 0440}}
