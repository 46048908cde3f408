"""`gric-ray serve`: scores uploaded images over HTTP. `service.py` starts it, and `gateway.py` answers requests."""
