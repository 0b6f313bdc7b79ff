#include "runtime.h"

#include <sys/mman.h>

#include <vector>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace {

// libtorch's C interface to its own thread pool. Linking a second OpenMP would crash on macOS.
int32_t (*torch_parallel_for)(Index, Index, Index, void (*)(Index, Index, void*), void*);
int32_t (*torch_get_num_threads)(uint32_t*);

bool poison_scratch = false;

constexpr size_t HUGE_PAGE = 2 << 20;
constexpr size_t MOST_KEPT_BYTES = 256 << 20;

void prefer_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] size_t bytes) {
#if defined(MADV_HUGEPAGE)
  uintptr_t begin = round_up((uintptr_t)memory, HUGE_PAGE),
            end = ((uintptr_t)memory + bytes) / HUGE_PAGE * HUGE_PAGE;
  if (begin < end) madvise((void*)begin, end - begin, MADV_HUGEPAGE);
#endif
}

struct Mapping {
  char* memory = nullptr;
  size_t bytes = 0;
  static Mapping of(size_t bytes) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
    prefer_huge_pages(memory, bytes);
    return {static_cast<char*>(memory), bytes};
  }
  void release() {
    if (memory) munmap(memory, bytes);
    *this = {};
  }
};

// A stack in one kept mapping. What does not fit gets a mapping of its own, and the kept one is
// enlarged for the next call.
struct Arena {
  Mapping kept;
  std::vector<std::pair<size_t, Mapping>> overflow;  // With the stack's height at each.
  size_t height = 0, wanted = 0;

  void* take(size_t bytes) {
    if (height == 0 && kept.bytes < wanted) {
      kept.release();
      kept = Mapping::of(wanted);
    }
    size_t start = height;
    if (start + bytes > kept.bytes) overflow.emplace_back(start, Mapping::of(bytes));
    height += bytes;
    wanted = std::max(wanted, std::min(height, MOST_KEPT_BYTES));
    return height > kept.bytes ? overflow.back().second.memory : kept.memory + start;
  }
  void unwind(size_t mark) {
    for (; !overflow.empty() && overflow.back().first >= mark; overflow.pop_back())
      overflow.back().second.release();
    height = mark;
  }
  ~Arena() { kept.release(); }
};

thread_local Arena arena;

// Linux lets a process use AMX only once it has asked, as torch's own convolutions do.
[[maybe_unused]] bool may_use_matrix_unit() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr unsigned AMX_BF16 = 1 << 22, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18;
  unsigned a, b, c, d;
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && d & AMX_BF16 &&
         syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
  return false;
#endif
}

}  // namespace

Scratch::Scratch() : mark_(arena.height) {}
Scratch::~Scratch() { arena.unwind(mark_); }

void* Scratch::take_bytes(size_t bytes) {
  // A spare line keeps buffers of equal, round sizes out of each other's cache sets.
  bytes = round_up(bytes, 64) + 64;
  void* memory = arena.take(bytes);
  if (poison_scratch) std::memset(memory, 0xff, bytes);
  return memory;
}

Index thread_count() {
  uint32_t threads = 1;
  if (torch_get_num_threads) torch_get_num_threads(&threads);
  return threads;
}

void on_threads(Index threads, void (*work)(Index, Index, void*), void* context) {
  if (threads > 1)
    torch_parallel_for(0, threads, 1, work, context);
  else
    work(0, 1, context);
}

EXPORT int use_threads(void* parallel_for, void* get_num_threads) {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(parallel_for);
  torch_get_num_threads = reinterpret_cast<decltype(torch_get_num_threads)>(get_num_threads);
  return 0;
}

// For a fresh output tensor: huge pages make its first write several times faster.
EXPORT int advise_huge_pages(void* memory, Index bytes) {
  prefer_huge_pages(memory, bytes);
  return 0;
}

// For tests: fills scratch memory with NaN, so that reading what was never written shows.
EXPORT int poison(Index enabled) {
  poison_scratch = enabled;
  return 0;
}

// The best build that this processor runs: 0 baseline, 1 AVX2, 2 AVX-512, 3 AVX-512 with bfloat16,
// 4 AMX. Only the baseline build is asked, as the others may not run at all.
EXPORT int instruction_level() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return 1;
#if defined(__clang__) || __GNUC__ >= 10
  if (__builtin_cpu_supports("avx512bf16")) return may_use_matrix_unit() ? 4 : 3;
#endif
  return 2;
#else
  return 0;
#endif
}
