"""`accelerate launch training_scripts/pretrain.py`, with the flags of `tilt-hf pretrain`."""

import sys

from tilt_hf.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
