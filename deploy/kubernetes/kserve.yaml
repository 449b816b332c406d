# For an InferenceService with `runtime: clinfer` and `protocolVersion: grpc-v2`, or with `runtime: clinfer-http`
# and `protocolVersion: v2`. They are apart because Knative routes to one port. Both need the Secret "clinfer".
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: clinfer
spec:
  supportedModelFormats:
    - { name: onnx, version: "1", autoSelect: false }
    - { name: tflite, autoSelect: false }
  protocolVersions: [grpc-v2]
  containers:
    - name: kserve-container
      image: clinfer:0.1.0
      # The port is explicit because a Service named clinfer sets CLINFER_PORT to a URL.
      args: [serve, /mnt/models, --port=8001, --log-format=json]
      env:
        - name: CLINFER_TOKEN
          valueFrom: { secretKeyRef: { name: clinfer, key: token } }
        - { name: CLINFER_DEVICE, value: gpu } # with no GPU it stops, and does not use the CPU
      terminationMessagePolicy: FallbackToLogsOnError
      ports:
        - { name: h2c, containerPort: 8001, protocol: TCP }
      readinessProbe: { grpc: { port: 8001 }, periodSeconds: 5, timeoutSeconds: 3 }
      resources:
        requests: { cpu: "2", memory: 2Gi }
        limits:
          cpu: "2"
          memory: 4Gi
          gpu.intel.com/i915: 1 # your device plugin's name for a GPU, such as amd.com/gpu or nvidia.com/gpu
      securityContext:
        runAsNonRoot: true
        # A runtime cannot give supplementalGroups.
        runAsUser: 10001
        runAsGroup: 109 # the nodes' render group: stat -c %g /dev/dri/renderD128
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
---
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: clinfer-http
spec:
  supportedModelFormats:
    - { name: onnx, version: "1", autoSelect: false }
    - { name: tflite, autoSelect: false }
  protocolVersions: [v2]
  containers:
    - name: kserve-container
      image: clinfer:0.1.0
      # The port is explicit because a Service named clinfer sets CLINFER_PORT to a URL.
      args: [serve, /mnt/models, --port=8001, --http-port=8080, --log-format=json]
      env:
        - name: CLINFER_TOKEN
          valueFrom: { secretKeyRef: { name: clinfer, key: token } }
        - { name: CLINFER_DEVICE, value: gpu } # with no GPU it stops, and does not use the CPU
      terminationMessagePolicy: FallbackToLogsOnError
      ports:
        - { name: http1, containerPort: 8080, protocol: TCP }
      readinessProbe: { httpGet: { path: /v2/health/ready, port: 8080 }, periodSeconds: 5, timeoutSeconds: 3 }
      resources:
        requests: { cpu: "2", memory: 2Gi }
        limits:
          cpu: "2"
          memory: 4Gi
          gpu.intel.com/i915: 1 # your device plugin's name for a GPU, such as amd.com/gpu or nvidia.com/gpu
      securityContext:
        runAsNonRoot: true
        # A runtime cannot give supplementalGroups.
        runAsUser: 10001
        runAsGroup: 109 # the nodes' render group: stat -c %g /dev/dri/renderD128
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
