/* Which devices there are, what they are like, and their contexts. */
#include "stand_in.h"

#include <dlfcn.h>

static __thread int current;
static bool opened[MAX_DEVICES];

long long setting(const char *variable, long long fallback) {
    const char *value = getenv(variable);
    return value ? atoll(value) : fallback;
}

static bool hopper(void) { return setting("STAND_IN_CAPABILITY", 90) == 90; }
const char *device_name(void) {
    return hopper() ? "NVIDIA H100 80GB HBM3" : "NVIDIA A100-SXM4-80GB";
}

/* Fill `physical` with the devices that CUDA_VISIBLE_DEVICES lists by number, and count them. */
static int list_visible(int *physical) {
    int present = setting("STAND_IN_DEVICES", 1), count = 0;
    const char *listed = getenv("CUDA_VISIBLE_DEVICES");
    if (!listed) {
        for (; count < present; count++) physical[count] = count;
        return count;
    }
    for (char *end; count < present; listed = end + (*end == ',')) {
        long device = strtol(listed, &end, 10);
        if (end == listed || device < 0 || device >= present) break;
        physical[count++] = device;
    }
    return count;
}

int visible_devices(void) { return list_visible((int[MAX_DEVICES]){0}); }
int current_device(void) { return current; }
int physical_device(int device) {
    int physical[MAX_DEVICES];
    return device < list_visible(physical) ? physical[device] : -1;
}

void open_context(int device) {
    if (opened[device] || __atomic_exchange_n(&opened[device], true, __ATOMIC_SEQ_CST)) return;
    int previous = current;
    current = device;
    size_t bytes = setting("STAND_IN_CONTEXT_BYTES", 0);
    charge(device, bytes);
    record("context", NULL, "create", "bytes=%zu", bytes);
    current = previous;
}

cudaError_t cudaGetDeviceCount(int *count) {
    return (*count = visible_devices()) ? cudaSuccess : cudaErrorNoDevice;
}
cudaError_t cudaGetDevice(int *device) { return *device = current, cudaSuccess; }

/* Since CUDA 12, choosing a device opens its context. */
cudaError_t cudaSetDevice(int device) {
    if (device < 0 || device >= visible_devices()) return cudaErrorInvalidDevice;
    open_context(current = device);
    return cudaSuccess;
}

/* The runtime's attributes have the same numbers as the driver's. */
static int attribute(int which) {
    switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return hopper() ? 9 : 8;
    case cudaDevAttrMultiProcessorCount: return hopper() ? 132 : 108;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return (hopper() ? 227 : 163) << 10;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return (hopper() ? 228 : 164) << 10;
    case cudaDevAttrL2CacheSize: return (hopper() ? 50 : 40) << 20;
    case cudaDevAttrClockRate: return hopper() ? 1980000 : 1410000;
    case cudaDevAttrMemoryClockRate: return hopper() ? 2619000 : 1593000;
    case cudaDevAttrClusterLaunch: return hopper();
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrReservedSharedMemoryPerBlock: return 1024;
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize:
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor:
    case cudaDevAttrTotalConstantMemory: return 65536;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrConcurrentKernels:
    case cudaDevAttrCooperativeLaunch:
    case cudaDevAttrStreamPrioritiesSupported:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
    }
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    return *value = attribute(which), cudaSuccess;
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    return *value = attribute(which), CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .uuid = {{physical_device(device) + 1}},
        .pciBusID = physical_device(device) + 1,
        .totalGlobalMem = card_bytes(),
        .major = attribute(cudaDevAttrComputeCapabilityMajor),
        .multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount),
        .sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock),
        .sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
        .sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
        .reservedSharedMemPerBlock = attribute(cudaDevAttrReservedSharedMemoryPerBlock),
        .l2CacheSize = attribute(cudaDevAttrL2CacheSize),
        .memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth),
        .clusterLaunch = attribute(cudaDevAttrClusterLaunch),
        .maxThreadsPerBlock = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .warpSize = 32,
        .maxBlocksPerMultiProcessor = 32,
        .maxThreadsPerMultiProcessor = 2048,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .totalConstMem = 65536,
        .unifiedAddressing = 1,
        .concurrentKernels = 1,
        .cooperativeLaunch = 1,
        .streamPrioritiesSupported = 1,
    };
    strcpy(properties->name, device_name());
    return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int length, int device) {
    return snprintf(id, length, "0000:%02X:00.0", physical_device(device) + 1), cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { return *can = 1, 0; }
cudaError_t cudaDriverGetVersion(int *version) { return *version = CUDA_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { return *version = CUDART_VERSION, cudaSuccess; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = visible_devices(), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }

static CUcontext context_of(int device) { return opened[device] ? (void *)&opened[device] : NULL; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = context_of(current), 0; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) {
    if (context) current = (bool *)context - opened;
    return CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    open_context(device);
    return *context = context_of(device), CUDA_SUCCESS;
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
    return *flags = 0, *active = opened[device], CUDA_SUCCESS;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    default: return "refused by the stand-in driver";
    }
}
const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
CUresult cuGetErrorString(CUresult error, const char **text) {
    return *text = cudaGetErrorString((cudaError_t)error), CUDA_SUCCESS;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    *function = dlsym(RTLD_DEFAULT, name);
    if (status)
        *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
    return cudaSuccess;
}

SUCCEEDS(cuInit)
SUCCEEDS(cuLogsRegisterCallback)
SUCCEEDS(cuLogsUnregisterCallback)
SUCCEEDS(cudaDeviceEnablePeerAccess)
