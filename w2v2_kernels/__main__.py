"""`python -m w2v2_kernels`."""

import sys

from .cli import main

sys.exit(main())
