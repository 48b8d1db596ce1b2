"""The executor catches faults that are planted in a real kernel, the transposition."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from .build import ROOT

DRIVER = """
#include <cstdio>
#include <numeric>
#include <vector>

int main() {
  constexpr int rows = 70, columns = 90;
  std::vector<int> from(rows * columns), to(rows * columns);
  std::iota(from.begin(), from.end(), 0);
  crowdops::transpose({from.data(), to.data(), 1, rows, columns}, crowdops::DType::Float32, nullptr);
  bool right = true;
  for (int i = 0; i < rows * columns; ++i) right = right && to[i] == i % rows * columns + i / rows;
  std::puts(right ? "right result" : "wrong result");
}
"""
FAULTS = {
    "none": ("", "", "right result"),
    "a removed barrier": ("__syncthreads();", "", "wrong result"),
    "a read one past the end": ("left + x < p.columns ?", "left + x <= p.columns ?", "heap-buffer-overflow"),
    "a divergent barrier": ("__syncthreads();", "if (x < 32) __syncthreads();", "a barrier that part of its block"),
    "a misaligned load": ("read_global<Bits>(from)", "read_global<uint2>(from).x", "a misaligned load"),
}


def compile_host(*arguments):
    includes = ROOT / "tests/simt", ROOT / "csrc", Path(torch.__file__).parent / "include"
    flags = ["-std=c++17", "-fsanitize=address", *(f"-I{folder}" for folder in includes)]
    subprocess.run([os.environ.get("CXX", "c++"), *flags, *arguments], check=True)


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    path = tmp_path_factory.mktemp("simt") / "executor.o"
    compile_host("-c", ROOT / "tests/simt/executor.cpp", "-o", path)
    return path


@pytest.mark.parametrize(("old", "new", "verdict"), FAULTS.values(), ids=FAULTS)
def test_catches(old, new, verdict, executor, tmp_path):
    source = (ROOT / "csrc/common/copy.cu").read_text()
    assert old in source
    (tmp_path / "faulty.cpp").write_text(source.replace(old, new) + DRIVER)
    compile_host(tmp_path / "faulty.cpp", executor, "-o", tmp_path / "faulty")
    run = subprocess.run(tmp_path / "faulty", capture_output=True, text=True, env={"ASAN_OPTIONS": "detect_leaks=0"})
    assert verdict in run.stdout + run.stderr
