/* Kernels are known by name. A launch is checked against the device's limits, and logged. */
#include "stand_in.h"

/* PyTorch's libraries register fewer than 100,000 kernels. */
#define SLOTS (1 << 19)

static struct {
    const void *function;
    const char *name;
} kernels[SLOTS];

static __thread struct {
    dim3 grid, block;
    size_t shared_bytes;
    cudaStream_t stream;
} pending;

static __thread cudaError_t last_error;

static size_t slot_of(const void *function) {
    size_t slot = (size_t)function * 0x9E3779B97F4A7C15u >> 45;
    while (kernels[slot].function && kernels[slot].function != function) slot = (slot + 1) % SLOTS;
    return slot;
}

void __cudaRegisterFunction(void **binary, const void *function, char *symbol, const char *name) {
    size_t slot = slot_of(function);
    kernels[slot].function = function;
    kernels[slot].name = name;
}
void **__cudaRegisterFatBinary(void *binary) { return binary; }
cudaError_t __cudaGetKernel(const void **kernel, const void *function) {
    return *kernel = function, cudaSuccess;
}

static cudaError_t launch(const char *name, dim3 grid, dim3 block, size_t shared_bytes,
                          cudaStream_t stream) {
    int most_shared_bytes;
    cudaDeviceGetAttribute(&most_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0);
    size_t threads = (size_t)block.x * block.y * block.z;
    if (!grid.x || !grid.y || !grid.z || grid.x > INT32_MAX || grid.y > 65535 || grid.z > 65535 ||
        !threads || threads > 1024 || shared_bytes > (size_t)most_shared_bytes)
        return cudaErrorInvalidConfiguration;
    open_context(current_device());
    record("kernel", stream, name ? name : "unregistered", "blocks=%zu",
           (size_t)grid.x * grid.y * grid.z);
    return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void *function, dim3 grid, dim3 block, void **arguments,
                             size_t shared_bytes, cudaStream_t stream) {
    cudaError_t error = launch(kernels[slot_of(function)].name, grid, block, shared_bytes, stream);
    return error ? last_error = error : cudaSuccess;
}
cudaError_t __cudaLaunchKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t)
    __attribute__((alias("cudaLaunchKernel")));
cudaError_t cudaLaunchCooperativeKernel(const void *, dim3, dim3, void **, size_t, cudaStream_t)
    __attribute__((alias("cudaLaunchKernel")));
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *function,
                                void **arguments) {
    return cudaLaunchKernel(function, config->gridDim, config->blockDim, arguments,
                            config->dynamicSmemBytes, config->stream);
}

cudaError_t cudaPeekAtLastError(void) { return last_error; }
cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    return last_error = cudaSuccess, error;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                     cudaStream_t stream) {
    pending = (typeof(pending)){grid, block, shared_bytes, stream};
    return 0;
}
cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared_bytes,
                                       cudaStream_t *stream) {
    *grid = pending.grid, *block = pending.block;
    *shared_bytes = pending.shared_bytes, *stream = pending.stream;
    return cudaSuccess;
}

/* Triton and PyTorch's run-time compiler load modules. There, a function's handle is its name. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    return *module = new_handle(), CUDA_SUCCESS;
}
CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, path); }
CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    return *function = (CUfunction)strdup(name), CUDA_SUCCESS;
}
CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void **arguments, void **extra) {
    return (CUresult)launch((char *)function, (dim3){x, y, z}, (dim3){block_x, block_y, block_z},
                            shared_bytes, stream);
}
CUresult cuLaunchKernelEx(const CUlaunchConfig *c, CUfunction function, void **arguments,
                          void **extra) {
    return cuLaunchKernel(function, c->gridDimX, c->gridDimY, c->gridDimZ, c->blockDimX,
                          c->blockDimY, c->blockDimZ, c->sharedMemBytes, c->hStream, arguments,
                          extra);
}

/* No binary is read, so all kernels have the same modest needs. */
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
             : which == CU_FUNC_ATTRIBUTE_NUM_REGS            ? 32
                                                              : 0;
    return CUDA_SUCCESS;
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
    int version = setting("STAND_IN_CAPABILITY", 90);
    *attributes = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *function,
                                                          int threads, size_t shared_bytes) {
    int room;
    cudaDeviceGetAttribute(&room, cudaDevAttrMaxSharedMemoryPerMultiprocessor, 0);
    *blocks = threads > 64 ? 2048 / threads : 32;
    if (*blocks * shared_bytes > (size_t)room) *blocks = room / shared_bytes;
    return cudaSuccess;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *function,
                                                                   int threads, size_t shared_bytes,
                                                                   unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared_bytes);
}

SUCCEEDS(__cudaInitModule)
SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuTensorMapEncodeTiled)
SUCCEEDS(cudaFuncSetAttribute)
