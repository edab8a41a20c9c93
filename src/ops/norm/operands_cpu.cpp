// Brings operands into the form that the CPU kernels read.
#include "ops/norm/operands_cpu.h"
#include "core/huge_pages.h"

namespace pumice::PUMICE_TARGET {

float* widened(const rows::Operand& parameter, std::int64_t width, float absent, float* scratch) {
  if (parameter.data != nullptr && parameter.dtype == DType::float32) {
    return static_cast<float*>(parameter.data);
  }
  Segments(width, 1).each([&](Span span) {
    if (parameter.data == nullptr) {
      for (std::int64_t column = span.begin; column < span.end; ++column) scratch[column] = absent;
      return;
    }
    with_format(parameter.dtype, [&]<class Format>(Format) {
      const Row<Format> from(parameter.data);
      const Row<Float32> to(scratch);
      sweep(span, [=]<class F>(F, std::int64_t at) { to.set(at, from.template get<F>(at)); });
    });
  });
  return scratch;
}

void advise_output(const rows::Operand& output, std::int64_t count) {
  if (output.data != nullptr) advise_huge_pages(output.data, count * output.element_size());
}

void run_norm_packing(const norm::Packing& packing, Stream /*stream*/) {
  const rows::Operand to{packing.to, packing.from.dtype};
  advise_output(to, packing.count);
  share_out(packing.count, packing.count, [&](Span span) {
    gather_strided(to.at(span.begin), packing.from.data, packing.strides, to.element_size(),
                   span.begin, span.end - span.begin);
  });
}

}  // namespace pumice::PUMICE_TARGET
