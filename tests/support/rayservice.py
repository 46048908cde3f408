"""Deploys the service from a Ray Serve config, as KubeRay does, and removes it when a line is typed.

usage: python -m tests.support.rayservice PORT ARGS
"""

import ast
import sys
import time

import yaml
from ray import serve
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema

from gric_ray.engine.cluster.session import session
from tests.support.data import ROOT


def serve_config():
    *_, service = yaml.safe_load_all((ROOT / "rayservice.yaml").read_text())
    return yaml.safe_load(service["spec"]["serveConfigV2"])


if __name__ == "__main__":
    (application,) = serve_config()["applications"]
    with session(None):
        serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
        config = ServeDeploySchema(applications=[application | {"args": ast.literal_eval(sys.argv[2])}])
        _get_global_client().deploy_apps(config)
        while (status := serve.status().applications[application["name"]]).status != "RUNNING":
            assert status.status != "DEPLOY_FAILED", status
            time.sleep(0.2)
        print("running", flush=True)
        input()
        serve.delete(application["name"])
