"""Starts or joins Ray, sizes the work to the cluster, and runs plain tasks on it."""
