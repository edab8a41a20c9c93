// What the tests of src/simt share.
#pragma once

#include <gtest/gtest.h>

#include <cstring>

#include "probes.h"
#include "simt/executor/executor.h"

namespace pumice::test {

// Runs a test once in each of the executor's orders.
class InEachOrder : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override { simt::executor::set_order(GetParam()); }
  void TearDown() override { simt::executor::set_order("alternating"); }
};

template <class T>
std::vector<T> view_as(const Words& words) {
  std::vector<T> values(words.size() * 4 / sizeof(T));
  std::memcpy(values.data(), words.data(), words.size() * 4);
  return values;
}

}  // namespace pumice::test

#define PUMICE_RUN_IN_EACH_ORDER(suite)                                           \
  INSTANTIATE_TEST_SUITE_P(Simt, suite, testing::Values("forwards", "backwards"), \
                           [](const auto& order) { return order.param; })
