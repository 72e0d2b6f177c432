"""Sets limits far above real use on what is read, so that a damaged or hostile file is refused early."""

MAX_PIXELS = 178_956_970  # the same as Pillow's limit
MAX_CAPTION_CHARACTERS = 32_768
MAX_IMAGE_BYTES = 2**29
MAX_SIDECAR_BYTES = 2**22
MAX_LINE_CHARACTERS = 2**24
MAX_MEMBER_BYTES = 2**31  # also limits a JSON file, which is read whole
MAX_BRACE_NAMES = 1_000_000

SEE_ENCODING = "(see `data.encoding`)"
ENCODING_REMEDY = (
    "Save it as UTF-8. Or, if all of the text files share another encoding, such as gbk, shift_jis or windows-1252, "
    "name that in `data.encoding`"
)


class UnusableExample(Exception):
    """Raised when one example cannot be used. The message is the reason, without the file's name."""


def too_large(limit: int) -> str:
    return "larger than the limit of " + (f"{limit // 2**30} GiB" if limit >= 2**30 else f"{limit // 2**20} MiB")
