// All that differs between AMD and NVIDIA. This text is put in front of a kernel's.

namespace fusewright {

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#if defined(__HIP__)

#define KERNEL(threads) __attribute__((global, amdgpu_flat_work_group_size(1, threads))) void
#define DEVICE __attribute__((device, always_inline)) inline
#define SHARED __attribute__((shared))
#define ARGUMENT const

DEVICE u32 thread_index() { return __builtin_amdgcn_workitem_id_x(); }
DEVICE u32 block_index() { return __builtin_amdgcn_workgroup_id_x(); }

DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE u32 increment(u32* counter) { return __atomic_fetch_add(counter, 1u, __ATOMIC_RELAXED); }

// A block's barrier does not wait for stores, so each wave must push its own out to the other GPUs.
DEVICE void publish_stores() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
#if defined(__GFX9__)
  asm volatile("s_waitcnt vmcnt(0)" : : : "memory");  // LLVM may drop the fence's own wait (llvm-project pull 178316)
#endif
}

DEVICE void store_release(u64* flag, u64 value) {
  publish_stores();
  __atomic_store_n(flag, value, __ATOMIC_RELAXED);
}

DEVICE u64 load_acquire(u64* flag) { return __atomic_load_n(flag, __ATOMIC_ACQUIRE); }

// For a word that is its own flag, and stays on one GPU.
DEVICE void store_relaxed(u32* word, u32 value) { __atomic_store_n(word, value, __ATOMIC_RELAXED); }
DEVICE u32 load_relaxed(u32* word) { return __atomic_load_n(word, __ATOMIC_RELAXED); }

// The value of the thread whose index differs in the bit `distance`, which is under 32. All threads call it together.
DEVICE float from_neighbour(float value, u32 distance) {
  const u32 lane = __builtin_amdgcn_mbcnt_hi(~0u, __builtin_amdgcn_mbcnt_lo(~0u, 0));
  return __builtin_bit_cast(float, __builtin_amdgcn_ds_bpermute((lane ^ distance) * 4, __builtin_bit_cast(int, value)));
}

DEVICE float inverse_root(float value) { return 1 / __builtin_sqrtf(value); }

// The counter runs at 100 MHz. On older chips it is slower, which only lengthens a timeout.
DEVICE u64 nanoseconds() { return __builtin_readsteadycounter() * 10; }
DEVICE void fail(const char*) { __builtin_trap(); }

DEVICE float float_from_bits(u32 bits) { return __builtin_bit_cast(float, bits); }
DEVICE u32 bits_of_float(float value) { return __builtin_bit_cast(u32, value); }
DEVICE float float_from_half(u16 bits) { return __builtin_bit_cast(_Float16, bits); }
DEVICE u16 half_from_float(float value) { return __builtin_bit_cast(u16, static_cast<_Float16>(value)); }

#else

// Without the 1, the compiler saves registers by loading the ranks' parts in two trips.
#define KERNEL(threads) __global__ void __launch_bounds__(threads, 1)
#define DEVICE __device__ __forceinline__
#define SHARED __shared__
#define ARGUMENT const __grid_constant__  // or indexing an array in it would copy it all to local memory

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE u32 block_index() { return blockIdx.x; }
DEVICE void sync_block() { __syncthreads(); }
DEVICE u32 increment(u32* counter) { return atomicAdd(counter, 1u); }

// Here a release after the block's barrier covers the stores of all its threads.
DEVICE void publish_stores() {}

DEVICE void store_release(u64* flag, u64 value) {
  asm volatile("st.release.sys.global.u64 [%0], %1;" : : "l"(flag), "l"(value) : "memory");
}

DEVICE u64 load_acquire(u64* flag) {
  u64 value;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(flag) : "memory");
  return value;
}

DEVICE void store_relaxed(u32* word, u32 value) {
  asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" : : "l"(word), "r"(value) : "memory");
}

DEVICE u32 load_relaxed(u32* word) {
  u32 value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

DEVICE float from_neighbour(float value, u32 distance) { return __shfl_xor_sync(~0u, value, distance); }
DEVICE float inverse_root(float value) { return rsqrtf(value); }

DEVICE u64 nanoseconds() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

DEVICE void fail(const char* why) { __assertfail(why, "fusewright", 0, "a kernel", sizeof(char)); }

DEVICE float float_from_bits(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 bits_of_float(float value) { return __float_as_uint(value); }

DEVICE float float_from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 half_from_float(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

#if __CUDA_ARCH__ >= 800
#define HAS_BFLOAT16
DEVICE u32 bfloats_from_floats(float low, float high) {
  u32 word;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  return word;
}
#endif

#endif

}  // namespace fusewright
