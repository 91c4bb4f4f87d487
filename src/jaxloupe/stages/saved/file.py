"""Reading a saved module's file, and telling its format from its content."""

from __future__ import annotations

import gzip
import io
import json
import os
import re
import warnings
import zlib
from pathlib import Path
from typing import Literal, NamedTuple

from jaxloupe.errors import LoadError, MissingFileError
from jaxloupe.stages.saved.finding import KINDS, TextFormat, find_module

MAX_BYTES = 2**30
GZIP_MAGIC = b"\x1f\x8b"

_MLIR_MAGIC = b"ML\xefR"
_HEAD_BYTES = 2**16
# Every proto of XLA's starts with its field 1, whose tag is also the code of a newline, and goes on to a field 2.
_PROTO = re.compile(rb"\n[^\0][^\x12]*\x12")


class SavedFile(NamedTuple):
    format: TextFormat | Literal["proto", "bytecode"]
    content: bytes
    """Text is UTF-8 with plain newlines, whatever it was in the file, and without the log lines around it."""
    first_line: int = 1
    """The line of the file on which `content` starts."""


def refusal(path: Path, cause: str) -> LoadError:
    """Returns the error for a file that cannot be opened."""
    return LoadError(f"Cannot open {path}: {cause}")


def read_saved(path: Path) -> SavedFile:
    """Reads a file, gzipped or not, and returns the one module in it. Raises `LoadError` with the cause otherwise."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                raise _too_large(path)
            is_gzipped = file.peek(2).startswith(GZIP_MAGIC)
            return _read(path, gzip.GzipFile(fileobj=file) if is_gzipped else file)
    except FileNotFoundError:
        raise MissingFileError(f"Cannot open {path}: there is no such file.") from None
    except IsADirectoryError:
        raise refusal(path, "it is a folder. Name one module in it, such as *after_optimizations.txt.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise refusal(path, "it is a truncated or damaged gzip file.") from None
    except OSError as error:
        raise refusal(path, f"{error.strerror or error}.") from None


def _too_large(path: Path) -> LoadError:
    return refusal(path, f"it is too large. The size limit is {MAX_BYTES / 2**30:g} GiB.")


def _read(path: Path, file: io.BufferedIOBase) -> SavedFile:
    head = file.read(_HEAD_BYTES)
    if head.startswith(_MLIR_MAGIC):
        return SavedFile("bytecode", _read_to_end(path, head, file))
    if _PROTO.match(head):
        return SavedFile("proto", _read_to_end(path, head, file))
    if _decoded(head[:1024]).count("\0") > 32:  # Weights can be large, and are refused unread.
        raise refusal(path, f"it is not a saved module, but binary data that starts with {head[:8]!r}. {KINDS}")
    try:
        text_format, text, first_line = find_module(_decoded(_read_to_end(path, head, file)))
    except LookupError as error:
        raise refusal(path, str(error)) from None
    first_undecodable = text.find("\N{REPLACEMENT CHARACTER}")
    if first_undecodable >= 0:
        line = first_line + text.count("\n", 0, first_undecodable)
        message = f"{path}, line {line}: characters that are not UTF-8 are read as U+FFFD. Save the file as UTF-8."
        warnings.warn(message, UnicodeWarning, stacklevel=5)
    return SavedFile(text_format, text.encode(), first_line)


def _read_to_end(path: Path, head: bytes, file: io.BufferedIOBase) -> bytes:
    """Reads in chunks, since the size of a gzipped file or a pipe is not known in advance."""
    chunks, size = [head], len(head)
    while chunk := file.read(2**24):
        chunks.append(chunk)
        size += len(chunk)
        if size > MAX_BYTES:
            raise _too_large(path)
    return b"".join(chunks)


def _decoded(content: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, the second of which is what PowerShell's `>` writes."""
    return content.decode(json.detect_encoding(content), errors="replace")
