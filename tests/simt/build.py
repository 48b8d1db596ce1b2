"""Builds the CUDA sources with the host compiler, against the executor."""

import fcntl
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def run(*command):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for cmake and ninja from pip
    done = subprocess.run(command, env={**os.environ, "PATH": path}, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")


def build(sanitize=False):
    """The path of the extension, brought up to date."""
    folder = ROOT / "build" / f"{'sanitized' if sanitize else 'executor'}-{sys.implementation.cache_tag}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        options = f"-DPython_EXECUTABLE={sys.executable}", f"-DCROWDOPS_SANITIZE={sanitize}", "-DCROWDOPS_CUDA=OFF"
        run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options)
        run("cmake", "--build", folder, "--parallel", str(os.cpu_count()))
    return folder / "executor" / f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"
