"""Atomic writes, and tensor files that are checked for damage and read without running stored code."""

import errno
import io
import os
import pickle
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .migration import FORMAT, migrate_tensors

PARTIAL = ".partial"
CHECKSUM_BYTES = 8
END_RECORD_SIGNATURE, END_RECORD_BYTES = b"PK\x05\x06", 22  # of a zip file; its last field is the comment's length


class CorruptFileError(Exception):
    """A stored file cannot be read."""


def write_file(path: Path, content: str | bytes | memoryview) -> None:
    """Write `content` atomically, unless `path` already has it."""
    data = content.encode() if isinstance(content, str) else content
    if path.is_file() and path.stat().st_size == len(data) and path.read_bytes() == data:
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(path.name + PARTIAL)
    try:
        partial.unlink(missing_ok=True)  # it could be a symbolic link
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None


def save_tensors(path: Path, content: dict[str, Any], plain: bool = False) -> None:
    """Save a job's record or a checkpoint, with the current format and a checksum.

    The file is torch's zip archive. Its comment is the CRC-32 of all the bytes before it, headers included.

    Args:
        path: The file.
        content: Tensors and plain values.
        plain: Whether to raise TypeError for an object that `load_tensors` would refuse.
    """
    buffer = io.BytesIO()
    torch.save(content | {"format": FORMAT}, buffer)
    if plain and (unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(buffer.getvalue()))):
        raise TypeError(f"A state_dict may hold only tensors and plain values, and this one needs {min(unsafe)}.")
    buffer.seek(-2, os.SEEK_END)
    buffer.write(CHECKSUM_BYTES.to_bytes(2, "little"))
    buffer.write(b"%08x" % zlib.crc32(buffer.getbuffer()))
    write_file(path, buffer.getbuffer())


def load_tensors(path: Path) -> dict[str, Any]:
    """A job's record or a checkpoint, in the current format. Its tensors are memory-mapped.

    Raises:
        CorruptFileError: If the file fails its checksum, or holds anything but tensors and plain values.
        OSError: If the system cannot read the file, which may be intact.
    """
    try:
        verify_checksum(path)
        return migrate_tensors(torch.load(path, map_location="cpu", weights_only=True, mmap=True))
    except MemoryError:
        raise
    except pickle.UnpicklingError as error:
        raise CorruptFileError(f"{path} is damaged: it holds more than tensors and plain values") from error
    except Exception as error:  # its type depends on which bytes are damaged
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # EINVAL: a damaged offset
            raise
        raise CorruptFileError(f"{path} is truncated or damaged") from error


def verify_checksum(path: Path) -> None:
    """Raise ValueError on a mismatch. An archive without a comment, as in format 1, is checked by its members' CRCs."""
    data = np.memmap(path, mode="r")
    if (tail := data[-END_RECORD_BYTES:].tobytes()).startswith(END_RECORD_SIGNATURE):
        with zipfile.ZipFile(path) as archive:
            is_intact = tail.endswith(b"\0\0") and all(map(is_plain_member, archive.infolist()))
            is_intact = is_intact and archive.testzip() is None
    else:
        is_intact = tail.endswith(b"%08x" % zlib.crc32(data[:-CHECKSUM_BYTES].data))
    if not is_intact:
        raise ValueError("the checksum does not match")


def is_plain_member(member: zipfile.ZipInfo) -> bool:
    """Whether torch reads the bytes that the CRC covers. It skips a member whose attributes mark a directory."""
    return (
        member.compress_type == zipfile.ZIP_STORED
        and member.compress_size == member.file_size
        and not member.external_attr & 0x10
    )
