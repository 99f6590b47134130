#!/usr/bin/env python
"""Train AOD-Net's weights on synthetic haze."""

import argparse
from functools import partial
from pathlib import Path

from aod_training.training import find_images, measure_dehazing_gain, train_aod
from uw_d2.cli.output import exit_on_user_error
from uw_d2.enhance.aod import apply_weights, load_weights
from uw_d2.errors import UserError

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "image_directories", type=Path, nargs="+", help="directories of underwater images"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help="a new .npz file")
    parser.add_argument(
        "--held-out", type=Path, help="a directory of images to measure the PSNR gain on"
    )
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    with exit_on_user_error():
        if args.output.exists():
            raise UserError(
                f"--output {args.output} already exists. Expected the path of a new file."
            )
        held_out_paths = find_images(args.held_out) if args.held_out else []
        train_aod(args.image_directories, args.output, args.steps, args.seed)
        if held_out_paths:
            gain = measure_dehazing_gain(
                partial(apply_weights, weights=load_weights(args.output)), held_out_paths
            )
            print(f"PSNR gain on {len(held_out_paths)} held-out images: {gain:.2f} dB")
