// Dropout whose mask is a hash of each element's index, so that the backward pass can make it again
// instead of storing it. The reference is ops/dropout/reference.py.
#include "runtime.h"

namespace {

// The finaliser of MurmurHash3: every bit of the input affects every bit of the result.
INLINE Bits mix(Bits x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

}  // namespace

// `key` is two numbers below 2³². An element is dropped if its hash is below `threshold`.
EXPORT int dropout(const void* input, const int64_t* key, void* output, Index count,
                   Index threshold, double scale, Index is_bf16) {
  return guarded(is_bf16, [&](auto type) {
    using T = decltype(type);
    constexpr Index RUN = 1 << 16;
    parallel(ceil_div(count, RUN), [=](Index item, Scratch&) {
      Bits lanes{};
      for (Index lane = 0; lane < LANES; lane++) lanes[lane] = lane;
      uint32_t first_key = key[0], second_key = key[1];
      for (Index i = item * RUN; i < std::min(count, (item + 1) * RUN); i += LANES) {
        Bits hash = mix(mix(lanes + uint32_t(i) + first_key) ^ second_key);
        Vec factor = select((Bits)(hash < uint32_t(threshold)), Vec{}, splat(scale));
        store((T*)output + i, load((const T*)input + i, count - i) * factor, count - i);
      }
    });
  });
}
