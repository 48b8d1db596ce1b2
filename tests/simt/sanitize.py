"""Runs pytest with the executor under AddressSanitizer: `python -m tests.simt.sanitize [pytest's arguments]`."""

import os
import subprocess
import sys

from .build import build


def library(name):
    return subprocess.check_output([os.environ.get("CXX", "c++"), f"-print-file-name={name}"], text=True).strip()


if __name__ == "__main__":
    environment = {
        **os.environ,
        "CROWDOPS_TEST_EXECUTOR": str(build(sanitize=True)),
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",  # the second, for exceptions
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:malloc_context_size=2",
    }
    os.execve(sys.executable, [sys.executable, "-m", "pytest", "--capture=sys", *sys.argv[1:]], environment)
