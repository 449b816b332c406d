# For an InferenceService with `runtime: clinfer` and `protocolVersion: grpc-v2`. Needs the Secret "clinfer".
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
      ports:
        - { name: h2c, containerPort: 8001, protocol: TCP }
      readinessProbe: { grpc: { port: 8001 }, periodSeconds: 5, timeoutSeconds: 3 }
      resources:
        requests: { cpu: "2", memory: 2Gi }
        limits: { cpu: "2", memory: 4Gi }
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        capabilities: { drop: [ALL] }
