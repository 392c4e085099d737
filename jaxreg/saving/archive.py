"""The container: a zip of one JSON document and some `.npy` arrays."""

import io
import json
import os
import shutil
import tokenize
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from jaxreg.core.tree import Array

type File = str | os.PathLike[str] | BinaryIO

NUMERIC_KINDS = "biuf"
_DOCUMENT = "result.json"
_NPY_VERSION = (1, 0)
_MEMBER_MODE = 0o644 << 16  # for a tool that unpacks the zip
# What the readers of zip, JSON and .npy raise at bytes that they cannot make sense of.
_UNREADABLE = (
    zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OverflowError, KeyError, TypeError, ValueError,
    SyntaxError, tokenize.TokenError,
)  # fmt: skip


class Contents(NamedTuple):
    document: Any
    arrays: dict[str, Array]  # by the names of their members


def damaged(reason: object) -> ValueError:
    return ValueError(f"the file is damaged, or was not written by jr.save: {reason}")


def write(contents: Contents, file: File) -> None:
    """The same contents give the same bytes, since the members have no dates."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        members = {_DOCUMENT: json.dumps(contents.document, allow_nan=False).encode()}
        for name, data in (members | {name: _npy(array) for name, array in contents.arrays.items()}).items():
            member = zipfile.ZipInfo(name)
            member.external_attr = _MEMBER_MODE
            archive.writestr(member, data, zipfile.ZIP_DEFLATED)
    if isinstance(file, str | os.PathLike):
        _replace(Path(file), buffer.getvalue())
    else:
        _checked_stream(file, "write").write(buffer.getvalue())


def read(file: File) -> Contents:
    """The bytes are read first, so that a failure of the disk is not taken for damage."""
    data = Path(file).read_bytes() if isinstance(file, str | os.PathLike) else _checked_stream(file, "read").read()
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            document = json.loads(_member(archive, _DOCUMENT))
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return Contents(document, {name: _array(_member(archive, name)) for name in names})
    except _UNREADABLE as error:
        raise damaged(error) from None


def _checked_stream(file: BinaryIO, method: str) -> BinaryIO:
    if not hasattr(file, method) or isinstance(file, io.TextIOBase):
        raise TypeError(f"file must be a path, or a file object in binary mode; got {type(file).__name__}")
    return file


def _replace(path: Path, data: bytes) -> None:
    """A reader sees the earlier file or the new one, and never a part."""
    if path.exists() and not path.is_file():  # a pipe or a device must not be replaced
        path.write_bytes(data)
        return
    path = path.resolve()  # so that a link stays a link
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")  # `tempfile` would make it private, whatever the umask
    try:
        with partial.open("xb") as stream:
            if path.exists():
                shutil.copymode(path, partial)
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _npy(array: Array) -> bytes:
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, np.asarray(array), _NPY_VERSION, allow_pickle=False)
    return buffer.getvalue()


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    member = archive.getinfo(name)
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # others can expand without bound
        raise ValueError(f"{name} is compressed by a method other than deflate")
    with archive.open(member) as stream:
        data = stream.read(member.file_size)
    if len(data) != member.file_size:
        raise ValueError(f"{name} is shorter than its header says")
    return data


def _array(data: bytes) -> Array:
    """`np.load` would allocate whatever size the header claims."""
    stream = io.BytesIO(data)
    if np.lib.format.read_magic(stream) != _NPY_VERSION:
        raise ValueError("an array has an unknown layout")
    shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    if dtype.kind not in NUMERIC_KINDS or min(shape, default=0) < 0:
        raise ValueError(f"an array has the type {dtype} and the shape {shape}")
    values = np.frombuffer(data, dtype, offset=stream.tell()).reshape(shape, order="F" if is_fortran else "C")
    return values.astype(dtype.newbyteorder("="), copy=False)
