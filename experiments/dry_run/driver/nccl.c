/* NCCL. Nothing travels and no rank waits for another. The log has what each operation would read
 * and write, and enough to match it with its peers'. */
#include "stand_in.h"

#include <nccl.h>
#include <sys/random.h>

struct ncclComm {
    uint32_t id;
    int rank, size, device;
    size_t bytes;
};

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    struct ncclComm comm = {0, rank, size, current_device(), setting("STAND_IN_COMMUNICATOR_BYTES", 0)};
    memcpy(&comm.id, &id, sizeof comm.id);
    open_context(comm.device);
    if (!charge(comm.device, comm.bytes)) return ncclUnhandledCudaError;
    record("communicator", NULL, "create", "id=%u rank=%d size=%d bytes=%zu", comm.id, rank, size,
           comm.bytes);
    *made = memcpy(malloc(sizeof comm), &comm, sizeof comm);
    return ncclSuccess;
}
ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return ncclCommInitRank(made, size, id, rank);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    record("communicator", NULL, "destroy", "id=%u", comm->id);
    refund(comm->device, comm->bytes);
    return free(comm), ncclSuccess;
}
ncclResult_t ncclCommAbort(ncclComm_t comm) { return ncclCommDestroy(comm); }
ncclResult_t ncclCommCount(ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
    return *error = ncclSuccess;
}
const char *ncclGetLastError(ncclComm_t comm) {
    return "The stand-in's card has no room for a communicator: out of memory";
}

static size_t bytes_of(size_t count, ncclDataType_t type) {
    switch (type) {
    case ncclFloat16: case ncclBfloat16: return 2 * count;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4 * count;
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8 * count;
    default: return count;
    }
}

static ncclResult_t operation(const char *name, ncclComm_t comm, int peer, const void *source,
                              size_t read_bytes, void *target, size_t written_bytes,
                              cudaStream_t stream) {
    if (peer >= comm->size) return ncclInvalidArgument;
    record("nccl", stream, name,
           "id=%u rank=%d peer=%d source=%zu read_bytes=%zu target=%zu written_bytes=%zu", comm->id,
           comm->rank, peer, (size_t)source, read_bytes, (size_t)target, written_bytes);
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    return operation(__func__, comm, -1, source, bytes, target, bytes, stream);
}
ncclResult_t ncclAllGather(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    return operation(__func__, comm, -1, source, bytes, target, bytes * comm->size, stream);
}
ncclResult_t ncclReduceScatter(const void *source, void *target, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    return operation(__func__, comm, -1, source, bytes * comm->size, target, bytes, stream);
}
ncclResult_t ncclAlltoAll(const void *source, void *target, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type) * comm->size;
    return operation(__func__, comm, -1, source, bytes, target, bytes, stream);
}
ncclResult_t ncclSend(const void *source, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    return operation(__func__, comm, peer, source, bytes_of(count, type), NULL, 0, stream);
}
ncclResult_t ncclRecv(void *target, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    return operation(__func__, comm, peer, NULL, 0, target, bytes_of(count, type), stream);
}

SUCCEEDS(ncclCommFinalize)
SUCCEEDS(ncclGroupEnd)
SUCCEEDS(ncclGroupStart)
