#include "codec_kernel.h"
#include "optim/engine/codecs.h"
#include "simd/memory.h"

namespace pumice::PUMICE_TARGET {

float round_trip(const CodecCall& call) {
  float scale = 0;
  with_codec({.table = call.table, .codec = call.codec}, [&]<class Format>(Format codec) {
    // The small floats decode a whole tile at a time, and are tested through the step.
    if constexpr (!requires { typename Format::Stored; }) {
      scale = codec.scale_for(call.largest);
      for (int i = 0; i < call.count; i += lanes) {
        UInts noise{};
        memcpy(&noise, call.noise + i, sizeof noise);
        const Ints codes = codec.encode(load(call.values + i), codec.inverse_of(scale), noise);
        memcpy(call.codes + i, &codes, sizeof codes);
        store(call.decoded + i, codec.template decode<Floats>(codes, scale));
      }
    }
  });
  return scale;
}

}  // namespace pumice::PUMICE_TARGET
