// Rotary position embedding in one pass over the vectors. A block takes a token, and a thread takes
// one channel of all its heads, so that it computes a cosine and a sine only once.
//
// Each step is a single IEEE operation, in the same order as in the torch code of models/rope.py.
#include "common/floats.cuh"

struct RopeArguments {
  const Value* vectors;  // [tokens, heads, blockDim.x], with any strides
  const char* positions;
  const float* frequencies;  // [axes, pairs]
  Value* out;                // contiguous
  long long token_stride, head_stride, channel_stride;    // in elements
  long long position_token_stride, position_axis_stride;  // in bytes
  int position_type;                                      // a PositionType
  int heads, axes, pairs;
  int first_channel;  // of those that are rotated
  int interleaved, backwards;
  int gain_bits;  // a float32
};

enum PositionType { kInt32, kInt64, kFloat32 };

DEVICE float read_position(const char* address, int type) {
  if (type == kInt32) return *reinterpret_cast<const int*>(address);
  if (type == kInt64) return *reinterpret_cast<const long long*>(address);
  return *reinterpret_cast<const float*>(address);
}

extern "C" __global__ void apply_rope(const __grid_constant__ RopeArguments arguments) {
  const long long token = blockIdx.x;
  const int channel = threadIdx.x, place = channel - arguments.first_channel;
  const int pairs = arguments.pairs, distance = arguments.interleaved ? 1 : pairs;
  const bool turns = 0 <= place && place < 2 * pairs, is_second = turns && place / distance % 2;
  const int pair = arguments.interleaved ? place / 2 : place % pairs;
  wait_for_previous_kernel();

  const char* positions = arguments.positions + token * arguments.position_token_stride;
  float angle = 0;
  for (int axis = 0; turns && axis < arguments.axes; ++axis)
    angle += __fmul_rn(
        read_position(positions + axis * arguments.position_axis_stride, arguments.position_type),
        arguments.frequencies[axis * pairs + pair]);
  const float gain = __int_as_float(arguments.gain_bits), cosine = __fmul_rn(cosf(angle), gain);
  const float sine = __fmul_rn(sinf(angle), is_second == arguments.backwards ? -gain : gain);

  const Value* own =
      arguments.vectors + token * arguments.token_stride + channel * arguments.channel_stride;
  const long long to_other = turns * (is_second ? -distance : distance) * arguments.channel_stride;
  Value* out = arguments.out + token * arguments.heads * blockDim.x + channel;
  constexpr int kHeadsAtOnce = 8;  // whose loads are in flight together
  for (int first = 0; first < arguments.heads; first += kHeadsAtOnce) {
    Value values[kHeadsAtOnce], others[kHeadsAtOnce];
#pragma unroll
    for (int i = 0; i < kHeadsAtOnce; ++i) {
      const Value* address = own + min(first + i, arguments.heads - 1) * arguments.head_stride;
      values[i] = address[0], others[i] = address[to_other];
    }
#pragma unroll
    for (int i = 0; i < kHeadsAtOnce; ++i) {
      const float turned = __fmul_rn(widen(values[i]), cosine) + __fmul_rn(widen(others[i]), sine);
      if (first + i < arguments.heads)
        out[1ll * (first + i) * blockDim.x] = turns ? narrow(turned) : values[i];
    }
  }
}
