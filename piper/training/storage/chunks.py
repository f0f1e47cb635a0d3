"""Write a checkpoint's data files and index as `torch.distributed.checkpoint` reads them."""

import io
import os
import pickle
import struct
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from piper.runtime.parts import Box
from piper.training.storage.blocks import BLOCK_BYTES, FileBlock

METADATA_FILE = ".metadata"
_ZIP_HEADER = struct.Struct("<26x2H")


class Written(NamedTuple):
    """A block, and the place in the same file of the `torch.save` archive that holds it."""

    block: FileBlock
    start: int
    length: int


def write_boxes(path: Path, boxes: Iterable[Box]) -> dict[str, list[Written]]:
    written = defaultdict(list)
    with path.open("xb") as file:
        for box in (piece for whole in boxes for piece in whole.split(BLOCK_BYTES)):
            values = box.values.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
            archive = io.BytesIO()
            torch.save(values, archive)
            inside, start = _numbers_start(archive), file.tell()
            raw = memoryview(archive.getvalue())
            crc32 = zlib.crc32(raw[inside : inside + values.nbytes])
            place = (str(path), start + inside, values.dtype, box.offsets, tuple(values.shape))
            written[box.name].append(Written(FileBlock(*place, crc32), start, file.write(raw)))
        file.flush()
        os.fsync(file.fileno())
    return dict(written)


def _numbers_start(archive: io.BytesIO) -> int:
    """The archive is a zip file, with the tensor's memory as an uncompressed member."""
    members = zipfile.ZipFile(archive).infolist()
    header = next(member for member in members if member.filename.endswith("/data/0")).header_offset
    archive.seek(header)
    return header + _ZIP_HEADER.size + sum(_ZIP_HEADER.unpack(archive.read(_ZIP_HEADER.size)))


def metadata(tensors: Mapping[str, tuple[Sequence[int], Sequence[Written]]]) -> bytes:
    """The index, from each key's shape and chunks. It is a pickle, which Piper never reads."""
    from torch.distributed.checkpoint import filesystem
    from torch.distributed.checkpoint import metadata as dcp

    entries: dict[str, dcp.STORAGE_TYPES] = {}
    places = {}
    for key, (shape, chunks) in tensors.items():
        boxes = []
        for block, start, length in chunks:
            boxes.append(
                dcp.ChunkStorageMetadata(torch.Size(block.offsets), torch.Size(block.sizes))
            )
            place = filesystem._StorageInfo(Path(block.path).name, start, length)
            places[dcp.MetadataIndex(key, block.offsets)] = place
        properties = dcp.TensorProperties(chunks[0].block.dtype)
        entries[key] = dcp.TensorStorageMetadata(properties, torch.Size(shape), boxes)
    paths = {key: (key,) for key in entries}
    version = filesystem.CURRENT_DCP_VERSION
    return pickle.dumps(dcp.Metadata(entries, paths, places, dcp.StorageMeta(), version))
