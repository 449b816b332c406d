"""Plain HTTP, with exactly the headers that a test gives."""

import http.client
import json
from contextlib import closing
from typing import NamedTuple
from urllib.parse import urlsplit

JSON_LENGTH = "Inference-Header-Content-Length"


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body[: int(self.headers.get(JSON_LENGTH, len(self.body)))])

    @property
    def binary(self):
        return self.body[int(self.headers[JSON_LENGTH]) :]


def connect(url, tls=None):
    address = urlsplit(url).netloc
    if tls:
        return http.client.HTTPSConnection(address, timeout=30, context=tls)
    return http.client.HTTPConnection(address, timeout=30)


def send(connection, path, body=None, headers=None, method=None):
    """A dictionary is sent as JSON."""
    if isinstance(body, dict):
        body, headers = json.dumps(body), {"Content-Type": "application/json", **(headers or {})}
    connection.request(method or ("GET" if body is None else "POST"), path, body, headers or {})


def receive(connection):
    reply = connection.getresponse()
    return Answer(reply.status, reply.headers, reply.read())


def call(server, path, body=None, headers=None, method=None, tls=None):
    with closing(connect(server.http_url, tls)) as connection:
        send(connection, path, body, headers, method)
        return receive(connection)


def request(data, datatype="FP32", shape=None, name="x", **fields):
    shape = [len(data)] if shape is None else shape
    return {"inputs": [{"name": name, "datatype": datatype, "shape": shape, "data": data}], **fields}


def binary_request(data, size=None):
    """The body and the headers for a float32 `x`, whose result is binary too."""
    parameters = {"binary_data_size": len(data) if size is None else size}
    tensor = {"name": "x", "datatype": "FP32", "shape": [len(data) // 4], "parameters": parameters}
    text = json.dumps({"inputs": [tensor], "parameters": {"binary_data_output": True}}).encode()
    return text + data, {JSON_LENGTH: str(len(text))}


def counting(steps, **fields):
    return request([steps], "INT64", [], "steps", **fields)
