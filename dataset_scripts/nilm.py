"""Build the repository of NILM tasks in a folder, or publish it as NAMESPACE/nilm."""

import sys

from tilt_hf.cli.publish import dataset_script

if __name__ == "__main__":
    sys.exit(dataset_script("nilm", __doc__, sys.argv[1:]))
