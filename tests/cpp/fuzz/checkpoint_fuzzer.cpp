// Edits a good checkpoint as the input says. The optimizer must either refuse the file and stay as
// it was, or take all of it and then be able to step.
#include "fuzz/fuzzing.h"
#include "optim/api/model.h"
#include "optim/api/resealed.h"
#include "pumice/error.h"

namespace pumice::test {
namespace {

std::string edited(std::string file, Input input) {
  const bool reseals = input.byte() % 4 != 0;
  while (!input.empty() && !file.empty()) {
    const int kind = input.byte();
    // The header and the step counts are at the start, and the scales near the end.
    const std::size_t distance = input.byte() + (kind / 128 * 256 * input.byte());
    const std::size_t at = (kind % 2 == 0 ? distance : ~distance + file.size()) % file.size();
    const auto value = static_cast<char>(input.byte());
    switch (kind / 2 % 16) {
      case 0:
        file.resize(at);
        break;
      case 1:
        file.insert(at, 1, value);
        break;
      default:
        file[at] = value;
    }
  }
  return reseals && file.size() >= 4 ? resealed(file) : file;
}

void try_loading(Input input) {
  static const Folder folder;
  Model model({3, 4096}, DType::bfloat16);
  Optimizer optimizer(AdamW{}, model.trainables(), {.max_grad_norm = 1.0});
  model.train(optimizer, 1);
  const auto saved = [&] {
    optimizer.save(folder.file);
    return contents_of(folder.file);
  };
  const std::string before = saved();
  const std::string file = edited(before, input);
  write_file(folder.file, file);
  try {
    optimizer.load(folder.file);
  } catch (const CheckpointError&) {
    require(file != before, "a good file loads");
    require(saved() == before, "a refused file changes nothing");
    return;
  }
  const bool is_converted = file.starts_with("pumice optimizer\nformat 1\n");
  require(is_converted || saved() == file, "a file is loaded whole");
  model.train(optimizer, 1);
}

}  // namespace
}  // namespace pumice::test

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  pumice::test::try_loading(pumice::test::Input({data, size}));
  return 0;
}
