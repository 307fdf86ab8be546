"""As a command's `module`: runs eftdist in an interpreter that has imported nothing yet."""

import os
import sys


def main():
    os.execv(sys.executable, [sys.executable, "-m", "eftdist", *sys.argv[1:]])
