/* cuBLAS and cuBLASLt. Each matmul counts as one kernel, although the real ones may split it. */
#include "stand_in.h"

#include <cublasLt.h>
#include <cublas_v2.h>

struct cublasContext {
    cudaStream_t stream;
    cublasMath_t math;
};

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    open_context(current_device());
    return *handle = calloc(1, sizeof **handle), 0;
}
cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    return handle->stream = stream, 0;
}
cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t math) {
    return handle->math = math, 0;
}
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *math) {
    return *math = handle->math, 0;
}
cublasStatus_t cublasGetPointerMode(cublasHandle_t handle, cublasPointerMode_t *mode) {
    return *mode = CUBLAS_POINTER_MODE_HOST, 0;
}

#define MATMUL(name)                                                                     \
    int matmul_##name(cublasHandle_t, int, int, int, int, int) __asm__(#name);           \
    int matmul_##name(cublasHandle_t handle, int left, int right, int m, int n, int k) { \
        record("kernel", handle->stream, #name, "m=%d n=%d k=%d tf32=%d", m, n, k,       \
               handle->math == CUBLAS_TF32_TENSOR_OP_MATH);                              \
        return 0;                                                                        \
    }
#define VECTOR(name)                                             \
    int vector_##name(cublasHandle_t) __asm__(#name);            \
    int vector_##name(cublasHandle_t handle) {                   \
        return record_plain("kernel", handle->stream, #name), 0; \
    }

MATMUL(cublasDgemmStridedBatched)
MATMUL(cublasDgemm_v2)
MATMUL(cublasGemmEx)
MATMUL(cublasGemmStridedBatchedEx)
MATMUL(cublasSgemmEx)
MATMUL(cublasSgemmStridedBatched)
MATMUL(cublasSgemm_v2)
VECTOR(cublasDdot_v2)
VECTOR(cublasDgemv_v2)
VECTOR(cublasDotEx)
VECTOR(cublasSdot_v2)
VECTOR(cublasSgemv_v2)

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results, int *count) {
    return memset(results, 0, sizeof *results), *count = 1, 0;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t matmul, const void *alpha,
                              const void *a, cublasLtMatrixLayout_t a_layout, const void *b,
                              cublasLtMatrixLayout_t b_layout, const void *beta, const void *c,
                              cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t *algorithm,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
    return record_plain("kernel", stream, "cublasLtMatmul"), 0;
}

#define CREATES(name)                           \
    int creates_##name(void **) __asm__(#name); \
    int creates_##name(void **descriptor) { return *descriptor = new_handle(), 0; }

CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate)
CREATES(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasSetSmCountTarget)
SUCCEEDS(cublasSetWorkspace_v2)
