// `Value` is an element of a float32, bfloat16 or float16 tensor. floats.py says which.
#pragma once
#include "common/device.cuh"

#if DSA_FLOAT32
using Value = float;
DEVICE float widen(Value value) { return value; }
DEVICE Value narrow(float value) { return value; }
#else
using Value = unsigned short;
DEVICE float widen(Value value) {
  return DSA_BFLOAT16 ? bf16_to_float(value) : half_to_float(value);
}
DEVICE Value narrow(float value) {
  Value rounded;
  if (DSA_BFLOAT16)
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  else
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(rounded) : "f"(value));
  return rounded;
}
#endif
