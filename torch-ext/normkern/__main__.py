"""`python -m normkern` runs `doctor()`."""

import argparse
import sys

from . import doctor

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m normkern", description="Checks and times normkern on this machine."
    )
    parser.add_argument("--device", help="such as cuda:1 or cpu; default: the GPU, if there is one")
    sys.exit(0 if doctor(parser.parse_args().device) else 1)
