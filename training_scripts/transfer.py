"""`accelerate launch training_scripts/transfer.py`, with the flags of `tilt-hf transfer`."""

import sys

from tilt_hf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["transfer", *sys.argv[1:]]))
