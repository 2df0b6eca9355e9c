"""`python -m charcnn_ext.train`, the same as `charcnn train`; torchrun starts this module."""

import sys

from charcnn_ext.cli.train import main

if __name__ == "__main__":
    main(sys.argv[1:])
