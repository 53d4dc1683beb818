// Sums one or two tensors over all ranks, adds a residual to each sum, and normalises its rows, in one launch.
//
// One multiprocessor would be slow to read a whole row from every rank, so a row spans blocks. It is made of lines of
// eight packs. The threads of a line add up its share of the row's statistic, and post that to each block that has a
// part of the row. The value is its own flag, so this takes one store and one load, and no fence. Every line then adds
// the row's shares in the same order, and so all get the same bits.
//
// A block has an inbox for each of the two statistics, with a word for every line. Only its own rank writes there.

namespace fusewright {

constexpr u32 LINE_PACKS = 8, MAX_LINES = 1280;
constexpr u32 EMPTY = 0, NEGATIVE_ZERO = 0x80000000;

// What follows the sum of one input. Any pointer may be null.
struct Epilogue {
  const Pack *residual, *weight, *bias;
  const double* dynamic_eps;
  Pack *summed, *normed;
  u32 row_packs;  // 0 without a norm
  u32 centred;
  float inverse_width, eps, weight_offset;
};

struct NormCall {
  Call call;
  Epilogue epilogues[2];
  u32* inboxes;
};

DEVICE float sum_of(const Numbers& numbers, bool squared) {
  float sum = 0;
#pragma unroll
  for (u32 i = 0; i < PER_PACK; ++i) sum += numbers.at[i] * (squared ? numbers.at[i] : 1.0f);
  return sum;
}

DEVICE float sum_over_line(float value) {
#pragma unroll
  for (u32 distance = 1; distance < LINE_PACKS; distance *= 2) value += from_neighbour(value, distance);
  return value;
}

// Packs of the run, from `begin` up to `end`.
struct Span {
  u32 begin, end;
};

// Without a norm it is empty, and lies between the inputs. So a block's rows reach from its first pack's to its last's.
DEVICE Span row_of(const NormCall& all, u32 pack) {
  const Place place = place_of(all.call, pack);
  const u32 length = place.input ? all.epilogues[1].row_packs : all.epilogues[0].row_packs;
  const u32 begin = pack - place.pack % (length ? length : 1);
  return place.exists && length ? Span{begin, begin + length} : Span{all.call.packs[0], all.call.packs[0]};
}

DEVICE Span rows_of_block(const NormCall& all) {
  const u32 first = block_index() * THREADS, packs = all.call.packs[0] + all.call.packs[1];
  return {row_of(all, first).begin, row_of(all, (first + THREADS < packs ? first + THREADS : packs) - 1).end};
}

DEVICE u32* inbox_of(const NormCall& all, u32 block, u32 statistic) {
  return all.inboxes + (2 * block + statistic) * (all.call.capacity / LINE_PACKS);
}

DEVICE void post(const NormCall& all, u32 statistic, Span row, float of_thread) {
  const u32 bits = bits_of_float(sum_over_line(of_thread));
  if (row.begin == row.end) return;
#pragma unroll 1
  for (u32 block = row.begin / THREADS + thread_index() % LINE_PACKS; block * THREADS < row.end; block += LINE_PACKS)
    store_relaxed(inbox_of(all, block, statistic) + own_pack() / LINE_PACKS, bits == EMPTY ? NEGATIVE_ZERO : bits);
}

// Leaves the word empty for the next launch.
DEVICE float take(u32* word, u64 timeout_ns) {
  for (Patience patience{timeout_ns}; !patience.has_run_out();) {
    if (const u32 bits = load_relaxed(word)) {
      store_relaxed(word, EMPTY);
      return float_from_bits(bits);
    }
  }
  fail("all_reduce: a rank did not arrive within the timeout");
  return 0;
}

// The sum over this thread's row of what was posted.
DEVICE float collect(const NormCall& all, u32 statistic, Span row, Span rows) {
  constexpr u32 AT_ONCE = 16;  // loads that are in flight together, and may reach past the row
  SHARED float shares[2][MAX_LINES + AT_ONCE * LINE_PACKS];
#pragma unroll 1
  for (u32 line = rows.begin / LINE_PACKS + thread_index(); line < rows.end / LINE_PACKS; line += THREADS)
    shares[statistic][line] = take(inbox_of(all, block_index(), statistic) + line, all.call.timeout_ns);
  sync_block();

  const u32 end = row.end / LINE_PACKS;
  float sum = 0;
#pragma unroll 1
  for (u32 first = row.begin / LINE_PACKS + thread_index() % LINE_PACKS; first < end; first += AT_ONCE * LINE_PACKS) {
    float loaded[AT_ONCE];
#pragma unroll
    for (u32 step = 0; step < AT_ONCE; ++step) loaded[step] = shares[statistic][first + step * LINE_PACKS];
#pragma unroll
    for (u32 step = 0; step < AT_ONCE; ++step)
      if (step * LINE_PACKS < end - first) sum += loaded[step];
  }
  return sum_over_line(sum);
}

KERNEL(THREADS) all_reduce_norm(ARGUMENT NormCall all) {
  const Entry entry = enter(all.call);
  const Place place = place_of(all.call, own_pack());
  const Epilogue& own = all.epilogues[place.input];

  // The operands are loaded before the wait. A missing addend is -0, which changes no number.
  constexpr u32 NOTHING = FORMAT::NEGATIVE_ZEROS;
  Pack residual = {{NOTHING, NOTHING, NOTHING, NOTHING}}, weight = residual, bias = residual;
  const bool adds = place.exists && own.residual;
  if (adds) residual = own.residual[place.pack];
  const Span row = row_of(all, own_pack());
  const bool normalises = row.begin != row.end;
  if (normalises && own.weight) weight = own.weight[own_pack() - row.begin];
  if (normalises && own.bias) bias = own.bias[own_pack() - row.begin];

  const Pack total = sum_over_ranks(all.call, entry);
  Numbers x = plus(widened(total), residual);
  post(all, 0, row, sum_of(x, !own.centred));

  // These fill the time that the post takes.
  store_total(all.call, place, total);
  if (adds) own.summed[place.pack] = rounded(x);
  const Span rows = rows_of_block(all);
  const float eps = own.dynamic_eps ? own.eps + float(*own.dynamic_eps) : own.eps;

  float sum = collect(all, 0, row, rows);
  if (all.epilogues[0].centred || all.epilogues[1].centred) {  // the same in all threads, as it has a barrier
    const float mean = own.centred ? sum / float(own.row_packs * PER_PACK) : 0.0f;
#pragma unroll
    for (u32 i = 0; i < PER_PACK; ++i) x.at[i] -= mean;
    post(all, 1, row, sum_of(x, true));
    sum = collect(all, 1, row, rows);
  }

  if (normalises) {
    const float factor = inverse_root(sum * own.inverse_width + eps);
    const Numbers gain = widened(weight), shift = widened(bias);
#pragma unroll
    for (u32 i = 0; i < PER_PACK; ++i) x.at[i] = x.at[i] * factor * (gain.at[i] + own.weight_offset) + shift.at[i];
    own.normed[place.pack] = rounded(x);
  }
  leave(all.call);
}

}  // namespace fusewright
