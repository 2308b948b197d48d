"""Check each op of a plug-in's device against the reference."""

import argparse

from forerun.backends.eager.conformance import check
from forerun.backends.eager.plugin import load_plugin


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", type=str.lower, help="of its entry point")


def run(args: argparse.Namespace) -> int:
    findings = list(check(args.name, load_plugin(args.name)))
    if not findings:
        raise ValueError(f"the device {args.name} has no ops")
    for op, dtype, error, fault in findings:
        print(f"{op:<18}{dtype:<10}error {error:<10.1e}{f'FAILED, {fault}' if fault else 'ok'}")
    return int(any(finding.fault for finding in findings))
