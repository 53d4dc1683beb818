// How ranks sum one or two tensors. Both kernels do it this way, so a rank that runs one can meet a rank that runs the
// other. RANKS, THREADS and FORMAT are defined by whoever builds them.
//
// The two inputs count as one run of 16-byte packs. A thread owns one pack, and a block meets only the block of the
// same index on the other ranks. Each rank has a buffer that all ranks can reach:
//
//     Pack slots[2][capacity];  Gate gates[blocks];
//
// Rounds alternate between the two slots, so no barrier is needed on the way out: a block that writes a slot again
// has passed the barrier of the round between, which a peer enters only when it has finished reading.

namespace fusewright {

constexpr int MAX_RANKS = 8;
constexpr int POLLS_PER_CLOCK_READ = 256;

struct alignas(16) Pack {
  u32 words[4];
};

struct alignas(128) Gate {
  u64 arrivals[2][MAX_RANKS];  // by slot and sender: the round in the high half, the call's signature in the low
  u32 ticket;                  // counts a block's starts and ends, so it is odd while one runs
};

struct Call {
  Pack* buffers[MAX_RANKS];
  const Pack* inputs[2];
  Pack* outputs[2];
  u32 packs[2];
  u32 capacity;
  u32 rank;
  u64 timeout_ns;
};

// A format reads and writes the numbers in one 32-bit word.

struct Float32 {
  static constexpr u32 ID = 0, PER_WORD = 1, NEGATIVE_ZEROS = 0x80000000;
  static DEVICE float widen(u32 word, u32) { return float_from_bits(word); }
  static DEVICE u32 narrow(const float* values) { return bits_of_float(values[0]); }
};

struct Float16 {
  static constexpr u32 ID = 1, PER_WORD = 2, NEGATIVE_ZEROS = 0x80008000;
  static DEVICE float widen(u32 word, u32 half) { return float_from_half(u16(word >> 16 * half)); }
  static DEVICE u32 narrow(const float* values) {
    return half_from_float(values[0]) | u32(half_from_float(values[1])) << 16;
  }
};

struct BFloat16 {
  static constexpr u32 ID = 2, PER_WORD = 2, NEGATIVE_ZEROS = 0x80008000;
  static DEVICE float widen(u32 word, u32 half) { return float_from_bits(word >> 16 * half << 16); }

#if defined(HAS_BFLOAT16)
  static DEVICE u32 narrow(const float* values) { return bfloats_from_floats(values[0], values[1]); }
#else
  static DEVICE u32 narrow(const float* values) { return nearest_even(values[0]) | nearest_even(values[1]) << 16; }

  static DEVICE u32 nearest_even(float value) {
    const u32 bits = bits_of_float(value);
    return value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  }
#endif
};

constexpr u32 PER_WORD = FORMAT::PER_WORD, PER_PACK = 4 * PER_WORD;

// A pack's numbers, in float32.
struct Numbers {
  float at[PER_PACK];
};

DEVICE Numbers widened(Pack pack) {
  Numbers numbers;
#pragma unroll
  for (u32 i = 0; i < PER_PACK; ++i) numbers.at[i] = FORMAT::widen(pack.words[i / PER_WORD], i % PER_WORD);
  return numbers;
}

DEVICE Pack rounded(const Numbers& numbers) {
  Pack pack;
#pragma unroll
  for (u32 word = 0; word < 4; ++word) pack.words[word] = FORMAT::narrow(numbers.at + word * PER_WORD);
  return pack;
}

DEVICE Numbers plus(Numbers sum, Pack pack) {
  const Numbers addend = widened(pack);
#pragma unroll
  for (u32 i = 0; i < PER_PACK; ++i) sum.at[i] += addend.at[i];
  return sum;
}

DEVICE Gate* gate_in(Pack* buffer, u32 capacity) {
  return reinterpret_cast<Gate*>(buffer + 2 * capacity) + block_index();
}

// Bounds a wait.
struct Patience {
  u64 timeout_ns, deadline = 0;
  u32 polls = 0;

  DEVICE bool has_run_out() {
    if (++polls % POLLS_PER_CLOCK_READ) return false;
    const u64 now = nanoseconds();
    if (!deadline) deadline = now + timeout_ns;
    return now > deadline;
  }
};

DEVICE void await(u64* arrival, u64 expected, u64 timeout_ns) {
  for (Patience patience{timeout_ns}; !patience.has_run_out();) {
    const u64 seen = load_acquire(arrival);
    if (seen == expected) return;
    if (seen >> 32 == expected >> 32) return fail("all_reduce: the ranks passed different sizes or dtypes");
  }
  fail("all_reduce: a rank did not arrive within the timeout");
}

// Where a pack of the run lies in the inputs.
struct Place {
  u32 input, pack;
  bool exists;
};

DEVICE Place place_of(const Call& call, u32 pack) {
  const bool in_second = pack >= call.packs[0];
  return {in_second, in_second ? pack - call.packs[0] : pack, pack < call.packs[0] + call.packs[1]};
}

DEVICE u32 own_pack() { return block_index() * THREADS + thread_index(); }

DEVICE Gate* own_gate(const Call& call) { return gate_in(call.buffers[call.rank], call.capacity); }

struct Entry {
  const Pack* source;
  Pack own;
  u32 ticket;  // in the block's first thread
};

// Every thread calls `enter`, `sum_over_ranks` and `leave`. This starts two trips to memory, and waits for neither.
DEVICE Entry enter(const Call& call) {
  const Place place = place_of(call, own_pack());
  Entry entry = {(place.input ? call.inputs[1] : call.inputs[0]) + place.pack, {}, 0};
  if (place.exists) entry.own = *entry.source;
  // The round is counted on the device, so a replayed graph counts on.
  if (thread_index() == 0) entry.ticket = increment(&own_gate(call)->ticket);
  return entry;
}

// The sum of this thread's pack: in float32, in rank order, and rounded once.
DEVICE Pack sum_over_ranks(const Call& call, const Entry& entry) {
  const u32 thread = thread_index();
  const bool exists = place_of(call, own_pack()).exists;
  Pack* buffer = call.buffers[call.rank];

  SHARED u32 ticket;
  if (thread == 0) {
    ticket = entry.ticket;
    if (entry.ticket % 2) fail("all_reduce: two streams use one staging buffer at once");
  }
  sync_block();
  const u32 round = ticket / 2 + 1, slot = round % 2, staged = slot * call.capacity + own_pack();

  // An input that already lies in the slot needs no copy.
  if (exists && entry.source != buffer + staged) buffer[staged] = entry.own;
  publish_stores();
  sync_block();

  if (thread < RANKS) {
    const u64 signal = u64(round) << 32 | call.packs[0] << 17 | call.packs[1] << 2 | FORMAT::ID;
    store_release(&gate_in(call.buffers[thread], call.capacity)->arrivals[slot][call.rank], signal);
    await(&own_gate(call)->arrivals[slot][thread], signal, call.timeout_ns);
  }
  sync_block();

  if (!exists) return {};
  Pack parts[RANKS];
#pragma unroll
  for (int rank = 0; rank < RANKS; ++rank) parts[rank] = call.buffers[rank][staged];
  Numbers sum = widened(parts[0]);
#pragma unroll
  for (int rank = 1; rank < RANKS; ++rank) sum = plus(sum, parts[rank]);
  return rounded(sum);
}

DEVICE void store_total(const Call& call, Place place, Pack total) {
  if (place.exists) (place.input ? call.outputs[1] : call.outputs[0])[place.pack] = total;
}

DEVICE void leave(const Call& call) {
  sync_block();
  if (thread_index() == 0) increment(&own_gate(call)->ticket);
}

}  // namespace fusewright
