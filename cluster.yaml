# An autoscaling GPU cluster on AWS. Make the two roles in docs/deploying.md, then `ray up cluster.yaml` in the checkout.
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
      IamInstanceProfile: {Name: gric-ray-head}
      # EC2 looks up the region's current image, which has Docker and a driver for CUDA 13. Ray's default is too old.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      # The role's credentials come from here. Ray's container is on the host's network, so one hop reaches them.
      MetadataOptions: &metadata {HttpEndpoint: enabled, HttpTokens: required}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3}
  gpu:
    # Four L4 GPUs and 48 cores; the cores decode. `ray up` fills in the resources from the instance type.
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: g6.12xlarge
      IamInstanceProfile: {Name: gric-ray-worker}
      ImageId: *image
      MetadataOptions: *metadata
      BlockDeviceMappings: *disk

file_mounts:
  /home/ray/gric-ray: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [".gitignore"]

# All three lists are given, or Ray adds its own: a nightly Ray, and a boto3 chosen without regard to s3fs.
setup_commands:
  # From a copy, because the mount belongs to another user.
  - rm -rf /tmp/gric-ray && cp -r /home/ray/gric-ray /tmp/gric-ray
  # The autoscaler needs boto3. One call, so that it and s3fs agree on botocore; the `aws` extra gives its version.
  # torchvision is for --gpu-decode. The head needs it too, because a job checks there before it asks for GPU nodes.
  - pip install torch==2.13.0 torchvision==0.28.0 boto3 "/tmp/gric-ray[aws,codecs,heic,serve]"
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  # The dashboard accepts jobs, so it listens on the head's loopback only: reach it with `ray dashboard cluster.yaml`.
  - >-
    ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=127.0.0.1
    --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076
