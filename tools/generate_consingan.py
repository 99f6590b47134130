#!/usr/bin/env python
"""Generate images with ConSinGAN. Takes the arguments of `uw-d2 generate`."""

import typer

from uw_d2.cli.dataset_commands import run_generate
from uw_d2.cli.output import exit_on_user_error

if __name__ == "__main__":
    with exit_on_user_error():
        typer.run(run_generate)
