"""The entry point of `python -m bench`."""

import sys

import jax

from bench import cli
from bench.errors import BenchError

options = cli.parse(sys.argv[1:])
jax.config.update("jax_num_cpu_devices", options.devices)
try:
    cli.run(options)
except BenchError as error:
    sys.exit(f"error: {error}")
