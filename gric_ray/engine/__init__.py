"""The one layer that knows Ray. Each stage takes frozen values and spreads its work over the cluster."""
