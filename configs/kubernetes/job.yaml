# A job of two pods; docs/clusters/schedulers.md has the commands. Put in your image, arguments and resources.
apiVersion: v1
kind: Secret
metadata:
  name: dtrain
# It is empty, so that no job runs with a published secret. The pods wait until it has the key `secret`.
type: Opaque
---
# This gives each pod a name: dtrain-0.dtrain, dtrain-1.dtrain and so on.
apiVersion: v1
kind: Service
metadata:
  name: dtrain
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: dtrain
---
# The run directory, which is to outlive the pods.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: dtrain-runs
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dtrain
spec:
  completionMode: Indexed
  # These two and --nnodes must agree.
  completions: 2
  parallelism: 2
  # dtrain restarts ranks by itself, so this counts only pods that end.
  backoffLimit: 6
  # A pod's successor would be refused while that pod still holds its node rank.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
      # A bad command line, config or data file would be the same in a new pod.
      - action: FailJob
        onExitCodes: {operator: In, values: [2]}
  template:
    spec:
      subdomain: dtrain
      restartPolicy: Never
      terminationGracePeriodSeconds: 150
      containers:
        - name: dtrain
          image: your-image-with-dtrain
          workingDir: /workspace
          command: [dtrain, launch]
          args:
            - --nnodes=2
            - --master-addr=dtrain-0.dtrain
            - --run-dir=runs/dtrain
            - --resume
            - --nproc-per-node=auto
            - --max-restarts=3
            - --shutdown-timeout=120
            - configs/smoke.yaml
          env:
            - name: DTRAIN_SECRET
              valueFrom:
                secretKeyRef: {name: dtrain, key: secret}
            - name: TORCHELASTIC_HEALTH_CHECK_PORT
              value: "29600"
          livenessProbe:
            httpGet: {path: /, port: 29600}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            limits:
              nvidia.com/gpu: 1
          volumeMounts:
            - {name: runs, mountPath: /workspace/runs}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: dtrain-runs}
        # A container's own 64 MiB are too little for NCCL and for a DataLoader's workers.
        - name: shared-memory
          emptyDir: {medium: Memory}
