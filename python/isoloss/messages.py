"""What the worker protocol and trace files are made of: a line of JSON, and a safetensors file if it has tensors.

A `bytes` value in a message is a tensor of fp32 numbers. The format is written out here, since the package
`safetensors` need not be installed beside the user's torch.
"""

import io
import json
from typing import IO, Any

PROTOCOL = 2


def pack(message: dict[str, Any]) -> bytes:
    header: dict[str, Any] = {}
    data = io.BytesIO()

    def take(tensor: bytes) -> dict[str, str]:
        name, begin = str(len(header)), data.tell()
        header[name] = {
            "dtype": "F32",
            "shape": [len(tensor) // 4],
            "data_offsets": [begin, begin + data.write(tensor)],
        }
        return {"tensor": name}

    line, file = json.dumps(message, ensure_ascii=False, default=take), b""
    if header:
        text = json.dumps(header).encode()
        file = len(text).to_bytes(8, "little") + text + data.getvalue()
        line = f'{line[:-1]}, "tensor_bytes": {len(file)}}}'
    # Lone surrogates, which a subject's messages may hold, are not valid JSON text.
    return line.encode(errors="replace") + b"\n" + file


def read(stream: IO[bytes]) -> Any:
    """The next message, or None at the stream's end."""
    line = stream.readline()
    message = json.loads(line or "null")
    if not message or "tensor_bytes" not in message:
        return message
    file = stream.read(message["tensor_bytes"])
    start = 8 + int.from_bytes(file[:8], "little")
    header = json.loads(file[8:start])

    def put(value: dict[str, Any]) -> Any:
        if value.keys() != {"tensor"} or not isinstance(value["tensor"], str):
            value.pop("tensor_bytes", None)
            return value
        begin, end = header[value["tensor"]]["data_offsets"]
        return file[start + begin : start + end]

    return json.loads(line, object_hook=put)


def unpack(message: bytes) -> Any:
    return read(io.BytesIO(message))
