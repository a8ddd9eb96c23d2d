"""`python -m tilt_hf`, and so `accelerate launch -m tilt_hf`, is the command `tilt-hf`."""

from tilt_hf.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
