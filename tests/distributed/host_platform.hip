// Stands in for portable.hip, so that a C++ compiler builds the kernel for the CPU.
// A block is one thread of the host, and runs its own threads as coroutines.

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>
#include <ucontext.h>

#define KERNEL(threads) void
#define DEVICE inline
#define SHARED static thread_local
#define ARGUMENT const

namespace fusewright {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Launch {
  void (*kernel)(const void*);
  const void* argument;
  const char* failure;
};

struct Block {
  Launch* launch;
  u32 index, thread, arrivals, finished;
  bool has_ended[THREADS];
  pthread_t host_thread;
  ucontext_t scheduler, threads[THREADS];
  char stacks[THREADS][32768];
};
thread_local Block* running;

const char* failure() { return __atomic_load_n(&running->launch->failure, __ATOMIC_RELAXED); }

u32 thread_index() { return running->thread; }
u32 block_index() { return running->index; }
void pause_thread() { swapcontext(&running->threads[running->thread], &running->scheduler); }

void sync_block() {
  for (const u32 all_here = (running->arrivals++ / THREADS + 1) * THREADS; running->arrivals < all_here;) pause_thread();
}

u32 increment(u32* counter) { return __atomic_fetch_add(counter, 1u, __ATOMIC_RELAXED); }
void publish_stores() { __atomic_thread_fence(__ATOMIC_RELEASE); }
void store_release(u64* flag, u64 value) { __atomic_store_n(flag, value, __ATOMIC_RELEASE); }

void store_relaxed(u32* word, u32 value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }

u64 load_acquire(u64* flag) {
  pause_thread();
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE);
}

u32 load_relaxed(u32* word) {
  pause_thread();
  return __atomic_load_n(word, __ATOMIC_RELAXED);
}

float from_neighbour(float value, u32 distance) {
  SHARED float values[THREADS];
  sync_block();  // or a value could be overwritten before it is read
  values[thread_index()] = value;
  sync_block();
  return values[thread_index() ^ distance];
}

float inverse_root(float value) { return 1 / __builtin_sqrtf(value); }

u64 nanoseconds() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000ull + now.tv_nsec;
}

void fail(const char* why) {
  __atomic_store_n(&running->launch->failure, why, __ATOMIC_RELAXED);
  pause_thread();  // never resumed
}

float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
u32 bits_of_float(float value) { return __builtin_bit_cast(u32, value); }
float float_from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
u16 half_from_float(float value) { return __builtin_bit_cast(u16, static_cast<_Float16>(value)); }

void run_thread() {
  running->launch->kernel(running->launch->argument);
  running->has_ended[running->thread] = true;
  ++running->finished;
}

void* run_block(void* block) {
  Block* const state = running = static_cast<Block*>(block);
  for (u32 thread = 0; thread < THREADS; ++thread) {
    ucontext_t* context = &state->threads[thread];
    getcontext(context);
    context->uc_stack = {state->stacks[thread], 0, sizeof state->stacks[thread]};
    context->uc_link = &state->scheduler;
    makecontext(context, run_thread, 0);
  }
  while (state->finished < THREADS && !failure()) {
    const u32 arrivals = state->arrivals;
    for (state->thread = 0; state->thread < THREADS && !failure(); ++state->thread)
      if (!state->has_ended[state->thread]) swapcontext(&state->scheduler, &state->threads[state->thread]);
    if (state->arrivals == arrivals) sched_yield();  // there may be more blocks than cores
  }
  return nullptr;
}

template <class Argument>
void apply(void (*kernel)(Argument), const void* argument) {
  kernel(*static_cast<const Argument*>(argument));
}

// Returns why the kernel failed, if it did.
template <auto kernel>
const char* run(u32 count, const void* argument) {
  Launch launch = {[](const void* given) { apply(kernel, given); }, argument, nullptr};
  Block* const blocks = static_cast<Block*>(calloc(count, sizeof(Block)));
  for (u32 index = 0; index < count; ++index) {
    blocks[index].launch = &launch;
    blocks[index].index = index;
    if (pthread_create(&blocks[index].host_thread, nullptr, run_block, blocks + index)) abort();
  }
  for (u32 index = 0; index < count; ++index) pthread_join(blocks[index].host_thread, nullptr);
  free(blocks);
  return launch.failure;
}

}  // namespace fusewright
