"""Reading XLA's protos by the few fields that we need, since JAX ships no classes for them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

Schema = Mapping[str, Mapping[int, str]]
"""For each message, its fields by number, as in `"*Computation computations"`. A star marks a repeated field."""


def message_reader(schema: Schema) -> Callable[[str, bytes], Any]:
    """Reads the message of a name, which is empty if the data is damaged. Nothing is imported or built until then."""

    @functools.cache
    def pool() -> Any:
        from google.protobuf import descriptor_pb2, descriptor_pool

        Field = descriptor_pb2.FieldDescriptorProto
        file = descriptor_pb2.FileDescriptorProto(name="xla.proto", syntax="proto3")
        for message_name, fields in schema.items():
            message = file.message_type.add(name=message_name)
            for number, declaration in fields.items():
                kind, name = declaration.lstrip("*").split()
                label = Field.LABEL_REPEATED if declaration.startswith("*") else Field.LABEL_OPTIONAL
                own = {"type_name": f".{kind}"} if kind in schema else {"type": f"TYPE_{kind.upper()}"}
                message.field.add(name=name, number=number, label=label, **own)
        # A pool of our own cannot clash with the XLA protos that TensorFlow registers.
        ours = descriptor_pool.DescriptorPool()
        ours.Add(file)
        return ours

    def read(name: str, content: bytes) -> Any:
        from google.protobuf import message, message_factory

        message_class = message_factory.GetMessageClass(pool().FindMessageTypeByName(name))
        try:
            return message_class.FromString(content)
        except message.DecodeError:
            return message_class()

    return read
