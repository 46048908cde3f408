#!/usr/bin/env python3
"""`gric-ray run` as a script, for `python jobs/fit_and_score.py` and `ray job submit`. With no flags, the demo."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    # This checkout's code, for the driver and for the workers of a local Ray.
    checkout = str(Path(__file__).resolve().parents[1])
    sys.path.insert(0, checkout)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [checkout, os.environ.get("PYTHONPATH")]))

    from gric_ray.cli import main

    sys.exit(main(["run", *sys.argv[1:]] if sys.argv[1:] else ["demo"]))
