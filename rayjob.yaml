# One job on a cluster of its own, for KubeRay 1.5.1 or later. docs/deploying.md says what to fill in.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gric-ray
  annotations:
    # A role that can read the sources and write the output.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/gric-ray-pods
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: gric-ray
spec:
  # KubeRay does not tell a job which pods it can add, so the last two flags do: one actor a GPU, up to maxReplicas.
  entrypoint: >-
    gric-ray run --id s3://bucket/trusted --score new=s3://bucket/incoming --out s3://bucket/result
    --gpus-per-actor 1 --actors 1:8
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 60
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      # Nothing on offer: the head runs the driver and nothing else.
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          serviceAccountName: gric-ray
          restartPolicy: Never
          containers:
            - name: ray-head
              image: &image registry.example.com/gric-ray:0.2.0
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            # Ray's object store, which takes 30% of the pod's memory.
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 6Gi}
    workerGroupSpecs:
      # One GPU a pod, and cores to decode for it. Four fit on a g6.12xlarge, or one on a g6.4xlarge.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: gric-ray
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                resources:
                  requests: {cpu: "11", memory: 40Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "11", memory: 40Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 14Gi}
