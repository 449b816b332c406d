"""The schema of config.pbtxt."""

from google.protobuf.descriptor_pb2 import FileDescriptorProto
from tritonclient.grpc import model_config_pb2 as tritons
from tritonclient.utils import triton_to_np_dtype

from clinfer_server.serving.models.config_file import dtype_of
from clinfer_server.serving.oip import model_config_pb2 as ours


def outline(schema):
    """Every field and enum value, with all that the text format and the wire depend on."""

    def walk(scope, messages, enums):
        for enum in enums:
            yield from ((scope, enum.name, value.name, value.number) for value in enum.value)
        for message in messages:
            for field in message.field:
                oneof = field.HasField("oneof_index") and message.oneof_decl[field.oneof_index].name
                kind = field.type, field.label, field.type_name.removeprefix(f".{file.package}")
                yield scope, message.name, field.name, field.number, kind, oneof
            yield from walk(f"{scope}.{message.name}", message.nested_type, message.enum_type)

    file = FileDescriptorProto.FromString(schema.DESCRIPTOR.serialized_pb)
    return set(walk("", file.message_type, file.enum_type))


def test_the_schema_is_that_of_tritons_client():
    assert outline(ours) == outline(tritons)


def test_each_data_type_is_the_clients():
    for name, number in ours.DataType.items()[1:]:
        expected = triton_to_np_dtype(name.removeprefix("TYPE_").replace("STRING", "BYTES"))
        assert dtype_of("x", number) == expected
