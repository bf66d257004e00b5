"""Run `python -m bench` in this process."""

from bench.harness import cli


def bench(*arguments):
    cli.run(cli.parse([str(argument) for argument in arguments]))
