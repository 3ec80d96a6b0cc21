"""The text of a problem file or stream, plain or compressed, up to one size limit."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import IO, Any

MAX_FILE_BYTES = 1 << 20
COMPRESSIONS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".xz": lzma.open, ".bz2": bz2.open}
NOT_TEXT = "not UTF-8 text; save the file as UTF-8, or unpack it if it is compressed"


def plain_suffix(path: Path) -> str:
    """`.cnf` for both `a.cnf` and `a.CNF.gz`."""
    return (Path(path.stem) if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def read_text(stream: IO[bytes], suffix: str = "") -> str:
    """UTF-8 text, which is unpacked first if `suffix` names a compression. The limit holds before and after."""
    content = _limited(stream)
    if unpack := COMPRESSIONS.get(suffix.lower()):
        try:
            content = _limited(unpack(BytesIO(content)))
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"not a whole {suffix.lower()} file: {error}") from None
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: {NOT_TEXT}") from None


def _limited(stream: IO[bytes]) -> bytes:
    if len(content := stream.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise ValueError(f"too large: the limit on a problem file is {MAX_FILE_BYTES:,} bytes")
    return content
