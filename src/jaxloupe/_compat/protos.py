"""Reading XLA's protos by the few fields that we need, since JAX ships no classes for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, Mapping[int, str]]
"""For each message, its fields by number, as in `"*Computation computations"`. A star marks a repeated field."""


def message_reader(schema: Schema) -> Callable[[str, bytes], Any]:
    """Returns a function that parses the message of a given name. Damaged data gives an empty message.

    Protobuf is not imported until that function is first called.
    """

    @functools.cache
    def pool() -> Any:
        return _descriptor_pool(schema)

    def read(name: str, content: bytes) -> Any:
        from google.protobuf import message, message_factory

        message_class = message_factory.GetMessageClass(pool().FindMessageTypeByName(name))
        try:
            return message_class.FromString(content)
        except message.DecodeError:
            return message_class()

    return read


def _descriptor_pool(schema: Schema) -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool

    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="xla.proto", syntax="proto3")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for number, declaration in fields.items():
            type_name, name = declaration.lstrip("*").split()
            label = Field.LABEL_REPEATED if declaration.startswith("*") else Field.LABEL_OPTIONAL
            if type_name in schema:
                message.field.add(name=name, number=number, label=label, type_name=f".{type_name}")
            else:
                message.field.add(name=name, number=number, label=label, type=f"TYPE_{type_name.upper()}")
    # A pool of our own cannot clash with the XLA protos that TensorFlow registers.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool
