# One node: kubectl apply -f deploy/kubernetes-job.yaml
# Set the image and the arguments first. docs/schedulers.md explains the rest.
apiVersion: batch/v1
kind: Job
metadata:
  name: dalsegno
spec:
  backoffLimit: 6  # for failures that no rule below matches, such as exit codes 1 and 69
  podReplacementPolicy: Failed  # the next pod starts only when this one has saved and exited
  podFailurePolicy:
    rules:
      - action: FailJob  # a setting or an input is wrong
        onExitCodes: {containerName: train, operator: In, values: [2]}
      - action: Ignore  # stopped on request
        onExitCodes: {containerName: train, operator: In, values: [75]}
      - action: Ignore  # preempted or evicted
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 330  # more than --grace
      containers:
        - name: train
          image: registry.example.com/dalsegno:latest
          command: [dalsegno, train]  # no shell in between, so that the launcher gets SIGTERM
          args: [1b, "data.path=s3://bucket/data", "save_folder=s3://bucket/1b", --grace=300, --max-restarts=3]
          envFrom:
            - secretRef: {name: dalsegno-store, optional: true}  # the store's credentials
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: shared-memory, mountPath: /dev/shm}  # NCCL needs more than a container's 64 MB
            - {name: cache, mountPath: /cache}
      volumes:
        - {name: shared-memory, emptyDir: {medium: Memory}}
        - {name: cache, emptyDir: {}}
