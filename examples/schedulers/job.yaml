apiVersion: v1
kind: Service
metadata: {name: train}
spec:  # Gives pod 0 the name train-0.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {batch.kubernetes.io/job-name: train}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 400  # One failure restarts every pod's trainer, and each restart counts.
  podReplacementPolicy: Failed  # A new pod starts only once the old one has gone.
  template:
    spec:
      subdomain: train
      restartPolicy: OnFailure  # The trainer restarts in its pod, and finds the agent's memory.
      terminationGracePeriodSeconds: 180
      volumes:
        - {name: sockets, emptyDir: {}}
        - {name: nvme, hostPath: {path: /mnt/nvme/ckpt, type: DirectoryOrCreate}}
      initContainers:
        - name: agent
          image: IMAGE
          restartPolicy: Always  # A sidecar: started first, stopped last.
          command: [mithril, agent, "s3://bucket/run-7"]
          resources: {limits: {memory: 80Gi}}  # The slots are charged here.
          env: &env
            - {name: MITHRIL_START_AGENT, value: "0"}
            - {name: MITHRIL_SOCKET_DIR, value: /sockets}
            - {name: MITHRIL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: MITHRIL_RACK, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          volumeMounts: &mounts
            - {name: sockets, mountPath: /sockets}
            - {name: nvme, mountPath: /nvme}  # For local_dir.
      containers:
        - name: trainer
          image: IMAGE
          command: [/entrypoint.sh, torchrun]
          args:
            - --nnodes=4
            - --nproc-per-node=8
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - train.py
            - s3://bucket/run-7
          resources: {limits: {nvidia.com/gpu: 8}}
          env: *env
          volumeMounts: *mounts
