#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>

#include "core/dispatch.h"
#include "support/backends.h"
#include "support/errors.h"

namespace pumice {
namespace {

// An emulated run says in PUMICE_TEST_FASTEST what its processor must be found to have.
TEST(Backend, TheFastestIsChosenUnlessOneIsForced) {
  const std::string fastest = to_string(cpu_backends().front());
  if (const char* expected = std::getenv("PUMICE_TEST_FASTEST")) {
    EXPECT_EQ(fastest, expected);
  }
  const char* forced = std::getenv("PUMICE_BACKEND");
  EXPECT_EQ(to_string(cpu_backend()), forced && *forced != '\0' ? forced : fastest);
}

TEST(Backend, EveryOfferedOneCanBeChosen) {
  EXPECT_EQ(std::ranges::count(cpu_backends(), Backend::scalar), 1);
  for (const Backend backend : cpu_backends()) {
    const test::ScopedBackend chosen(backend);
    EXPECT_EQ(cpu_backend(), backend);
    EXPECT_EQ(backend_for(Device{}), backend);
  }
}

TEST(Backend, AnyOtherIsRefusedAndChangesNothing) {
  const Backend before = cpu_backend();
  const char* foreign = cpu_backends().front() == Backend::neon ? "avx2" : "neon";
  for (const std::string name : {foreign, "cuda", "AVX2", ""}) {
    const std::string message = test::error_from([&] { set_cpu_backend(name); });
    EXPECT_TRUE(message.ends_with("got '" + name + "'")) << message;
    EXPECT_NE(message.find("scalar"), std::string::npos) << message;
    EXPECT_EQ(cpu_backend(), before);
  }
}

TEST(Backend, CudaTensorsNeedACudaBuild) {
  const Device gpu{.kind = Device::Kind::cuda, .index = 2};
#ifdef PUMICE_WITH_CUDA
  EXPECT_EQ(backend_for(gpu), Backend::cuda);
#else
  const std::string message = test::error_from<BackendError>([&] { backend_for(gpu); });
  EXPECT_NE(message.find("cuda:2"), std::string::npos) << message;
  EXPECT_NE(message.find("PUMICE_CUDA=ON"), std::string::npos) << message;
#endif
}

}  // namespace
}  // namespace pumice
