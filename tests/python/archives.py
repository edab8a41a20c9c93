"""Damage to the zip files that torch.save writes, of kinds that torch.load does not notice."""

import io
import zipfile


def with_a_flipped_bit(data):
    """In the middle of the largest tensor."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        tensors = [each for each in archive.infolist() if "/data/" in each.filename]
        entry = max(tensors, key=lambda each: each.file_size)
        start = data.index(archive.read(entry), entry.header_offset + 30)
    return _flipped(data, start + entry.file_size // 2, 1)


def with_a_tensor_flagged_as_a_directory(data):
    # The attributes are 38 bytes into an entry of the central directory.
    return _flipped(data, data.rindex(b"PK\x01\x02", 0, data.rindex(b"/data/0")) + 38, 0x10)


def _flipped(data, index, mask):
    return data[:index] + bytes([data[index] ^ mask]) + data[index + 1 :]
