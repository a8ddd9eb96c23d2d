"""Build the dataset repository `artlang` in a folder, or publish it as NAMESPACE/artlang."""

import sys
from pathlib import Path

from tilt_hf import TiltError
from tilt_hf.cli.arguments import Parser
from tilt_hf.cli.publish import add_dataset_flags, add_repo_flags, chosen_configs, push_configs
from tilt_hf.hub.push_dataset import build_dataset


def main() -> None:
    parser = Parser(description=__doc__)
    where = parser.add_mutually_exclusive_group(required=True)
    parser.add_flag("output_dir", where, type=Path, help="build it here, to look at first")
    parser.add_flag("namespace", where, help="publish it under this user or organisation")
    add_repo_flags(parser)
    add_dataset_flags(parser)
    arguments = parser.parse_args(sys.argv[1:])
    if arguments.output_dir:
        build_dataset(chosen_configs(arguments), arguments.output_dir, print)
    else:
        push_configs(arguments, f"{arguments.namespace}/artlang")


if __name__ == "__main__":
    try:
        main()
    except TiltError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
