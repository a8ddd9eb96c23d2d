"""Build the repository of artificial languages in a folder, or publish it as NAMESPACE/artlang."""

import sys

from tilt_hf.cli.publish import dataset_script

if __name__ == "__main__":
    sys.exit(dataset_script("artlang", __doc__, sys.argv[1:]))
