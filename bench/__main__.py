"""The entry point of `python -m bench`."""

import os
import sys

from bench.harness import cli
from bench.harness.errors import BenchError

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The contenders' processes share an accelerator.
options = cli.parse(sys.argv[1:])
if options.quick:  # Its time goes into compiling.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
try:
    cli.run(options)
except BenchError as error:
    sys.exit(f"error: {error}")
