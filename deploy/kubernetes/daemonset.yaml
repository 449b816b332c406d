# One server on each node, for shared memory. A client's pod mounts the host's /run/clinfer at the same
# path, has 10001 among its supplementalGroups, and connects to clinfer-node:8001.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: clinfer-node
spec:
  selector:
    matchLabels: { app.kubernetes.io/name: clinfer-node }
  template:
    metadata:
      labels: { app.kubernetes.io/name: clinfer-node }
    spec:
      # Otherwise a Service named clinfer sets CLINFER_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 35
      securityContext:
        supplementalGroups: [109] # the nodes' render group: stat -c %g /dev/dri/renderD128
      initContainers:
        - name: own-socket-folder # a host's folder is made for root
          image: clinfer:0.1.0
          command: [chown, "10001:10001", /run/clinfer]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [CHOWN] }
          volumeMounts:
            - { name: socket, mountPath: /run/clinfer }
      containers:
        - name: server
          image: clinfer:0.1.0
          # With no CPU limit, the default for --workers would follow the node's cores.
          args: [serve, /models, --http-port=8000, --workers=2, --log-format=json, --socket-group=clinfer]
          env:
            - name: CLINFER_TOKEN
              valueFrom: { secretKeyRef: { name: clinfer, key: token } }
            - { name: CLINFER_DEVICE, value: gpu } # with no GPU it stops, and does not use the CPU
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - { name: http, containerPort: 8000 }
            - { name: grpc, containerPort: 8001 }
            - { name: metrics, containerPort: 8002 }
          # Health is NOT_SERVING until the models are compiled and warm.
          startupProbe: { grpc: { port: 8001 }, periodSeconds: 2, failureThreshold: 300 }
          readinessProbe: { grpc: { port: 8001 }, periodSeconds: 5, timeoutSeconds: 3 }
          livenessProbe: { grpc: { port: 8001 }, periodSeconds: 20, timeoutSeconds: 10 }
          # Leave the Service before refusing requests.
          lifecycle: { preStop: { exec: { command: [sleep, "5"] } } }
          resources:
            requests: { cpu: "2", memory: 2Gi }
            limits:
              memory: 4Gi
              gpu.intel.com/i915: 1 # your device plugin's name for a GPU, such as amd.com/gpu or nvidia.com/gpu
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
            seccompProfile: { type: RuntimeDefault }
          volumeMounts:
            - { name: models, mountPath: /models, readOnly: true }
            - { name: cache, mountPath: /var/cache/clinfer }
            - { name: socket, mountPath: /run/clinfer }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: models, persistentVolumeClaim: { claimName: clinfer-models, readOnly: true } }
        - { name: cache, emptyDir: {} }
        - { name: socket, hostPath: { path: /run/clinfer, type: DirectoryOrCreate } }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: clinfer-node
spec:
  selector: { app.kubernetes.io/name: clinfer-node }
  ports:
    - { name: http, port: 8000, targetPort: http }
    - { name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c }
    - { name: metrics, port: 8002, targetPort: metrics }
  internalTrafficPolicy: Local
