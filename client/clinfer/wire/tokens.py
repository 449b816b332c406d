"""What a bearer token may be, at either end."""

from clinfer.errors import InvalidArgumentError

MAX_TOKEN_BYTES = 4000


def check_token(text: str) -> str:
    if not (isinstance(text, str) and text.isascii() and text.isprintable() and text == text.strip()):
        raise InvalidArgumentError("a token is printable ASCII, with no space or line break at its ends")
    if len(text) > MAX_TOKEN_BYTES:
        raise InvalidArgumentError(f"a token may have {MAX_TOKEN_BYTES} characters, got {len(text)}")
    return text
