/* Streams and events. All work has ended once it is launched, so a wait is only logged. */
#include "stand_in.h"

#include <time.h>

typedef struct {
    double milliseconds;
    cudaStream_t stream;
} Event;

/* PyTorch keeps flags in the low bits of a stream's address. */
void *new_handle(void) {
    static size_t count;
    return (void *)(__atomic_add_fetch(&count, 1, __ATOMIC_SEQ_CST) << 12);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    open_context(current_device());
    return *stream = new_handle(), cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t *stream) { return cudaStreamCreateWithFlags(stream, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return *least = 0, *greatest = -5, cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    return *status = cudaStreamCaptureStatusNone, cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes,
                                     const cudaGraphEdgeData **edges, size_t *count) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    open_context(current_device());
    return *event = calloc(1, sizeof(Event)), cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t *event) { return cudaEventCreateWithFlags(event, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { return free(event), cudaSuccess; }

/* An event takes the host's time, since callers divide by the time between two. */
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *(Event *)event = (Event){now.tv_sec * 1e3 + now.tv_nsec / 1e6, stream};
    return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = ((Event *)end)->milliseconds - ((Event *)start)->milliseconds;
    return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    return record_plain("wait", ((Event *)event)->stream, "cudaEventSynchronize"), cudaSuccess;
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    open_context(current_device());
    return record_plain("wait", stream, "cudaStreamSynchronize"), cudaSuccess;
}
cudaError_t cudaDeviceSynchronize(void) {
    open_context(current_device());
    return record_plain("wait", NULL, "cudaDeviceSynchronize"), cudaSuccess;
}

SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
