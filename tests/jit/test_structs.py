"""Python reads a kernel's arguments from its source, and the compiler checks what was read."""

import pytest

from dsa_runtime import DSAError
from dsa_runtime.jit.loader import KernelSource
from dsa_runtime.jit.structs import bytes_of
from tests.jit.nvrtc import ELF, needs_nvrtc

SOURCE = """
struct Row {
  const float* data;  // of a row; any number of them (or none)
  int length;
  int twice() const { return 2 * length; }
};
struct Arguments { int k, rows; Row row; long long stride; };
extern "C" __global__ void f(const __grid_constant__ Arguments arguments) {}
"""


def kernel_of(text, folder):
    (folder / "f.cu").write_text(text)
    return KernelSource(folder / "f.cu", "f", folder)


@needs_nvrtc
@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("length; }", "length; } int hidden_in_padding;", "binding"),
        ("length; }", "length; } long long after_a_method;", "Row has another size"),
        ("struct Row", "struct alignas(16) Row", "Arguments::row has another offset"),
        ("int length", "float length", "found no struct float"),
        ("int length", "int length = 1", "cannot read 'int length = 1' in struct Row"),
        ("int length", "int length, more[2]", "cannot read 'int length, more"),
        ("const __grid_constant__ Arguments", "int", "f must take one"),
    ],
)
def test_a_struct_that_would_be_misread_does_not_compile(old, new, message, tmp_path):
    assert kernel_of(SOURCE, tmp_path).compile("sm_90", {}, tmp_path).startswith(ELF)
    with pytest.raises(DSAError, match=message):
        kernel_of(SOURCE.replace(old, new), tmp_path).compile("sm_90", {}, tmp_path)


def test_fields_go_by_name(tmp_path):
    arguments = kernel_of(SOURCE, tmp_path).arguments
    assert bytes_of(arguments, "row.length") == range(16, 20)
    assert bytes(arguments(rows=1, stride=2)) == bytes([0] * 4 + [1] + [0] * 19 + [2] + [0] * 7)
    with pytest.raises(AttributeError, match="strdie"):
        arguments(strdie=1)
