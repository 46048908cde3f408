# The scoring service on a cluster of its own, for KubeRay 1.6 or later. docs/serving.md says what to fill in.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: gric-ray-service
  annotations:
    # A role that can read the detector and write the log.
    eks.amazonaws.com/role-arn: arn:aws:iam::111122223333:role/gric-ray-pods
---
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: gric-ray
spec:
  # The args are the flags of `gric-ray serve`.
  serveConfigV2: |
    logging_config:
      enable_access_log: false
    applications:
      - name: gric-ray
        route_prefix: /
        import_path: gric_ray.serving.application:build
        args:
          detector: s3://bucket/result
          out: s3://bucket/live
          gpus_per_actor: 1
          replicas: "1:4"
          batch_size: 64
          max_queue: 512
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      idleTimeoutSeconds: 300
    headGroupSpec:
      # The head offers no CPUs, so no model is loaded there.
      rayStartParams:
        num-cpus: "0"
        num-gpus: "0"
        disable-usage-stats: "true"
      template:
        spec:
          serviceAccountName: gric-ray-service
          restartPolicy: Never
          containers:
            - name: ray-head
              image: &image registry.example.com/gric-ray:0.2.0
              env: &environment
                # What clients send. The service does not start without it.
                - name: GRIC_RAY_TOKEN
                  valueFrom:
                    secretKeyRef: {name: gric-ray-clients, key: token}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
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
      # One GPU a pod, and cores to decode for it.
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: gric-ray-service
            restartPolicy: Never
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: *image
                env: *environment
                resources:
                  requests: {cpu: "11", memory: 40Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "11", memory: 40Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: shared-memory, mountPath: /dev/shm}
            volumes:
              - name: shared-memory
                emptyDir: {medium: Memory, sizeLimit: 14Gi}
