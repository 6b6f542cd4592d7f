// Merges attention over the splits of a row's keys into attention over all of them. Each split's
// output is weighted by its share of the softmax's denominator, which its log-sum-exp gives.
// A thread adds its splits in order and reads no other row, so the batch cannot change a bit.
#include "common/floats.cuh"

// A thread takes 16 bytes of one head. launcher.py has the same sizes.
constexpr int kThreads = 256, kHeadSize = 512, kEach = 8, kThreadsAHead = kHeadSize / kEach;
constexpr int kSplits = DSA_SPLITS;

struct alignas(16) Values {
  Value each[kEach];
};

struct MergeSplitsArguments {
  const Values* split_outputs;  // [rows, kSplits, padded_heads, kHeadSize]
  const float* split_lse;       // [rows, kSplits, padded_heads]; infinite for a split with no key
  Values* output;               // [rows, heads, kHeadSize]
  float* lse;                   // [rows, heads]
  int rows, heads, padded_heads;
};

extern "C" __global__ __launch_bounds__(kThreads) void merge_splits(
    const __grid_constant__ MergeSplitsArguments arguments) {
  const int place = blockIdx.x * (kThreads / kThreadsAHead) + threadIdx.x / kThreadsAHead;
  const int row = place / arguments.heads, head = place % arguments.heads;
  const int column = threadIdx.x % kThreadsAHead;
  if (row >= arguments.rows) return;

  const float infinity = __int_as_float(0x7f800000);
  Values values[kSplits];
  float lse[kSplits], largest = -infinity;
#pragma unroll
  for (int split = 0; split < kSplits; ++split) {
    const long long from = (1LL * row * kSplits + split) * arguments.padded_heads + head;
    values[split] = arguments.split_outputs[from * kThreadsAHead + column];
    lse[split] = arguments.split_lse[from];
    if (lse[split] == infinity) lse[split] = -infinity;
    largest = fmaxf(largest, lse[split]);
  }

  float sums[kEach] = {}, total = 0;
#pragma unroll
  for (int split = 0; split < kSplits; ++split) {
    if (lse[split] == -infinity) continue;
    const float weight = expf(lse[split] - largest);
    total += weight;
#pragma unroll
    for (int i = 0; i < kEach; ++i) sums[i] = fmaf(weight, widen(values[split].each[i]), sums[i]);
  }

  // As in FlashMLA, a row with no key gets zeros and a log-sum-exp of +inf.
  const float scale = total == 0 ? 0 : 1 / total;
  Values merged;
#pragma unroll
  for (int i = 0; i < kEach; ++i) merged.each[i] = narrow(sums[i] * scale);
  arguments.output[1LL * place * kThreadsAHead + column] = merged;
  if (column == 0) arguments.lse[place] = total == 0 ? infinity : largest + logf(total);
}
