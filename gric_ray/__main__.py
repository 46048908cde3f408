import sys

from gric_ray.cli import main

sys.exit(main())
