/* NCCL. Nothing travels and no rank waits for another. The log has enough of each operation to
 * match it with its peers'. */
#include "stand_in.h"

#include <nccl.h>
#include <sys/random.h>

struct ncclComm {
    uint32_t id;
    int rank, size, device, blocks;
    size_t bytes;
    bool reduces, sends[MAX_DEVICES], receives[MAX_DEVICES]; /* what is connected */
};

enum { ALL_PEERS = -2, COLLECTIVE = -1, BLOCKS = 16 };

typedef void Watcher(const char *name, cudaStream_t stream, const void *source, size_t read_bytes,
                     void *target, size_t written_bytes);
static Watcher *watcher;

/* `function` hears of each operation as it is launched. */
void stand_in_watch_nccl(Watcher *function) { watcher = function; }

/* NCCL allocates its buffers on first use, and not through PyTorch's allocator. */
static bool connect_once(ncclComm_t comm, bool *connected, size_t bytes) {
    if (*connected) return true;
    if (!charge(comm->device, bytes)) return false;
    comm->bytes += bytes;
    return *connected = true;
}

static size_t block_bytes(void) { return setting("STAND_IN_COLLECTIVE_BYTES", 0) / BLOCKS; }

static bool connect_for(ncclComm_t comm, int peer, bool sends, bool receives) {
    if (peer == COLLECTIVE)
        return connect_once(comm, &comm->reduces, (comm->blocks - 1) * block_bytes());
    size_t bytes = setting("STAND_IN_PEER_BYTES", 0) / 2;
    bool connected = true;
    for (int each = 0; each < comm->size; each++) {
        if (each == comm->rank || (peer != ALL_PEERS && peer != each)) continue;
        if (sends) connected &= connect_once(comm, &comm->sends[each], bytes);
        if (receives) connected &= connect_once(comm, &comm->receives[each], bytes);
    }
    return connected;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return getrandom(id, sizeof *id, 0) == sizeof *id ? ncclSuccess : ncclSystemError;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *made, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    bool limited = config && config->maxCTAs > 0 && config->maxCTAs < BLOCKS;
    struct ncclComm comm = {0, rank, size, current_device(), limited ? config->maxCTAs : BLOCKS};
    memcpy(&comm.id, &id, sizeof comm.id);
    open_context(comm.device);
    if (!connect_once(&comm, &(bool){false}, block_bytes())) return ncclUnhandledCudaError;
    record("communicator", NULL, "create", "id=%u rank=%d size=%d blocks=%d", comm.id, rank, size,
           comm.blocks);
    *made = memcpy(malloc(sizeof comm), &comm, sizeof comm);
    return ncclSuccess;
}
ncclResult_t ncclCommInitRank(ncclComm_t *made, int size, ncclUniqueId id, int rank) {
    return ncclCommInitRankConfig(made, size, id, rank, NULL);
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
    return "The stand-in's card has no room for NCCL's buffers: out of memory";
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
    if (!connect_for(comm, peer, !target || peer < 0, !source || peer < 0))
        return ncclUnhandledCudaError;
    if (watcher) watcher(name, stream, source, read_bytes, target, written_bytes);
    record("nccl", stream, name, "id=%u rank=%d size=%d peer=%d bytes=%zu", comm->id, comm->rank,
           comm->size, peer, read_bytes > written_bytes ? read_bytes : written_bytes);
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    return operation(__func__, comm, COLLECTIVE, source, bytes, target, bytes, stream);
}
ncclResult_t ncclAllGather(const void *source, void *target, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    return operation(__func__, comm, COLLECTIVE, source, bytes, target, bytes * comm->size, stream);
}
ncclResult_t ncclReduceScatter(const void *source, void *target, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type);
    return operation(__func__, comm, COLLECTIVE, source, bytes * comm->size, target, bytes, stream);
}
ncclResult_t ncclAlltoAll(const void *source, void *target, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
    size_t bytes = bytes_of(count, type) * comm->size;
    return operation(__func__, comm, ALL_PEERS, source, bytes, target, bytes, stream);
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
