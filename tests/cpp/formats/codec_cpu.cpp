#include "codec_kernel.h"
#include "optim/engine/codecs.h"
#include "simd/memory.h"

namespace pumice::PUMICE_TARGET {

float round_trip(const CodecCall& call) {
  float scale = 0;
  with_codec({.codec = call.codec}, [&]<class Format>(Format codec) {
    // The others have no fixed table of levels, and are tested through the step.
    if constexpr (std::is_same_v<Format, Tapered> || std::is_same_v<Format, Dynamic<true>> ||
                  std::is_same_v<Format, Dynamic<false>>) {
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
