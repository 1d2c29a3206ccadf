# Several nodes, with the JobSet controller: kubectl apply -f deploy/kubernetes-jobset.yaml
# Set the image, the arguments and the number of nodes first. docs/schedulers.md explains the rest.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: dalsegno
spec:
  network: {enableDNSHostnames: true, publishNotReadyAddresses: true}
  failurePolicy:
    maxRestarts: 20
    rules:
      - name: wrong_setting
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
      - name: anything_else
        action: RestartJobSet
  replicatedJobs:
    - name: node
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          completions: 4  # the number of nodes, as in the next line and in --nodes
          parallelism: 4
          backoffLimit: 0  # one failed pod restarts them all
          podFailurePolicy:
            rules:
              - action: FailJob  # a setting or an input is wrong
                onExitCodes: {containerName: train, operator: In, values: [2]}
              - action: Ignore  # stopped on request: all pods exit with 75, and all are replaced
                onExitCodes: {containerName: train, operator: In, values: [75]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 330  # more than --grace
              containers:
                - name: train
                  image: registry.example.com/dalsegno:latest
                  command: [dalsegno, train]  # no shell in between, so that the launcher gets SIGTERM
                  args:
                    - 7b
                    - data.path=s3://bucket/data
                    - save_folder=s3://bucket/7b
                    - --grace=300
                    - --max-restarts=3
                    - --nodes=4
                    - --node-rank=$(NODE_INDEX)
                    - --master-addr=dalsegno-node-0-0.dalsegno  # JOBSET-node-0-0.JOBSET
                    - --master-port=29500
                  env:
                    - name: NODE_INDEX
                      valueFrom:
                        fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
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
