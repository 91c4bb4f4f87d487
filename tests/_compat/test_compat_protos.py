from jaxloupe._compat.protos import Schema, message_reader

SCHEMA: Schema = {"Outer": {2: "*Inner parts"}, "Inner": {1: "int64 number"}}


def test_a_message_is_read_by_the_fields_that_are_named():
    assert [part.number for part in message_reader(SCHEMA)("Outer", b"\x08\x01\x12\x02\x08\x07").parts] == [7]


def test_a_damaged_message_is_empty():
    assert not message_reader(SCHEMA)("Outer", b"\x12\x02\x08\x07\x12\x02\x08").parts
