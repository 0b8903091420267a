# Two replicas of the log enclave. Needs Intel's SGX device plugin with its admission webhook, and
# aesmd on each SGX node. See docs/guides/replicas.md.
apiVersion: v1
kind: Service
metadata:
  name: sentinel-enclave
spec:
  # Gives each replica a name of its own, under which auditors reach its reports.
  clusterIP: None
  # HAProxy checks health itself.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: sentinel-enclave
  ports:
    - {name: grpc, port: 50051}
    - {name: relay, port: 50053}
    - {name: metrics, port: 9464}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: sentinel-enclave
spec:
  serviceName: sentinel-enclave
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: sentinel-enclave
  template:
    metadata:
      labels:
        app.kubernetes.io/name: sentinel-enclave
      annotations:
        # The webhook then mounts the node's /var/run/aesmd.
        sgx.intel.com/quote-provider: aesmd
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 320
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        # The group that owns /dev/sgx_enclave on your nodes. Its number differs between
        # installations: put here what `stat -c %g /dev/sgx_enclave` prints on each of them.
        supplementalGroups: [109]
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: sentinel-enclave
      containers:
        - name: enclave
          image: backdoor-sentinel
          # After the image's own: the runtime, the address and the state folder.
          args:
            - /cards/provider.card
            - /cards/auditor.card
            - --pccs=$(PCCS)
            - --metrics=0.0.0.0:9464
            - --grace=300
            - --json
          envFrom:
            - configMapRef: {name: sentinel-settings}
          ports:
            - {name: grpc, containerPort: 50051}
            # Only beside the log enclave.
            - {name: relay, containerPort: 50053}
            - {name: metrics, containerPort: 9464}
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits:
              # The build's --memory-gib. For this, the webhook adds sgx.intel.com/enclave.
              sgx.intel.com/epc: 4Gi
          startupProbe:
            grpc: {port: 50051}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            grpc: {port: 50051}
            timeoutSeconds: 10
          # Ends a frozen enclave, for which a client behind the proxy would wait.
          livenessProbe:
            grpc: {port: 50051}
            timeoutSeconds: 10
            periodSeconds: 20
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sentinel}
            - {name: cards, mountPath: /cards, readOnly: true}
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: cards, configMap: {name: sentinel-cards}}
        - {name: scratch, emptyDir: {}}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: sentinel-enclave
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: sentinel-enclave
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: sentinel-enclave
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: sentinel-enclave
  ingress:
    - ports: [{port: grpc}, {port: relay}]
      from:
        - podSelector:
            # Not matchLabels, which the inspection's kustomization would rewrite.
            matchExpressions:
              - {key: app.kubernetes.io/name, operator: In, values: [sentinel-proxy]}
    - ports: [{port: metrics}]
      from:
        - namespaceSelector: {}
