// The emulator's scheduler. It runs a grid on one x86-64 host thread: one block after the other, with a fiber
// for each GPU thread.
#pragma once
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

struct Index {
  u32 x, y, z;
};
static Index threadIdx, blockIdx, gridDim;
alignas(1024) static u8 shared_memory[SHARED_BYTES + 1024];  // The extra bytes detect overruns.

// Saves the caller's stack pointer and continues on another stack. A system call would cost 100 times more.
extern "C" void switch_stack(void** save, void* resume);
asm(".pushsection .text\n.hidden switch_stack\n.globl switch_stack\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp,(%rdi); mov %rsi,%rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret\n.popsection");

namespace fibers {

constexpr int STACK_WORDS = 16 << 10;
struct Lane {
  void* stack;
  const u32* watched;  // The lane sleeps while this holds `unchanged`.
  u32 unchanged;
};
struct Barrier {
  u32 arrived, generation;
};
constexpr int LANES = THREADS + PRODUCER_THREADS;
static Lane lanes[LANES];
static Barrier block, consumers, warps[LANES / 32];
static u32 running;
static void *scheduler, (*body)();
static const char* failure;

inline void wait_while(const u32* watched, u32 unchanged) {
  if (*watched != unchanged) return;
  Lane& lane = lanes[threadIdx.x];
  lane.watched = watched, lane.unchanged = unchanged;
  switch_stack(&lane.stack, scheduler);
}
inline void stop() {
  static const u32 never = 0;
  wait_while(&never, 0);
}
inline void fail(const char* why) { failure = why, stop(); }

inline void sync(Barrier& barrier, u32 expected) {
  if (++barrier.arrived < expected) return wait_while(&barrier.generation, barrier.generation);
  barrier.arrived = 0, barrier.generation++;
}

// Returns the values that all lanes of the warp passed. Two tables alternate, because a lane can be one
// exchange ahead of the rest of its warp.
template <class T> const T* exchange(const T& value) {
  static T tables[LANES / 32][2][32];
  Barrier& warp = warps[threadIdx.x / 32];
  T* table = tables[threadIdx.x / 32][warp.generation % 2];
  table[threadIdx.x % 32] = value;
  sync(warp, 32);
  return table;
}

inline bool advance_warp(u32 warp) {
  bool advanced = false;
  for (u32 thread = 32 * warp; thread < 32 * warp + 32 && !failure; thread++) {
    Lane& lane = lanes[thread];
    if (lane.watched && *lane.watched == lane.unchanged) continue;
    threadIdx.x = thread, advanced = true;
    switch_stack(&scheduler, lane.stack);
  }
  return advanced;
}

inline void run_block() {
  // The 24 extra words stagger the stacks over the cache's sets.
  alignas(16) static void* stacks[LANES][STACK_WORDS + 24];
  __builtin_memset(shared_memory, 0xff, sizeof shared_memory);
  block = consumers = {}, running = LANES;
  for (Barrier& warp : warps) warp = {};
  for (int thread = 0; thread < LANES; thread++) {
    void** entry = stacks[thread] + STACK_WORDS;
    *entry = (void*)+[] { body(), running--, stop(); };
    lanes[thread] = {entry - 6, nullptr, 0};
  }
  for (bool advanced = true; advanced;) {
    advanced = false;
    for (u32 warp = 0; warp < LANES / 32; warp++)
      while (advance_warp(warp)) advanced = true;
  }
  if (running && !failure) failure = "the threads of a block are deadlocked";
  for (u32 at = SHARED_BYTES; at < sizeof shared_memory; at++)
    if (shared_memory[at] != 0xff) failure = "a write lies outside shared memory";
}

// Runs the last block first, because a block may wait for later blocks (Stream-K) but never for earlier ones.
inline const char* run_grid(void (*kernel)(), const u32* grid) {
  body = kernel, failure = nullptr, gridDim = {grid[0], grid[1], grid[2]};
  for (u32 index = grid[0] * grid[1] * grid[2]; index-- && !failure;) {
    blockIdx = {index % grid[0], index / grid[0] % grid[1], index / grid[0] / grid[1]};
    run_block();
  }
  return failure;
}

}  // namespace fibers
