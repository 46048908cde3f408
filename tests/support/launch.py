"""Takes cluster.yaml through `ray up`, a worker's launch and `ray down` on a simulated AWS, and saves what happened.

usage: python -m tests.support.launch REPORT.json, with no network. Only the steps over SSH are left out.
"""

import contextlib
import json
import os
import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import boto3
from botocore.exceptions import ClientError
from moto import mock_aws
from moto.core import enable_iam_authentication
from moto.iam.access_control import IAMPolicy, PermissionResult
from ray.autoscaler._private import commands
from ray.autoscaler._private.aws.node_provider import AWSNodeProvider
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig

ROOT = Path(__file__).parents[2]
CLUSTER = str(ROOT / "cluster.yaml")


def make_roles():
    """By the manual's own commands and policies."""
    manual = (ROOT / "docs/deploying.md").read_text()
    policies = re.findall(r"^`(\w+\.json)`.*?^```json\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    files = {f"file://{name}": text for name, text in policies}
    iam = boto3.client("iam")
    for line in re.findall(r"^aws iam (.*)", manual, re.MULTILINE):
        action, *words = shlex.split(line)
        pairs = zip(words[::2], words[1::2], strict=True)
        getattr(iam, action.replace("-", "_"))(**{k.title().replace("-", ""): files.get(v, v) for k, v in pairs})


def instances():
    """The living ones, by type."""
    found = {}
    for instance in boto3.resource("ec2").instances.all():
        if instance.state["Name"] == "terminated":
            continue
        profile = boto3.resource("iam").InstanceProfile(instance.iam_instance_profile["Arn"].rpartition("/")[2])
        found[instance.instance_type] = {
            "image": instance.image_id,
            "role": profile.roles[0].arn,
            "key": instance.key_name,
            "metadata": instance.metadata_options["HttpEndpoint"],
            "groups": [group["GroupId"] for group in instance.security_groups],
        }
    return found


def credentials(role):
    keys = boto3.client("sts").assume_role(RoleArn=role, RoleSessionName="node")["Credentials"]
    return {
        "aws_access_key_id": keys["AccessKeyId"],
        "aws_secret_access_key": keys["SecretAccessKey"],
        "aws_session_token": keys["SessionToken"],
    }


def allowed_calls(role):
    keys = credentials(role)
    s3, ec2 = boto3.client("s3", **keys), boto3.client("ec2", **keys)
    calls = {
        "write": lambda: s3.put_object(Bucket="bucket", Key="result/part", Body=b"1"),
        "read": lambda: s3.get_object(Bucket="bucket", Key="result/part"),
        "delete": lambda: s3.delete_object(Bucket="bucket", Key="result/part"),
        "write elsewhere": lambda: s3.put_object(Bucket="another", Key="part", Body=b"1"),
        "see instances": ec2.describe_instances,
    }
    allowed = []
    with enable_iam_authentication():
        for name, call in calls.items():
            with contextlib.suppress(ClientError):
                call()
                allowed.append(name)
    return allowed


def may(role, action, resource):
    """For permissions that AWS checks within another call, and moto does not."""
    policies = boto3.resource("iam").Role(role.rpartition("/")[2]).policies.all()
    verdicts = [IAMPolicy(json.dumps(p.policy_document)).is_action_permitted(action, resource) for p in policies]
    return PermissionResult.PERMITTED in verdicts and PermissionResult.DENIED not in verdicts


def up():
    """What Ray would have done on the head, and the config it would have left there."""
    seen = {}

    def updater(**plan):
        seen.update(plan, config=json.loads(Path(plan["file_mounts"]["~/ray_bootstrap_config.yaml"]).read_text()))
        return mock.Mock(exitcode=0)

    with mock.patch.object(commands, "NodeUpdaterThread", updater):
        commands.create_or_update_cluster(CLUSTER, None, None, False, False, yes=True, no_config_cache=True)
    return {name: seen[name] for name in ("config", "setup_commands", "ray_start_commands", "file_mounts")}


def add_worker(config, role):
    """As the autoscaler does, with no more than the head's permissions."""
    node = AutoscalingConfig(config, skip_content_hash=True).get_cloud_node_config("gpu")
    provider = AWSNodeProvider(config["provider"] | {"aws_credentials": credentials(role)}, config["cluster_name"])
    with enable_iam_authentication():
        provider.create_node(node, {"ray-node-type": "worker", "ray-user-node-type": "gpu"}, 1)
        (worker,) = provider.non_terminated_nodes({"ray-node-type": "worker"})
        provider.set_node_tags(worker, {"ray-node-status": "up-to-date"})
    return provider, worker


def launch():
    make_roles()
    for bucket in ("bucket", "another"):
        boto3.client("s3").create_bucket(Bucket=bucket)
    report = up() | {"after_up": instances()}
    (head,) = (node["role"] for node in report["after_up"].values())
    provider, worker_id = add_worker(report["config"], head)
    report["grown"] = instances()
    (node,) = (node for node in report["grown"].values() if node["role"] != head)
    roles = {"head": head, "worker": node["role"]}
    parameter = f"arn:aws:ssm:us-east-1::parameter{node['image'].removeprefix('resolve:ssm:')}"
    report["allowed"] = {name: allowed_calls(role) for name, role in roles.items()}
    for name, role in roles.items():
        checks = {f"pass {other}": ("iam:PassRole", arn) for other, arn in roles.items()}
        checks |= {"list": ("s3:ListBucket", "arn:aws:s3:::bucket"), "find image": ("ssm:GetParameters", parameter)}
        report["allowed"][name] += [check for check, request in checks.items() if may(role, *request)]
    rules = boto3.resource("ec2").SecurityGroup(node["groups"][0]).ip_permissions
    report["public_ports"] = [(rule.get("FromPort"), rule.get("ToPort")) for rule in rules if rule["IpRanges"]]

    with enable_iam_authentication():
        provider.terminate_nodes([worker_id])
    report["shrunk"] = instances()
    with mock.patch.object(commands, "exec_cluster"), mock.patch.object(commands, "POLL_INTERVAL", 0):
        commands.teardown_cluster(CLUSTER, True, False, None, False)
    return report | {"after_down": instances()}


if __name__ == "__main__":
    os.environ.pop("AWS_ENDPOINT_URL", None)  # moto answers only for AWS's own names
    os.environ |= {"AWS_DEFAULT_REGION": "us-east-1", "MOTO_EC2_LOAD_DEFAULT_AMIS": "false"}
    with mock_aws():
        Path(sys.argv[1]).write_text(json.dumps(launch()))
