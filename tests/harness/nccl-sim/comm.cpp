// A communicator's life: creation, split, finalize, destroy, abort. Blocks where NCCL 2.30 does.
#include "comm.h"

#include <random>

using namespace sim;

static bool is_blocking(const ncclConfig_t* config, bool fallback) {
  bool given = config && config->blocking != NCCL_CONFIG_UNDEF_INT;
  return setting("NCCL_COMM_BLOCKING", given ? config->blocking : fallback);
}

// Waits until every rank has arrived.
static ncclResult_t join(ncclComm* comm, int rank, int size, const std::function<bool()>& give_up) {
  if (!comm->wire.open(comm->id, rank, size)) return ncclSystemError;
  trace(comm, "init begins");
  std::vector<char> nothing;
  bool joined = comm->wire.gather(COLLECTIVE_SETUP, nullptr, 0, nothing, give_up);
  comm->wire.remove_file();
  trace(comm, joined ? "init ends" : "init aborted");
  return joined ? ncclSuccess : ncclInternalError;
}

// Waits for this communicator's kernels, which may be queued behind another communicator's,
// and until every graph that captured one is freed.
static ncclResult_t finalize(ncclComm* comm) {
  trace(comm, "finalize begins");
  comm->last_kernel.get().wait();
  while (comm->in_graphs.use_count() > 1) usleep(1000);
  comm->wire.leave();
  comm->finalized = true;
  trace(comm, "finalize ends");
  return ncclSuccess;
}

// The common end of destroy and abort.
static ncclResult_t reclaim(ncclComm* comm) {
  if (!comm->finalized) finalize(comm);
  // NCCL joins its proxy thread, which polls every 500 ms and may wait for peers to disconnect.
  if (comm->aborted) usleep(1000 * setting("NCCL_SIM_ABORT_MS", 500));
  bool waits = setting("NCCL_SIM_WAIT_FOR_PEERS", 0) >= (comm->aborted ? 2 : 1);
  while (waits && comm->wire.peers_present()) usleep(1000);
  while (setting("NCCL_SIM_WAIT_FOR_DESTROY", 0) && !comm->aborted && !comm->wire.all_left()) usleep(1000);
  // It then calls cudaFreeHost, which waits for the whole device.
  if (setting("NCCL_SIM_FREE_SYNCS", 1)) synchronize_device(comm->device);
  comm->wire.close();
  comm->freed = true;
  trace(comm, "freed");
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  snprintf(id->internal, sizeof id->internal, "%08x%08x", random(), random());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* out, int size, ncclUniqueId id, int rank, ncclConfig_t* config) {
  ncclComm* comm = *out = new ncclComm;
  comm->id = id.internal;
  comm->blocking = is_blocking(config, true);
  return submit({comm, [=] { return join(comm, rank, size, comm->is_aborted()); }});
}

ncclResult_t ncclCommInitRank(ncclComm_t* out, int size, ncclUniqueId id, int rank) {
  return ncclCommInitRankConfig(out, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t* out, int size, int rank, int, ncclUniqueId* ids, ncclConfig_t* config) {
  return ncclCommInitRankConfig(out, size, ids[0], rank, config);
}

// Collective over the parent; aborting the parent ends it.
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* out, ncclConfig_t* config) {
  *out = nullptr;
  bool blocking = is_blocking(config, parent->blocking);
  std::string id = parent->id + "." + std::to_string(parent->splits++) + "c" + std::to_string(color);
  return submit({parent, [=] {
    struct Entry { int color, key, rank; } mine{color, key, parent->wire.rank};
    std::vector<char> all;
    if (!parent->wire.gather(COLLECTIVE_SETUP, &mine, sizeof mine, all, parent->is_aborted())) return ncclInternalError;
    if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
    int rank = 0, size = 0;
    for (int i = 0; i < parent->wire.size; i++) {
      Entry other = ((Entry*)all.data())[i];
      size += other.color == color;
      rank += other.color == color && std::pair(other.key, other.rank) < std::pair(key, mine.rank);
    }
    ncclComm* child = new ncclComm;
    child->id = id, child->device = parent->device, child->blocking = blocking;
    ncclResult_t result = join(child, rank, size, parent->is_aborted());
    if (result == ncclSuccess) *out = child;
    return result;
  }});
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  if (comm->finalized) return ncclInvalidArgument;
  return submit({comm, [=] { return finalize(comm); }});
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  trace(comm, "destroy");
  return submit({comm, [=] { return reclaim(comm); }, true});
}

// The flag is set at once, even inside a group; only the waiting is deferred.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  if (!comm) return ncclSuccess;
  trace(comm, "abort");
  if (comm->blocking && comm->calls) undefined(comm, "blocking communicator aborted during another thread's call");
  comm->aborted = true;
  while (!comm->blocking && comm->calls) usleep(1000);
  return submit({comm, [=] { return reclaim(comm); }, true});
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  if (!comm) return ncclInvalidArgument;
  if (comm->freed) return undefined(comm, "communicator queried after it was freed"), ncclInvalidArgument;
  *state = comm->state;
  return ncclSuccess;
}

// Registering a buffer only makes real transfers faster.
ncclResult_t ncclCommRegister(const ncclComm_t, void* buffer, size_t, void** handle) { *handle = buffer; return ncclSuccess; }
ncclResult_t ncclCommDeregister(const ncclComm_t, void*) { return ncclSuccess; }

ncclResult_t ncclCommCount(const ncclComm_t comm, int* size) { *size = comm->wire.size; return ncclSuccess; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank) { *rank = comm->wire.rank; return ncclSuccess; }
const char* ncclGetLastError(ncclComm_t) { return "(nccl-sim)"; }
