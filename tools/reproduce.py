#!/usr/bin/env python
"""Run the papers' tables as studies. Repeat the command to resume, or to add seeds."""

import argparse
from pathlib import Path

from reproduction.runner import STUDIES, Reproduction
from uw_d2.cli.output import exit_on_user_error
from uw_d2.data.catalog import get_datasets_root

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", help=f"default: all of {', '.join(STUDIES)}")
    parser.add_argument("-o", "--output", type=Path, required=True)
    root = get_datasets_root()
    parser.add_argument(
        "--objects", type=Path, default=root / "urpc", help="dataset of the p1 studies"
    )
    parser.add_argument(
        "--masks", type=Path, default=root / "suim", help="dataset of the p2 studies"
    )
    parser.add_argument("--steps", type=int, help="per run; default: the paper's schedule")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--light", action="store_true", help="MobileNets instead of ResNet-50")
    parser.add_argument("--few", type=int, default=30, help="training images in p1-scenes")
    parser.add_argument("--jobs", type=int, default=1, help="concurrent runs")
    parser.add_argument(
        "--set", nargs="+", default=[], metavar="KEY VALUE", help="config overrides for every run"
    )
    args = parser.parse_args()
    reproduction = Reproduction(
        args.output, args.objects, args.masks, args.steps, args.light, args.few, tuple(args.set)
    )
    with exit_on_user_error():
        for report in reproduction.run_studies(args.studies or STUDIES, args.seeds, args.jobs):
            print(report.to_markdown())
