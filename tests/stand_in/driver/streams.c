// Streams, events and CUDA graphs. One stream captures at a time, and a graph is the log of the
// launches that it captured.

#include "stand_in.h"

typedef struct {
  char* lines;
  size_t length;
} Graph;

static struct {
  cudaStream_t stream;  // NULL unless a capture is under way
  enum cudaStreamCaptureMode mode;
  pthread_t thread;
  unsigned long long number;
  Graph* graph;
  FILE* writer;  // of the graph's lines
} capture;

static __thread enum cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

void* new_handle(void) { return malloc(1); }

static bool is_capturing(cudaStream_t stream) { return capture.stream && stream == capture.stream; }

// The rule of `cudaThreadExchangeStreamCaptureMode`, for calls that a graph could not replay.
bool capture_forbids_unsafe_calls(void) {
  if (!capture.stream || thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (pthread_equal(capture.thread, pthread_self())) return capture.mode != cudaStreamCaptureModeRelaxed;
  return capture.mode == cudaStreamCaptureModeGlobal && thread_mode == cudaStreamCaptureModeGlobal;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
  enum cudaStreamCaptureMode previous = thread_mode;
  thread_mode = *mode;
  *mode = previous;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  *stream = new_handle();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_capturing(stream) || capture_forbids_unsafe_calls())
    return refuse(cudaErrorStreamCaptureUnsupported, "waiting for a stream during capture");
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  if (capture.stream)
    return refuse(cudaErrorStreamCaptureUnsupported, "waiting for the device during capture");
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new_handle();
  return cudaSuccess;
}

// Long, so that loops that repeat a kernel for a fixed time end soon.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 50;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  if (!stream || capture.stream)
    return refuse(cudaErrorStreamCaptureUnsupported, "capturing the default or a second stream");
  capture.graph = calloc(1, sizeof(Graph));
  capture.writer = open_memstream(&capture.graph->lines, &capture.graph->length);
  capture.mode = mode;
  capture.thread = pthread_self();
  capture.number++;
  capture.stream = stream;
  return cudaSuccess;
}

bool capture_launch(cudaStream_t stream, const char* line) {
  if (is_capturing(stream)) fprintf(capture.writer, "{\"replayed\": %s}\n", line);
  return is_capturing(stream);
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!is_capturing(stream)) return refuse(cudaErrorIllegalState, "ending a capture twice");
  fclose(capture.writer);
  *graph = (cudaGraph_t)capture.graph;
  capture.stream = NULL;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return (CUresult)cudaStreamIsCapturing(stream, (enum cudaStreamCaptureStatus*)status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status,
                                     unsigned long long* number, cudaGraph_t* graph,
                                     const cudaGraphNode_t** dependencies,
                                     const cudaGraphEdgeData** edges, size_t* dependency_count) {
  if (number) *number = capture.number;
  if (graph) *graph = (cudaGraph_t)capture.graph;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

// torch warns of a graph with no nodes, and its own kernels are not in the log.
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long flags) {
  *runnable = (cudaGraphExec_t)graph;
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t runnable, cudaStream_t stream) {
  log_lines(((Graph*)runnable)->lines);
  return cudaSuccess;
}
