"""MATLAB files of every version, as nested dicts, lists and arrays."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy.io import loadmat
from scipy.io.matlab import matfile_version

from crowdops.data.errors import reading
from crowdops.data.sample import as_points


def read_mat(path: Path) -> dict[str, Any]:
    """The variables of `path`, without their axes of length one. Of a v7.3 file, only the numeric arrays."""
    with reading(path, "MAT file"), path.open("rb") as file:
        if matfile_version(file)[0] < 2:
            return dict(loadmat(file, simplify_cells=True))
        import h5py

        with h5py.File(file) as variables:
            # HDF5 holds MATLAB's arrays transposed, and an empty array as its shape.
            return {
                name: np.zeros(0) if value.attrs.get("MATLAB_empty") else np.squeeze(value[()].T)
                for name, value in variables.items()
                if isinstance(value, h5py.Dataset)
            }


def read_mat_points(path: Path, *keys: str) -> np.ndarray:
    """The points under a variable and its nested fields."""
    with reading(path, "annotation file"):
        value: Any = read_mat(path)
        for key in keys:
            value = value[key]
        return as_points(value)
