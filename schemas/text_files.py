"""Reading text as editors and spreadsheets save it."""

import codecs


def wide_encoding(start: bytes) -> str | None:
    """UTF-16 or UTF-32, if a file that starts with these bytes is in one of them."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in start[:2]:  # UTF-16 without a mark: a Latin first letter has a zero byte
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return None


def decode_text(data: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32 with a byte-order mark, or else Windows-1252."""
    if encoding := wide_encoding(data):
        return data.decode(encoding, errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
