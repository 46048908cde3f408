"""Keeps the replicas of a local service off the network."""

import ray
from ray._common.network_utils import build_address
from ray._common.tls_utils import add_port_to_grpc_server
from ray.serve._private import replica

from gric_ray.io.web import is_loopback


def keep_replica_on_loopback() -> None:
    """Call this in a replica's constructor. It changes nothing on a node that other machines can reach.

    After the constructor, Ray Serve opens a gRPC port on every interface, and has no setting for that.
    """
    node = ray.util.get_node_ip_address()
    if is_loopback(node):
        replica.add_port_to_grpc_server = lambda server, _: add_port_to_grpc_server(server, build_address(node, 0))
