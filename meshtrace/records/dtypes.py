"""Dtypes as torch's C++ names them."""

import re

_DTYPES = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "long": "int64",
    "int": "int32",
    "short": "int16",
    "char": "int8",
    "byte": "uint8",
    "complexfloat": "complex64",
    "complexdouble": "complex128",
    "long int": "int64",
    "short int": "int16",
    "signed char": "int8",
    "unsigned char": "uint8",
}


def dtype_named(name: str) -> str:
    """
    >>> dtype_named("Float"), dtype_named("c10::BFloat16"), dtype_named("<?>")
    ('float32', 'bfloat16', 'unknown')
    """
    bare = name.removeprefix("c10::").lower()
    return _DTYPES.get(bare, bare if re.fullmatch(r"[a-z]\w{0,39}", bare, re.ASCII) else "unknown")
