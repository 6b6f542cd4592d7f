"""A kernel compiles only if its arguments are the same in C++ and in Python."""

import pytest

from dsa_runtime import DSAError
from dsa_runtime.jit.loader import KernelSource
from dsa_runtime.jit.structs import INT32, INT64, POINTER, c_struct, offset_of
from tests.jit.nvrtc import ELF, needs_nvrtc

SOURCE = """
struct Row { const float* data; int length; };
struct Arguments { int k; Row row; long long stride; };
struct Other {};
extern "C" __global__ void f(const __grid_constant__ Arguments arguments) {}
"""
Row = c_struct("Row", data=POINTER, length=INT32)
Arguments = c_struct("Arguments", k=INT32, row=Row, stride=INT64)


def compile_with(text, folder):
    (folder / "f.cu").write_text(text)
    return KernelSource(folder / "f.cu", "f", Arguments, folder).compile("sm_90", {}, folder)


@needs_nvrtc
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("int k; Row row;", "Row row; int k;", "Arguments::k differs"),
        ("int length", "float length", "Row::length differs"),
        ("const float* data", "long long data", "Row::data differs"),
        ("long long stride", "long long step", "stride"),
        ("int length;", "int length, hidden_in_padding;", "binding"),
        ("long long stride;", "long long stride, more;", "Arguments has another size"),
        ("Arguments arguments", "Other arguments", "f must take a Arguments"),
    ],
)
def test_a_struct_that_differs_does_not_compile(old, new, message, tmp_path):
    assert compile_with(SOURCE, tmp_path).startswith(ELF)
    with pytest.raises(DSAError, match=message):
        compile_with(SOURCE.replace(old, new), tmp_path)


def test_fields_go_by_name():
    assert offset_of(Arguments, "row.length") == 16
    assert len(bytes(c_struct("Aligned", 64, k=INT32)())) == 64
    with pytest.raises(AttributeError, match="lenght"):
        Row(lenght=1)
