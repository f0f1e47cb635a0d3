/* cuDNN's backend. PyTorch and cuDNN's front end check and build the graph, but the planner needs
 * a real driver. So every graph is taken for attention, and has one engine.
 *
 * That engine's launches and workspace are an assumption: those of FlashAttention-2. */
#include "stand_in.h"

#include <cudnn.h>

struct cudnnContext {
    cudaStream_t stream;
};

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
    open_context(current_device());
    return *handle = calloc(1, sizeof **handle), 0;
}
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
    return handle->stream = stream, 0;
}
cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) {
    return *stream = handle->stream, 0;
}
void cudnnGetLastErrorString(char *message, size_t length) { *message = 0; }

typedef struct {
    int tensors; /* how many are 16-bit and not virtual */
    int64_t query[4], key[4], value[4]; /* batch, heads, seq, size */
} Attention;

typedef struct {
    cudnnBackendDescriptorType_t type;
    cudnnDataType_t dtype;
    int64_t id, sizes[4];
    bool is_virtual;
    Attention attention;
} Descriptor;

/* The front end describes a graph's tensors, asks the heuristics, and then makes a plan. */
static __thread Attention described, planned;

static bool is_backward(Attention a) { return a.tensors >= 8; }
static bool is_grouped(Attention a) { return a.query[1] != a.key[1]; }

/* The query's gradient and one sum for each row in fp32, and the other gradients for each head. */
static int64_t workspace_bytes(Attention a) {
    int64_t heads = a.query[0] * a.query[1];
    int64_t bytes = 4 * heads * a.query[2] * (a.query[3] + 1);
    if (is_grouped(a)) bytes += 2 * heads * a.key[2] * (a.key[3] + a.value[3]);
    return is_backward(a) ? bytes : 0;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t *made) {
    Descriptor *descriptor = *made = malloc(sizeof(Descriptor));
    if (type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR && described.tensors)
        planned = described, described = (Attention){0};
    *descriptor = (Descriptor){.type = type, .attention = planned};
    return 0;
}
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
    return free(descriptor), 0;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
    Descriptor *tensor = descriptor;
    if (name == CUDNN_ATTR_TENSOR_UNIQUE_ID) tensor->id = *(int64_t *)values;
    if (name == CUDNN_ATTR_TENSOR_DATA_TYPE) tensor->dtype = *(cudnnDataType_t *)values;
    if (name == CUDNN_ATTR_TENSOR_IS_VIRTUAL) tensor->is_virtual = *(bool *)values;
    if (name == CUDNN_ATTR_TENSOR_DIMENSIONS && count == 4)
        memcpy(tensor->sizes, values, sizeof tensor->sizes);
    return 0;
}

/* PyTorch numbers the query, the key and the value 0, 1 and 2. */
cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
    Descriptor *tensor = descriptor;
    int64_t *inputs[] = {described.query, described.key, described.value};
    if (tensor->type != CUDNN_BACKEND_TENSOR_DESCRIPTOR || tensor->is_virtual) return 0;
    described.tensors += tensor->dtype == CUDNN_DATA_HALF || tensor->dtype == CUDNN_DATA_BFLOAT16;
    if (tensor->id < 3) memcpy(inputs[tensor->id], tensor->sizes, sizeof tensor->sizes);
    return 0;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room,
                                       int64_t *count, void *values) {
    bool workspace = name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE ||
                     name == CUDNN_ATTR_ENGINECFG_WORKSPACE_SIZE;
    if (count)
        *count = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32 ||
                 name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
    if (values && room && type == CUDNN_TYPE_INT32) *(int32_t *)values = 0;
    if (values && room && type == CUDNN_TYPE_INT64)
        *(int64_t *)values = workspace ? workspace_bytes(((Descriptor *)descriptor)->attention) : 0;
    return 0;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t tensors) {
    static const char *backward[] = {
        "cudnn_attention_dot_do_o", "cudnn_attention_backward", "cudnn_attention_convert_dq",
        "cudnn_attention_reduce_dk", "cudnn_attention_reduce_dv"};
    Attention attention = ((Descriptor *)plan)->attention;
    if (attention.tensors < 4) return refuse("a cuDNN graph that is not attention");
    if (!is_backward(attention)) record_plain("kernel", handle->stream, "cudnn_attention_forward");
    for (int at = 0; is_backward(attention) && at < (is_grouped(attention) ? 5 : 3); at++)
        record_plain("kernel", handle->stream, backward[at]);
    return 0;
}
