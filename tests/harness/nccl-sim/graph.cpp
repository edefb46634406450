// CUDA graphs. One capture at a time records the work of its streams, and a replay runs it in order.
#include <memory>
#include <set>
#include <vector>

#include "sim.h"

using namespace sim;
using Recording = std::vector<std::function<void()>>;

struct CUgraph_st { std::shared_ptr<Recording> work = std::make_shared<Recording>(); };
struct CUgraphExec_st { std::shared_ptr<Recording> work; };
struct CUuserObject_st { std::shared_ptr<void> owned; };

static auto& mutex = *new std::mutex;
static auto& captured = *new std::set<Stream*>;
static cudaGraph_t graph;
static unsigned long long capture_id;
static bool invalid;

bool sim::is_captured(Stream* stream) {
  std::lock_guard lock(mutex);
  return captured.count(stream);
}

void sim::join_capture(Stream* stream) {
  std::lock_guard lock(mutex);
  if (graph) captured.insert(stream);
}

bool sim::record(Stream* stream, const std::function<void()>& work) {
  std::lock_guard lock(mutex);
  if (captured.count(stream)) graph->work->push_back(work);
  return captured.count(stream);
}

bool sim::break_capture() {
  std::lock_guard lock(mutex);
  return invalid = graph;
}

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t s, cudaStreamCaptureMode) {
  Stream* stream = stream_of(s);
  std::lock_guard lock(mutex);
  if (graph) return cudaErrorIllegalState;
  graph = new CUgraph_st, captured = {stream}, invalid = false, capture_id++;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* out) {
  std::lock_guard lock(mutex);
  if (invalid) delete graph;
  *out = invalid ? nullptr : graph;
  graph = nullptr, captured.clear();
  return invalid ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t s, cudaStreamCaptureStatus* status, unsigned long long* id,
                                     cudaGraph_t* out, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  Stream* stream = stream_of(s);
  std::lock_guard lock(mutex);
  *status = captured.count(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id) *id = capture_id;
  if (out) *out = graph;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t s, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(s, status);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return cudaSuccess; }
cudaError_t cudaGraphGetNodes(cudaGraph_t g, cudaGraphNode_t*, size_t* count) { *count = g->work->size(); return cudaSuccess; }
cudaError_t cudaGraphDestroy(cudaGraph_t g) { delete g; return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) { delete exec; return cudaSuccess; }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t g, unsigned long long) {
  *exec = new CUgraphExec_st{g->work};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t s) {
  enqueue(stream_of(s), [work = exec->work] { for (auto& each : *work) each(); });
  return cudaSuccess;
}

// torch moves its one reference to the graph.
cudaError_t cudaUserObjectCreate(cudaUserObject_t* out, void* pointer, cudaHostFn_t destroy, unsigned, unsigned) {
  *out = new CUuserObject_st{{pointer, destroy}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t g, cudaUserObject_t object, unsigned, unsigned) {
  g->work->push_back([owned = object->owned] {});
  delete object;
  return cudaSuccess;
}

}  // extern "C"
