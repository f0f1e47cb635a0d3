"""Opening a file however it was saved, and telling by its contents what it is."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path
from typing import Any

from piper.errors import InputError
from piper.inputs.json_files import parsed_json
from piper.inputs.text import decoded
from profiles.importers import nccl_json, nccl_log, table, trace
from profiles.importers.findings import Findings, Hints

MAX_TRACE_BYTES = 2**30
MAX_TEXT_BYTES = 128 * 2**20
MAX_LINES = 1_000_000
MAX_CONTAINERS = 30_000_000
# Real traces pack to about a twentieth. The ratio holds only past MAX_TEXT_BYTES.
MAX_PACKING = 200
_HEAD_BYTES = 4096
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\[\]])')
# Colours and cursor moves, window titles, and the choice of a character set.
# Pagers and consoles that do not obey them show the first character in ways of their own.
_ESCAPES = re.compile(
    r"\x1b(\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(\x07|\x1b\\)|[()].|[=>78])"
    r"|(\^\[|ESC|←|␛|#033)\[[0-9;]{0,20}[mK]"
)


def read_findings(path: Path, hints: Hints) -> Findings:
    """Read an nccl-tests log, a PyTorch profiler trace or a CSV table, gzipped or not."""
    text = _text_of(_contents(path)).replace("\ufeff", "")
    if _JSON.match(text):
        document = _parsed(path, text)
        if nccl_json.is_report(document):
            return nccl_log.findings_of(str(path), [nccl_json.run_in(str(path), document)], hints)
        return trace.read(str(path), document, hints)
    if not text.strip():
        raise InputError(f"{path}: the file is empty.")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{path}: a log or table may have at most {MAX_LINES:,} lines.")
    text = _ESCAPES.sub("", text)
    if table.is_table(text) or (".csv" in path.suffixes and "busbw" not in text):
        return table.read(str(path), text, hints)
    return nccl_log.read(str(path), text, hints)


def _contents(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            size_bytes = file.seek(0, io.SEEK_END) if file.seekable() else 0
            if file.seekable():
                file.seek(0)
            packed = file.peek(2)[:2] == b"\x1f\x8b"
            stream = gzip.GzipFile(fileobj=file) if packed else file
            head = stream.read(_HEAD_BYTES)
            if head.startswith(b"PK\x03\x04"):
                raise InputError(
                    f"{path}: this is a workbook or an archive. Save it as CSV, or unpack it."
                )
            is_json = _JSON.match(_text_of(head).lstrip("\ufeff"))
            limit = MAX_TRACE_BYTES if is_json else MAX_TEXT_BYTES
            rule = f"a {'trace' if is_json else 'log or table'} may have at most "
            rule += f"{limit // 2**20} MiB, unpacked"
            if packed and size_bytes and max(MAX_TEXT_BYTES, size_bytes * MAX_PACKING) < limit:
                limit = max(MAX_TEXT_BYTES, size_bytes * MAX_PACKING)
                rule += f", and at most {MAX_PACKING} times its packed size"
            rest = b"" if size_bytes > limit else stream.read(limit)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: the gzip data is damaged or cut off ({error}).") from None
    except OSError as error:
        raise InputError(f"{path}: cannot read the file: {error.strerror}.") from None
    if max(size_bytes, len(head) + len(rest)) > limit:
        raise InputError(f"{path}: {rule}. Record fewer steps, or split the file.")
    return head + rest


def _parsed(path: Path, text: str) -> dict[str, Any]:
    if text.count("{") + text.count("[") > MAX_CONTAINERS:
        raise InputError(f"{path}: a trace may have at most {MAX_CONTAINERS:,} objects and lists.")
    # The profiler leaves control characters in names unescaped.
    document = parsed_json(path, text, "trace", strict=False)
    return document if isinstance(document, dict) else {"traceEvents": document}


def _text_of(data: bytes) -> str:
    """PowerShell's >> appends UTF-16 to any log, and one that was rotated may start with NULs."""
    data = data.lstrip(b"\0") if data.startswith(bytes(4)) else data
    data = data[:1] + data[1:].replace(codecs.BOM_UTF16_LE, b"")
    return decoded(data, "replace").replace("\0", "")
