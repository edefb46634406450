// Collectives and send/recv. An aborted one leaves its output as it was (real NCCL: garbage).
#include <chrono>

#include "comm.h"

using namespace sim;

namespace {

size_t width(ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
  }
}

// out[i] = `op` over every rank's element `first + i`; each rank contributed `stride` elements.
template <class T>
void fold(void* out, const char* all, size_t first, size_t count, size_t stride, int ranks, ncclRedOp_t op) {
  for (size_t i = 0; i < count; i++) {
    const T* column = (const T*)all + first + i;
    T a = column[0];
    for (int rank = 1; rank < ranks; rank++) {
      T b = column[rank * stride];
      a = op == ncclMax ? std::max(a, b) : op == ncclMin ? std::min(a, b) : op == ncclProd ? a * b : a + b;
    }
    ((T*)out)[i] = op == ncclAvg ? a / ranks : a;
  }
}

// Gathers `bytes` from every rank in the stream, then hands them all to `finish`.
ncclResult_t collective(ncclComm* comm, cudaStream_t stream, const void* in, size_t bytes,
                        std::function<void(const char*)> finish) {
  std::chrono::milliseconds duration(setting("NCCL_SIM_COLLECTIVE_MS", 0));
  return submit({comm, nullptr, false, stream_of(stream), [=](const std::function<bool()>& give_up) {
    std::vector<char> all;
    bool ring = setting("NCCL_SIM_ABORT_FEEDS_NEXT", 0);
    if (!comm->wire.gather(COLLECTIVE, in, bytes, all, [&] { return give_up() || (ring && comm->wire.was_fed()); })) {
      if (ring) comm->wire.feed_next();
      return;
    }
    for (auto end = std::chrono::steady_clock::now() + duration; std::chrono::steady_clock::now() < end; usleep(1000))
      if (give_up()) return;
    finish(all.data());
  }});
}

ncclResult_t reduce(const void* in, void* out, size_t first, size_t count, size_t stride, ncclDataType_t type,
                    ncclRedOp_t op, ncclComm* comm, cudaStream_t stream) {
  auto f = type == ncclFloat32 ? fold<float> : type == ncclFloat64 ? fold<double> : type == ncclInt64 ? fold<int64_t>
         : type == ncclInt32 ? fold<int32_t> : type == ncclUint8 ? fold<uint8_t> : nullptr;
  if (!f) return ncclInvalidArgument;
  return collective(comm, stream, in, stride * width(type),
                    [=](const char* all) { f(out, all, first, count, stride, comm->wire.size, op); });
}

}  // namespace

ncclResult_t ncclAllReduce(const void* in, void* out, size_t n, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t s) {
  return reduce(in, out, 0, n, n, type, op, comm, s);
}
ncclResult_t ncclReduce(const void* in, void* out, size_t n, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t s) {
  return reduce(in, out, 0, comm->wire.rank == root ? n : 0, n, type, op, comm, s);
}
ncclResult_t ncclReduceScatter(const void* in, void* out, size_t n, ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, cudaStream_t s) {
  return reduce(in, out, n * comm->wire.rank, n, n * comm->wire.size, type, op, comm, s);
}
ncclResult_t ncclAllGather(const void* in, void* out, size_t n, ncclDataType_t type, ncclComm_t comm, cudaStream_t s) {
  size_t bytes = n * width(type);
  return collective(comm, s, in, bytes, [=](const char* all) { memcpy(out, all, bytes * comm->wire.size); });
}
ncclResult_t ncclBroadcast(const void* in, void* out, size_t n, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t s) {
  size_t bytes = n * width(type);
  return collective(comm, s, comm->wire.rank == root ? in : out, bytes,
                    [=](const char* all) { memcpy(out, all + root * bytes, bytes); });
}
ncclResult_t ncclBcast(void* data, size_t n, ncclDataType_t type, int root, ncclComm_t comm, cudaStream_t s) {
  return ncclBroadcast(data, data, n, type, root, comm, s);
}
ncclResult_t ncclSend(const void* in, size_t n, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t s) {
  return submit({comm, nullptr, false, stream_of(s), nullptr, {{true, peer, (char*)in, n * width(type)}}});
}
ncclResult_t ncclRecv(void* out, size_t n, ncclDataType_t type, int peer, ncclComm_t comm, cudaStream_t s) {
  return submit({comm, nullptr, false, stream_of(s), nullptr, {{false, peer, (char*)out, n * width(type)}}});
}
