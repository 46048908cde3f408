# An autoscaling GPU cluster on AWS. Run `ray up cluster.yaml` from the checkout; docs/cluster.md has the rest.
cluster_name: gric-ray
max_workers: 8
idle_timeout_minutes: 5
auth_mode: token

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py311-gpu
  container_name: ray
  run_options: ["--ulimit nofile=65536:65536"]

head_node_type: head
available_node_types:
  head:
    # No CPUs on offer: the head runs the driver and nothing else.
    resources: {CPU: 0}
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    # Four L4 GPUs and 48 cores; the cores decode. One node stays up, so a job finds GPUs when it starts.
    min_workers: 1
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g6.12xlarge
      BlockDeviceMappings: *disk

file_mounts:
  /home/ray/gric-ray: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [".gitignore"]

setup_commands:
  # From a copy, because the mount belongs to another user.
  - rm -rf /tmp/gric-ray && cp -r /home/ray/gric-ray /tmp/gric-ray && pip install "/tmp/gric-ray[heic]"

# The dashboard accepts jobs, so it listens on the head's loopback only: reach it with `ray dashboard cluster.yaml`.
head_start_ray_commands:
  - ray stop
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
