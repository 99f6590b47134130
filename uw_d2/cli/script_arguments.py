"""The command line of ``tools/train_net.py``."""

import argparse

import torch
from detectron2.engine import default_argument_parser

from uw_d2.cli.options import IMPORT_HELP, MINUTES_HELP


def parse_script_arguments() -> argparse.Namespace:
    """Parse Detectron2's usual arguments, ``--import`` and ``--minutes``."""
    parser = default_argument_parser("Example: %(prog)s --config-file configs/fw.yaml --minutes 10")
    parser.add_argument(
        "--import", dest="imports", action="append", metavar="FILE|MODULE", help=IMPORT_HELP
    )
    parser.add_argument("--minutes", type=float, help=MINUTES_HELP)
    args: argparse.Namespace = parser.parse_args()
    if not args.config_file:
        parser.error("--config-file is required")
    if args.num_gpus * args.num_machines > 1 and args.num_gpus > torch.cuda.device_count():
        parser.error(
            f"--num-gpus is {args.num_gpus}, but this machine has {torch.cuda.device_count()}. "
            "For several CPU processes, start this script with torchrun."
        )
    return args
