// Sums one or two tensors over all ranks in one launch.

namespace fusewright {

KERNEL(THREADS) dual_all_reduce(ARGUMENT Call call) {
  store_total(call, place_of(call, own_pack()), sum_over_ranks(call, enter(call)));
  leave(call);
}

}  // namespace fusewright
