"""The Python end of the protocol's messages, against the safetensors library."""

import json
import struct

import safetensors.numpy

from isoloss import messages


def test_tensors_travel_as_a_safetensors_file():
    message = {"ranks": [{"w": struct.pack("2f", 1, -2.5), "empty": b""}], "text": "tensor"}
    line, _, file = messages.pack(message).partition(b"\n")
    spelt = json.loads(line)
    assert spelt["tensor_bytes"] == len(file)
    assert safetensors.numpy.load(file)[spelt["ranks"][0]["w"]["tensor"]].tolist() == [1, -2.5]
    assert messages.unpack(messages.pack(message)) == message
