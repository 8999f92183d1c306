"""Finds where each request ends in a connection's bytes, and refuses one whose head is too large.

uvicorn's parser keeps a head of any size, and copies it again for each piece that arrives. So the bytes go through a
second parser of the same kind first. That one reports no offsets, so it is fed up to each place where a request could
end: the end of a line, or of a body of known length.
"""

import httptools
from starlette.exceptions import HTTPException

MAX_HEAD_BYTES = 64 * 2**10  # the request line and the headers; also a chunk's size line, and the trailers
MAX_HEADERS = 256  # trailers included

_LINES_AT_ONCE = 256  # a body of tiny chunks is slow to parse, and must not hold up other connections


class Framer:
    def __init__(self) -> None:
        self._parser = httptools.HttpRequestParser(self)
        self.begin_request()

    def begin_request(self) -> None:
        self.has_bytes = False
        self.has_head = False
        self.is_complete = False
        self._num_headers = 0
        self._has_request_line = False
        self._is_chunked = False
        self._body_bytes_left = 0  # of a body whose length is declared
        self._framing_bytes = 0  # since the last byte of the body

    def take(self, data: bytearray) -> bytes:
        """Remove and return the next part of the current request. Raises an `HTTPException` if that is refused."""
        self.has_bytes = True
        end = 0
        for _ in range(_LINES_AT_ONCE):
            start = end
            if self.has_head and self._body_bytes_left:
                end = min(start + self._body_bytes_left, len(data))
            else:
                end = data.find(b"\n", start) + 1 or len(data)
            self._parse(data[start:end])
            if self.is_complete or end == len(data):
                break
        part = bytes(data[:end])
        del data[:end]
        return part

    def _parse(self, piece: bytearray) -> None:
        self._framing_bytes += len(piece)
        try:
            self._parser.feed_data(piece)
        except httptools.HttpParserUpgrade:
            if self._is_chunked or self._body_bytes_left:  # the parser would skip the body
                raise HTTPException(400, "this server speaks only HTTP/1.1; send no Upgrade header") from None
        except httptools.HttpParserError as error:
            raise HTTPException(400, f"the request is not valid HTTP/1.1: {error}") from None
        if self._num_headers > MAX_HEADERS:
            raise HTTPException(431, f"a request may have at most {MAX_HEADERS} headers")
        if self._framing_bytes > MAX_HEAD_BYTES:
            raise self._too_large()
        if piece.endswith(b"\n"):
            self._has_request_line = True

    def _too_large(self) -> HTTPException:
        limit = f"may have at most {MAX_HEAD_BYTES // 2**10} KiB"
        if not self._has_request_line:
            return HTTPException(414, f"the URL {limit}")
        return HTTPException(431, f"the URL and the headers, with any chunk extensions and trailers, {limit}")

    # The parser calls the methods from here on.

    def on_header(self, name: bytes, value: bytes) -> None:
        self._num_headers += 1
        if self.has_head:
            return
        match name.lower():
            case b"content-length":
                self._body_bytes_left = int(value)  # the parser has checked it
            case b"transfer-encoding":
                self._is_chunked = True

    def on_headers_complete(self) -> None:
        self.has_head = True

    def on_body(self, body: bytes) -> None:
        self._framing_bytes = 0
        if not self._is_chunked:
            self._body_bytes_left -= len(body)

    def on_message_complete(self) -> None:
        self.is_complete = True
