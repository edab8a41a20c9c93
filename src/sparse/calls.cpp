// The public functions that take no workspace, and check all that they are given.
#include "sparse/calls.h"

#include "sparse/stream_scratch.h"

namespace pumice {
namespace {

class PublicCall {
 public:
  explicit PublicCall(Stream stream) : stream_(stream), scratch_(stream) {}
  SparseCall get() { return {.stream = stream_, .scratch = scratch_}; }

 private:
  Stream stream_;
  StreamScratch scratch_;
};

}  // namespace

void sparse_link(const SparseSites& coarse, const SparseSites& fine, const SparseWindow& window,
                 bool submanifold, const Buffer& neighbours, Stream stream) {
  sparse_link(coarse, fine, window, submanifold, neighbours, PublicCall(stream).get());
}

std::int64_t voxelize(std::string_view op, const Voxelize& arguments, Stream stream) {
  return voxelize(op, arguments, PublicCall(stream).get());
}

void group_rows(std::string_view op, const TensorView& group_of_row, const Buffer& members,
                const Buffer& spans, Stream stream) {
  group_rows(op, group_of_row, members, spans, PublicCall(stream).get());
}

void pool_rows(std::string_view op, const PoolRows& arguments, Stream stream) {
  pool_rows(op, arguments, PublicCall(stream).get());
}

void pool_rows_backward(std::string_view op, const PoolRowsBackward& arguments, Stream stream) {
  pool_rows_backward(op, arguments, PublicCall(stream).get());
}

void gather_rows(std::string_view op, const TensorView& input, const RowLists& lists,
                 const Buffer& filler, const TensorView& output, Stream stream) {
  gather_rows(op, input, lists, filler, output, PublicCall(stream).get());
}

void scatter_to_dense(std::string_view op, const Buffer& features, const Buffer& indices,
                      const TensorView& dense, Stream stream) {
  scatter_to_dense(op, features, indices, dense, PublicCall(stream).get());
}

void gather_from_dense(std::string_view op, const TensorView& dense, const Buffer& indices,
                       const Buffer& features, Stream stream) {
  gather_from_dense(op, dense, indices, features, PublicCall(stream).get());
}

}  // namespace pumice
