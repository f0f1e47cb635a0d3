/* NVML, through which Ray and PyTorch count GPUs without opening a context. */
#include "stand_in.h"

enum { NVML_NOT_SUPPORTED = 3 };

int nvmlDeviceGetCount_v2(unsigned *count) { return *count = setting("STAND_IN_DEVICES", 1), 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *handle) { return *handle = index + 1, 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *id, size_t *handle) {
    return *handle = strtol(strchr(id, ':') + 1, NULL, 16), 0;
}
int nvmlDeviceGetName(size_t handle, char *name, unsigned length) {
    return snprintf(name, length, "%s", device_name()), 0;
}
int nvmlDeviceGetUUID(size_t handle, char *uuid, unsigned length) {
    return snprintf(uuid, length, "GPU-%02zx000000-0000-0000-0000-000000000000", handle), 0;
}
int nvmlDeviceGetComputeRunningProcesses(size_t handle, unsigned *count) { return *count = 0, 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) { return *version = CUDA_VERSION, 0; }

/* PyTorch needs these to exist. There are no NVLinks to describe. */
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NVML_NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NVML_NOT_SUPPORTED; }

SUCCEEDS(nvmlDeviceGetGpuFabricInfoV)
SUCCEEDS(nvmlInit)
SUCCEEDS(nvmlInitWithFlags)
SUCCEEDS(nvmlInit_v2)
SUCCEEDS(nvmlShutdown)
