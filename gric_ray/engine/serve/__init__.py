"""Runs a service on Ray Serve: the replicas that score images, and the ingress in front of them."""
