// What every kernel needs: torch's threads, reusable scratch memory, and a C entry point.
#pragma once

#include <atomic>
#include <new>

#include "matrix_unit.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

Index thread_count();
void on_threads(Index threads, void (*work)(Index, Index, void*), void* context);

// Uninitialised memory that lasts until this object's end. Each thread keeps its memory between
// calls, because the system pages a large fresh buffer in ten times more slowly than it is written.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  template <class T>
  T* take(Index count) {
    return static_cast<T*>(take_bytes(count * sizeof(T)));
  }
  template <class T>
  T* zeros(Index count) {
    T* memory = take<T>(count);
    zero(memory, count);
    return memory;
  }

 private:
  void* take_bytes(size_t bytes);
  size_t mark_;
};

// Runs work(item, scratch) for each item. Threads take items as they come free, so an item's result
// must not depend on who runs it: that is what makes every kernel repeatable to the bit.
template <class Work>
void parallel(Index items, Work work) {
  struct Job {
    Work& work;
    Index items;
    std::atomic<Index> next{0};
    std::atomic<bool> out_of_memory{false};
  } job{work, items};
  on_threads(
      std::min(items, thread_count()),
      [](Index, Index, void* context) {
        Job& job = *static_cast<Job*>(context);
        MatrixUnit unit;
        try {
          for (Index item; (item = job.next++) < job.items;) {
            Scratch scratch;
            job.work(item, scratch);
          }
        } catch (const std::bad_alloc&) {
          job.out_of_memory = true;
        }
      },
      &job);
  if (job.out_of_memory) throw std::bad_alloc();
}

// The part-th of `parts` nearly equal runs of 0 … total − 1.
struct Share {
  Index begin, end;
  Share(Index total, Index parts, Index part)
      : begin(total * part / parts), end(total * (part + 1) / parts) {}
};

// Runs a kernel's body. Returns 0, or 1 if memory ran out.
template <class Body>
int guarded(Body body) {
  try {
    body();
    return 0;
  } catch (const std::bad_alloc&) {
    return 1;
  }
}

// The same for body(T{}), where T is the type of the tensors' elements.
template <class Body>
int guarded(Index is_bf16, Body body) {
  return guarded([&] { is_bf16 ? body(BF16{}) : body(float{}); });
}
