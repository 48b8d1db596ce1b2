"""Builds `crowdops._C` wherever nvcc exists, GPU or not. Without nvcc the package runs its references."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import torch
from setuptools import Extension, setup

ROOT = Path(__file__).resolve().parent
ARCHITECTURES = ("7.5", "8.0", "8.6", "9.0", "10.0", "12.0")  # 8.9 runs 8.6's code
OLDEST_NVCC = (11, 8)


def ask(*command: str) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True).stdout


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    if home:
        return shutil.which("nvcc", path=f"{home}/bin") or shutil.which("nvcc")
    return shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")


def toolkit_root(nvcc: str) -> Path:
    """Asks nvcc itself, since the one on PATH may be a wrapper script."""
    here = re.search(r"^#\$ _HERE_=(.+)$", ask(nvcc, "--dryrun", "-c", "-x", "cu", os.devnull), re.MULTILINE)
    return (Path(here[1]) if here else Path(nvcc).parent).resolve().parent


def default_architectures(nvcc: str) -> str:
    """Those of the visible GPUs, or else all. The last one's PTX serves GPUs that are newer than nvcc."""
    known = ask(nvcc, "--list-gpu-code").split()
    visible = torch.cuda.device_count() if torch.cuda.is_available() else 0
    gpus = sorted({torch.cuda.get_device_capability(i) for i in range(visible)})
    wanted = [f"{major}.{minor}" for major, minor in gpus if (major, minor) >= (7, 5) and f"sm_{major}{minor}" in known]
    if not gpus or len(wanted) < len(gpus):
        wanted = [arch for arch in ARCHITECTURES if f"sm_{arch.replace('.', '')}" in known]
    return ";".join(wanted) + "+PTX"


def build_arguments(nvcc: str) -> dict[str, object]:
    release = re.search(r"release (\d+)\.(\d+)", ask(nvcc, "--version"))
    if release and (int(release[1]), int(release[2])) < OLDEST_NVCC:
        sys.exit(f"crowdops needs nvcc 11.8 or newer, and {nvcc} is {release[0]}. Set CUDA_HOME to a newer toolkit.")
    root = toolkit_root(nvcc)
    os.environ["CUDA_HOME"] = str(root)  # read when cpp_extension is imported
    if not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        os.environ["TORCH_CUDA_ARCH_LIST"] = default_architectures(nvcc)
    from torch.utils import cpp_extension

    class Build(cpp_extension.BuildExtension):
        def build_extensions(self) -> None:
            # torch refuses an nvcc of another major version than its own, and pip builds against the newest torch.
            # That cannot hurt here: no .cu file sees a torch header, and our CUDA runtime is linked statically.
            with mock.patch.object(cpp_extension, "_check_cuda_version", create=True):
                super().build_extensions()

    def files(*suffixes: str) -> list[str]:
        return sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("csrc/**/*") if path.suffix in suffixes)

    extension = Extension(
        "crowdops._C",
        files(".cpp", ".cu"),
        depends=files(".h", ".cuh"),
        include_dirs=[str(ROOT / "csrc"), *cpp_extension.include_paths()],
        library_dirs=[*cpp_extension.library_paths(), *map(str, (root / "lib64", root / "lib"))],
        # Only LibTorch's stable C interface, so that one binary serves torch 2.11 and every later release.
        libraries=["torch_cpu", "torch_cuda", "cudart_static", "dl", "rt", "pthread"],
        define_macros=[("TORCH_TARGET_VERSION", "0x020b000000000000"), ("USE_CUDA", None)],
        extra_compile_args={  # type: ignore[arg-type]
            "cxx": ["-O2", "-g0", "-std=c++17", "-fvisibility=hidden"],
            "nvcc": ["-O3", "-std=c++17", "-Xcompiler=-fvisibility=hidden", "-Xfatbin=-compress-all"],
        },
        extra_link_args=["-Wl,--exclude-libs,ALL"],  # or our runtime's symbols could meet torch's
        language="c++",
    )
    return {"ext_modules": [extension], "cmdclass": {"build_ext": Build}}


nvcc = find_nvcc()
if nvcc and torch.version.cuda and sys.platform == "linux":
    setup(**build_arguments(nvcc))  # type: ignore[arg-type]
else:
    print("crowdops: the kernels need Linux, nvcc and a CUDA build of torch; installing without them", file=sys.stderr)
    setup()
