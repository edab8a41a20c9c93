#include "gemm/gathered.h"

#include "gemm/integer_panels.h"

namespace pumice::PUMICE_TARGET {
namespace {

// A row of bfloat16 values need not start on a word.
template <class Products>
PUMICE_INLINE Products::Word word_at(const void* row, std::int64_t word) {
  typename Products::Word value{};
  memcpy(&value, static_cast<const char*>(row) + (word * sizeof value), sizeof value);
  return value;
}

// Keeps the compiler from indexing with an offset for each row, which would use up the registers.
PUMICE_INLINE const void* opaque(const void* pointer) {
  asm("" : "+r"(pointer));
  return pointer;
}

template <int height, int vectors, class Products, class RowAt>
PUMICE_INLINE void add_rows_times_panel(RegisterTile<height, vectors, Products>& tile,
                                        const RowAt& row_at, const float* panel,
                                        std::int64_t depth) {
  const void* rows[height];
  PUMICE_UNROLL
  for (int r = 0; r < height; ++r) rows[r] = opaque(row_at(r));
  std::int64_t word = 0;
  do {
    tile.add_product([&](int r) { return word_at<Products>(rows[r], word); }, panel);
    panel += std::int64_t{vectors} * lanes;
  } while (++word < depth);
}

#ifdef PUMICE_TARGET_AVX512
// A tile of one vector loads a word for each product, and waits for those loads. This one loads two
// adjacent words at a time, and keeps the sums of the first and the second in alternate lanes.
template <int height, class Products>
struct TwinTile {
  Floats lower[height] = {};
  Floats upper[height] = {};

  // Adds the first word at left(r) times `first`, and the next times `second`.
  template <class Left>
  PUMICE_INLINE void add_products(const Left& left, Floats first, Floats second) {
    const Floats low = _mm512_unpacklo_ps(first, second);
    const Floats high = _mm512_unpackhi_ps(first, second);
    PUMICE_UNROLL
    for (int r = 0; r < height; ++r) {
      const auto twins = bit_cast<Floats>(_mm512_broadcastq_epi64(_mm_loadu_si64(left(r))));
      lower[r] = Products::add(twins, low, lower[r]);
      upper[r] = Products::add(twins, high, upper[r]);
    }
  }
  [[nodiscard]] PUMICE_INLINE Floats first(int r) const {
    return _mm512_shuffle_ps(lower[r], upper[r], 0x88);
  }
  [[nodiscard]] PUMICE_INLINE Floats second(int r) const {
    return _mm512_shuffle_ps(lower[r], upper[r], 0xDD);
  }
};

// `depth` is even.
template <int height, class Products>
PUMICE_INLINE void multiply_in_twins(RegisterTile<height, 1, Products>& tile,
                                     const ListedRows& left, std::int64_t first, const float* panel,
                                     std::int64_t depth) {
  const char* rows[height];
  PUMICE_UNROLL
  for (int r = 0; r < height; ++r) rows[r] = static_cast<const char*>(opaque(left.at(first + r)));
  TwinTile<height, Products> twins;
  std::int64_t byte = 0;
  do {
    twins.add_products([&](int r) { return rows[r] + byte; }, load(panel), load(panel + lanes));
    panel += 2 * std::int64_t{lanes};
  } while ((byte += 8) < 4 * depth);
  PUMICE_UNROLL
  for (int r = 0; r < height; ++r) tile.sums[r][0] = twins.first(r) + twins.second(r);
}

// Takes the first rows of sums that are one vector wide.
template <int height, class Products>
PUMICE_INLINE void add_outer_in_twins(const OuterProducts& products) {
  TwinTile<height / 2, Products> twins;
  std::int64_t term = 0;
  do {
    const auto* left =
        static_cast<const float*>(opaque(products.lefts[term] + products.first_left));
    const Floats right = load(products.rights[term] + products.first_right);
    twins.add_products([left](std::int64_t r) { return left + (2 * r); }, right, right);
  } while (++term < products.terms);
  RegisterTile<height, 1> tile;
  PUMICE_UNROLL
  for (int r = 0; r < height; ++r)
    tile.sums[r][0] = r % 2 == 0 ? twins.first(r / 2) : twins.second(r / 2);
  tile.add_to([&](std::int64_t r) { return products.sums + (r * lanes); });
}
#endif

#ifdef PUMICE_HAS_INTEGER_PANELS
// The sums are int32 until `multiply_rows` scales them.
template <bool has_vnni>
struct IntegerProducts {
  using Word = std::int32_t;

  static PUMICE_INLINE Floats spread(Word word) { return bit_cast<Floats>(broadcast<Ints>(word)); }
  static PUMICE_INLINE Floats add(Floats a, Floats b, Floats sum) {
    if constexpr (has_vnni) {
      VnniProducts::add_pairs(sum, a, b);
    } else {
      // A compiler would start more products than the registers can hold.
      Floats product;
      asm("vpmaddwd %3, %2, %1\n vpaddd %1, %0, %0" : "+v"(sum), "=&v"(product) : "v"(a), "v"(b));
    }
    return sum;
  }
};

template <int height, int vectors, bool has_vnni>
PUMICE_INLINE void multiply_rows(RegisterTile<height, vectors, IntegerProducts<has_vnni>>& tile,
                                 const RowProducts& products, std::int64_t first) {
  using Run = IntegerPanels<VnniProducts>;
  constexpr std::int64_t header = Run::first_pair_row;
  static_assert(Run::step_row == 0);
  add_rows_times_panel(
      tile, [&](int r) { return products.left.from_word(header).at(first + r); },
      products.right + (header * vectors * lanes), products.depth - header);
  PUMICE_UNROLL
  for (int r = 0; r < height; ++r) {
    const float step = word_at<FloatProducts>(products.left.at(first + r), 0);
    PUMICE_UNROLL
    for (std::int64_t v = 0; v < vectors; ++v) {
      Floats& sum = tile.sums[r][v];
      sum = to_float(bit_cast<Ints>(sum)) * step * load(products.right + (v * lanes));
    }
  }
}
#endif

template <int height, int vectors, class Products>
PUMICE_INLINE void multiply_rows(RegisterTile<height, vectors, Products>& tile,
                                 const RowProducts& products, std::int64_t first) {
#ifdef PUMICE_TARGET_AVX512
  if constexpr (vectors == 1) {
    if (products.depth % 2 == 0) {
      multiply_in_twins(tile, products.left, first, products.right, products.depth);
      return;
    }
  }
#endif
  add_rows_times_panel(
      tile, [&](int r) { return products.left.at(first + r); }, products.right, products.depth);
}

template <class Products>
struct Tiles {
  template <int height, int vectors>
  struct OfRows {
    static PUMICE_INLINE void run(std::int64_t first, const RowProducts* products) {
      for (std::int64_t byte = 0; byte < products->coming_bytes; byte += 64) {
        PUMICE_UNROLL
        for (int r = 0; r < height; ++r) {
          prefetch_bytes(static_cast<const char*>(products->coming.at(first + r)) + byte, 1);
        }
      }
      RegisterTile<height, vectors, Products> tile;
      multiply_rows(tile, *products, first);
      tile.add_to([sums = products->sums, stride = products->sums_stride,
                   rows = products->sum_rows + first](int r) { return sums + (rows[r] * stride); });
    }
  };

  template <int height, int vectors>
  struct Outer {
    static PUMICE_INLINE void run(std::int64_t first, const OuterProducts& products) {
      RegisterTile<height, vectors, Products> tile;
      std::int64_t term = 0;
      do {
        const void* left = opaque(products.lefts[term] + products.first_left + first);
        tile.add_product([left](int r) { return word_at<Products>(left, r); },
                         products.rights[term] + products.first_right);
      } while (++term < products.terms);
      tile.add_to([&](int r) { return products.sums + ((first + r) * vectors * lanes); });
    }
  };

  static void add(const RowProducts& products) {
    auto nothing = [] {};
    run_tiles<OfRows>(products.rows, products.vectors, nothing, &products);
  }

  static void add(OuterProducts products, RowFetcher (&fetchers)[2]) {
    auto fetch = [&] {
      fetchers[0]();
      fetchers[1]();
    };
#ifdef PUMICE_TARGET_AVX512
    constexpr int tall = outer_tile_height(1);
    for (; products.vectors == 1 && products.rows >= tall; products.rows -= tall) {
      fetch();
      add_outer_in_twins<tall, Products>(products);
      products.first_left += tall;
      products.sums += std::int64_t{tall} * lanes;
    }
#endif
    run_tiles<Outer>(products.rows, products.vectors, fetch, products);
  }
};

template <int height, int vectors>
[[gnu::noinline]] void add_chain(const ChainedProducts& products) {
  RegisterTile<height, vectors> tile;
  std::int64_t term = 0;
  do {
    add_rows_times_panel(
        tile, [&](int r) { return products.lefts[(term * tile_height) + r] + products.first_left; },
        products.rights[term] + products.first_right, products.depth);
  } while (++term < products.terms);
  tile.add_to(
      [sums = products.sums, stride = products.sums_stride](int r) { return sums + (r * stride); });
}

}  // namespace

// Intel's processors have the bfloat16 instruction too, but multiply floats faster. AVX-512 without
// VNNI multiplies integers no faster than floats.
gemm::Words words_for_bfloat16([[maybe_unused]] bool has_vnni) {
#if defined(PUMICE_TARGET_AVX512)
  if (__builtin_cpu_supports("avx512bf16") && __builtin_cpu_is("amd")) {
    return gemm::Words::bfloat16_pairs;
  }
  return has_vnni ? gemm::Words::vnni_pairs : gemm::Words::floats;
#elif defined(PUMICE_TARGET_AVX2)
  return has_vnni ? gemm::Words::vnni_pairs : gemm::Words::integer_pairs;
#else
  return gemm::Words::floats;
#endif
}

#ifdef PUMICE_TARGET_AVX512
void interleave_rows(float* words, std::int64_t stride, ListedRows rows, std::int64_t count) {
  // Word i of `lower` names value i of the first row and value i of the second.
  const UInts lower = (lane_indices() * 0x10001U) + (32U << 16);
  const UInts upper = lower + (16 * 0x10001U);
  for (std::int64_t word = 0; 4 * word < rows.row_bytes; word += lanes) {
    const std::int64_t values = smaller((rows.row_bytes / 2) - (2 * word), 32);
    const auto mask = static_cast<__mmask32>((std::uint64_t{1} << values) - 1);
    const auto row_at = [part = rows.from_word(word), mask](std::int64_t i) {
      return _mm512_maskz_loadu_epi16(mask, part.at(i));
    };
    float* to = words + (2 * word);
    for (std::int64_t i = 0; i < count; i += 2, to += stride) {
      const __m512i first = row_at(i);
      const __m512i second = i + 1 < count ? row_at(i + 1) : __m512i{};
      const auto pick = [&](UInts places) {
        return bit_cast<Floats>(
            _mm512_permutex2var_epi16(first, bit_cast<__m512i>(places), second));
      };
      store(to, pick(lower));
      if (values > lanes) store(to + lanes, pick(upper));
    }
  }
}
#else
void interleave_rows(float* /*words*/, std::int64_t /*stride*/, ListedRows /*rows*/,
                     std::int64_t /*count*/) {
  __builtin_trap();
}
#endif

void add_row_products(const RowProducts& products) {
  switch (products.words) {  // NOLINT(readability-trivial-switch): on some targets
#ifdef PUMICE_TARGET_AVX512
    case gemm::Words::bfloat16_pairs:
      Tiles<Bfloat16Products>::add(products);
      break;
#endif
#ifdef PUMICE_TARGET_AVX2
    case gemm::Words::integer_pairs:
      Tiles<IntegerProducts<false>>::add(products);
      break;
#endif
#ifdef PUMICE_HAS_INTEGER_PANELS
    case gemm::Words::vnni_pairs:
      Tiles<IntegerProducts<true>>::add(products);
      break;
#endif
    default:
      Tiles<FloatProducts>::add(products);
  }
}

void add_chained_products(const ChainedProducts& products) {
  with_count<tile_height>(products.rows, [&]<int height> {
    with_count<tile_vectors>(products.vectors,
                             [&]<int width> { add_chain<height, width>(products); });
  });
}

void add_outer_products(const OuterProducts& products, RowFetcher (&fetchers)[2]) {
#ifdef PUMICE_TARGET_AVX512
  if (products.in_words) {
    Tiles<Bfloat16Products>::add(products, fetchers);
    return;
  }
#endif
  Tiles<FloatProducts>::add(products, fetchers);
}

}  // namespace pumice::PUMICE_TARGET
