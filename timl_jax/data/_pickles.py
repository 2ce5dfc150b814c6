"""An unpickler for CIFAR's Python release, which builds plain containers and numeric arrays and runs nothing."""

import io
import pickle
from typing import Any, ClassVar

import numpy as np

from timl_jax._checks import Shape


class _DType:
    """Stands in for `numpy.dtype`, whose own unpickling trusts its input."""

    def __init__(self, code: str | bytes, *flags: object) -> None:
        self.dtype = np.dtype(_text(code))
        if self.dtype.kind not in "iuf":
            raise pickle.UnpicklingError(f"it holds an array of {self.dtype}")

    def __setstate__(self, state: Any) -> None:
        self.dtype = self.dtype.newbyteorder(_text(state[1]))


class _Array:
    """Stands in for `numpy.ndarray`, and views the pickle's own bytes."""

    def __init__(self, *placeholder: object) -> None:
        self.values = np.empty(0)

    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, fortran, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: bytes, dtype: _DType, shape: Shape, order: Any) -> np.ndarray:
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


def _text(value: Any) -> Any:
    return value.decode("latin-1") if isinstance(value, bytes) else value


_ALLOWED = {
    ("numpy", "dtype"): _DType,
    ("numpy", "ndarray"): _Array,
    ("numpy.core.multiarray", "_reconstruct"): _Array,
    ("numpy.core.multiarray", "scalar"): lambda dtype, data: _from_buffer(data, dtype, (), "C").item(),
    ("numpy.core.numeric", "_frombuffer"): _from_buffer,
    ("_codecs", "encode"): lambda text, encoding: text.encode("latin-1"),
}


# The C unpickler allocates whatever size a corrupt file names; the Python one reads first.
class _Unpickler(pickle._Unpickler):
    dispatch: ClassVar[dict[int, Any]] = pickle._Unpickler.dispatch | {  # type: ignore[misc]
        pickle.BYTEARRAY8[0]: pickle._Unpickler.dispatch[pickle.BINBYTES8[0]]
    }

    def find_class(self, module: str, name: str) -> object:
        key = module.replace("._core", ".core"), name
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(f"it refers to {module}.{name}, and only arrays and containers are read")
        return _ALLOWED[key]


def load_dict(data: bytes) -> dict[str, Any]:
    """Unpickle a dict, with its keys as text and its arrays as NumPy's."""
    entries = _Unpickler(io.BytesIO(data), encoding="bytes").load()
    return {_text(key): value.values if isinstance(value, _Array) else value for key, value in entries.items()}
