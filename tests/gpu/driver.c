// A stand-in for CUDA's driver and runtime, cuDNN, cuBLAS and NCCL. stand_in.py builds it.
//
// Kernels compute nothing, and their results reach the host as zeros, which ends XLA's loops.
// Device addresses cannot be read, so host code that touches one crashes as on a real GPU.
// Streams and events keep time: a kernel occupies its stream for `stand_in_launch_seconds`, and an
// all-reduce for `stand_in_seconds_per_sum` times its number of values.
#define _GNU_SOURCE
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "cuda.h"
#include "driver_types.h"

// The headers declare these with exact types. Only the arguments that matter are named here.
#define API(name, ...)                               \
  int stand_in_##name(__VA_ARGS__) __asm__(#name);   \
  int stand_in_##name(__VA_ARGS__)
#define GIVES(name, value) API(name, int *result) { *result = value; return 0; }
#define MAKES(name) API(name, void **handle) { *handle = new_handle(); return 0; }
#define DESCRIBES_ERROR(name) const char *name(int code) { return "an error of the stand-in"; }

// The order is that of `Counts` in stand_in.py.
struct {
  long launches, copies_to_device, bytes_to_device, copies_to_host, bytes_to_host;
  long all_reduces, all_reduce_bytes, hidden_all_reduces, synchronisations, idle_spells;
} stand_in_counts;
double stand_in_launch_seconds, stand_in_seconds_per_sum;
#define COUNT(name, amount) __sync_fetch_and_add(&stand_in_counts.name, amount)

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int setting(const char *name, int usual) {
  return getenv(name) ? atoi(getenv(name)) : usual;
}
#define GPUS setting("STAND_IN_GPUS", 1)
#define CAPABILITY setting("STAND_IN_CAPABILITY", 90)
#define DRIVER setting("STAND_IN_DRIVER", 12090)
#define CUDNN setting("STAND_IN_CUDNN", 91002)
#define MEMORY ((size_t)setting("STAND_IN_MEMORY_MB", 80 << 10) << 20)

static void *new_handle(void) { return calloc(1, 64); }

// Time. A stream or an event holds the moment at which its work is done.

typedef struct { double done; } Timed;
static Timed default_stream;
static double computing_until, summing_until;
static __thread void *capturing;

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}
static double later(double a, double b) { return a > b ? a : b; }
static Timed *timed(void *stream) { return (uintptr_t)stream < 16 ? &default_stream : stream; }
static int wait_until(double moment) {
  if (moment > now()) usleep(1 + 1e6 * later(moment - now(), 0));
  return 0;
}

static int launch(void *stream, long kernels) {
  if (capturing) return *(long *)capturing += kernels, 0;
  COUNT(launches, 1);
  pthread_mutex_lock(&lock);
  double moment = now(), start = later(moment, timed(stream)->done);
  if (stand_in_launch_seconds && moment > later(computing_until, summing_until)) {
    COUNT(idle_spells, 1);
  }
  timed(stream)->done = start + kernels * stand_in_launch_seconds;
  computing_until = later(computing_until, timed(stream)->done);
  pthread_mutex_unlock(&lock);
  return 0;
}

API(cuEventRecord, Timed *event, void *stream) { return event->done = timed(stream)->done, 0; }
API(cudaEventRecord, Timed *event, void *stream) { return event->done = timed(stream)->done, 0; }
API(cuEventQuery, Timed *event) { return event->done > now() ? CUDA_ERROR_NOT_READY : 0; }
API(cudaEventQuery, Timed *event) { return event->done > now() ? cudaErrorNotReady : 0; }
API(cuEventSynchronize, Timed *event) { return wait_until(event->done); }
API(cudaEventSynchronize, Timed *event) { return wait_until(event->done); }
API(cuEventElapsedTime, float *milliseconds) { return *milliseconds = 1, 0; }
API(cuStreamWaitEvent, void *stream, Timed *event) {
  pthread_mutex_lock(&lock);
  timed(stream)->done = later(timed(stream)->done, event->done);
  return pthread_mutex_unlock(&lock);
}
API(cudaStreamWaitEvent, void *stream, Timed *event) {
  return stand_in_cuStreamWaitEvent(stream, event);
}
API(cuStreamSynchronize, void *stream) {
  COUNT(synchronisations, 1);
  return wait_until(timed(stream)->done);
}
API(cuCtxSynchronize, void) { return COUNT(synchronisations, 1), wait_until(computing_until); }

typedef struct { double moment; void (*function)(void *); void *argument; } Callback;
static void *call_back(void *given) {
  Callback *callback = given;
  wait_until(callback->moment);
  callback->function(callback->argument);
  free(callback);
  return NULL;
}
API(cuLaunchHostFunc, void *stream, void (*function)(void *), void *argument) {
  Callback *callback = malloc(sizeof(Callback));
  *callback = (Callback){timed(stream)->done, function, argument};
  if (callback->moment <= now()) return call_back(callback), 0;
  pthread_t thread;
  pthread_create(&thread, NULL, call_back, callback);
  return pthread_detach(thread);
}

// Launches. A graph holds its number of kernels.

static int launch_grid(dim3 grid, dim3 block, void *stream) {
  unsigned threads = block.x * block.y * block.z;
  if (grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536 && threads - 1 < 1024) {
    return launch(stream, 1);
  }
  return cudaErrorInvalidConfiguration;
}
API(cuLaunchKernel, void *kernel, unsigned x, unsigned y, unsigned z, unsigned block_x,
    unsigned block_y, unsigned block_z, unsigned shared, void *stream) {
  return launch_grid((dim3){x, y, z}, (dim3){block_x, block_y, block_z}, stream);
}
API(cuLaunchKernelEx, CUlaunchConfig *it) {
  dim3 grid = {it->gridDimX, it->gridDimY, it->gridDimZ};
  return launch_grid(grid, (dim3){it->blockDimX, it->blockDimY, it->blockDimZ}, it->hStream);
}
API(cudaLaunchKernel, void *kernel, dim3 grid, dim3 block, void *arguments, size_t shared,
    void *stream) {
  return launch_grid(grid, block, stream);
}
static __thread struct { dim3 grid, block; void *stream; } pushed;
API(__cudaPushCallConfiguration, dim3 grid, dim3 block, size_t shared, void *stream) {
  return pushed.grid = grid, pushed.block = block, pushed.stream = stream, 0;
}
API(__cudaPopCallConfiguration, dim3 *grid, dim3 *block, size_t *shared, void **stream) {
  return *grid = pushed.grid, *block = pushed.block, *shared = 0, *stream = pushed.stream, 0;
}
void **__cudaRegisterFatBinary(void *binary) { return new_handle(); }

MAKES(cuGraphCreate) MAKES(cuGraphAddEmptyNode) MAKES(cuGraphAddMemcpyNode)
MAKES(cuGraphAddMemsetNode)
API(cuGraphAddKernelNode_v2, void **node, long *graph) { return *node = new_handle(), ++*graph, 0; }
API(cuGraphAddChildGraphNode, void **node, long *graph, void *after, size_t count, long *child) {
  return *node = new_handle(), *graph += *child, 0;
}
API(cuGraphAddNode_v2, void **node, long *graph, void *after, void *edges, size_t count,
    CUgraphNodeParams *it) {
  *node = new_handle(), ++*graph;
  if (it->type != CU_GRAPH_NODE_TYPE_CONDITIONAL) return 0;
  it->conditional.phGraph_out = calloc(it->conditional.size, sizeof(CUgraph));
  for (int i = 0; i < it->conditional.size; i++) it->conditional.phGraph_out[i] = new_handle();
  return 0;
}
API(cuGraphAddNode, void **node, long *graph, void *after, size_t count, CUgraphNodeParams *it) {
  return stand_in_cuGraphAddNode_v2(node, graph, after, NULL, count, it);
}
API(cuGraphClone, long **copy, long *graph) { return *copy = new_handle(), **copy = *graph, 0; }
API(cuGraphInstantiateWithFlags, long **ready, long *graph) { return *ready = graph, 0; }
API(cuGraphGetRootNodes, void *graph, void **nodes, size_t *count) { return *count = 1, 0; }
API(cuGraphGetNodes, void *graph, void **nodes, size_t *count) { return *count = 1, 0; }
API(cuGraphLaunch, long *graph, void *stream) { return launch(stream, *graph); }
API(cuStreamBeginCaptureToGraph, void *stream, void *graph) { return capturing = graph, 0; }
API(cuStreamEndCapture, void *stream, void **graph) {
  return *graph = capturing ? capturing : new_handle(), capturing = NULL, 0;
}
API(cuStreamIsCapturing, void *stream, int *status) { return *status = 0, 0; }

// Memory.

#define ADDRESSES (1ULL << 40)
static char *device_memory;
static size_t allocated;

__attribute__((constructor)) static void reserve_addresses(void) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  device_memory = mmap(NULL, ADDRESSES, PROT_NONE, flags, -1, 0);
}
static int is_on_device(const void *address) {
  return (size_t)((char *)address - device_memory) < ADDRESSES;
}
API(cuMemAlloc_v2, char **address, size_t bytes) {
  *address = device_memory + __sync_fetch_and_add(&allocated, (bytes + 8191) & ~4095ULL);
  return 0;
}
API(cudaMalloc, char **address, size_t bytes) { return stand_in_cuMemAlloc_v2(address, bytes); }
API(cuMemAddressReserve, char **address, size_t bytes) {
  return stand_in_cuMemAlloc_v2(address, bytes);
}
API(cuModuleGetGlobal_v2, char **address, size_t *bytes) {
  // More than any constant. They are only addresses.
  if (bytes) *bytes = 1 << 27;
  return address ? stand_in_cuMemAlloc_v2(address, 1 << 27) : 0;
}
API(cuMemHostAlloc, void **address, size_t bytes) {
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  return *address = mmap(NULL, bytes + 1, PROT_READ | PROT_WRITE, flags, -1, 0), 0;
}
MAKES(cuMemCreate)
API(cuMemRetainAllocationHandle, void) { return CUDA_ERROR_INVALID_VALUE; }
API(cuMemGetAllocationGranularity, size_t *bytes) { return *bytes = 2 << 20, 0; }
API(cuDeviceTotalMem_v2, size_t *bytes) { return *bytes = MEMORY, 0; }
API(cuMemGetInfo_v2, size_t *unused, size_t *total) { return *total = *unused = MEMORY, 0; }
API(cudaMemGetInfo, size_t *unused, size_t *total) { return *total = *unused = MEMORY, 0; }

// TensorFlow puts a constant on the device, and may read it back. So scalars are remembered.
typedef struct { void *address; size_t bytes; char value[8]; } Scalar;
static Scalar *scalar_at(void *address) {
  static Scalar scalars[65521];
  return &scalars[(uintptr_t)address / 256 % 65521];
}

API(cuMemcpyHtoDAsync_v2, void *to, void *from, size_t bytes) {
  *scalar_at(to) = (Scalar){to, bytes};
  if (bytes == 4 || bytes == 8) memcpy(scalar_at(to)->value, from, bytes);
  COUNT(copies_to_device, 1), COUNT(bytes_to_device, bytes);
  return bytes && is_on_device(from) ? CUDA_ERROR_INVALID_VALUE : 0;
}
API(cuMemcpyHtoD_v2, void *to, void *from, size_t bytes) {
  return stand_in_cuMemcpyHtoDAsync_v2(to, from, bytes);
}
API(cuMemcpyDtoHAsync_v2, void *to, void *from, size_t bytes) {
  COUNT(copies_to_host, 1), COUNT(bytes_to_host, bytes);
  Scalar *known = scalar_at(from);
  int is_known = known->address == from && known->bytes == bytes && bytes <= sizeof known->value;
  return is_known ? memcpy(to, known->value, bytes) : memset(to, 0, bytes), 0;
}
API(cuMemcpyDtoH_v2, void *to, void *from, size_t bytes) {
  return stand_in_cuMemcpyDtoHAsync_v2(to, from, bytes);
}
API(cudaMemcpyAsync, void *to, void *from, size_t bytes) {
  return is_on_device(to) ? 0 : stand_in_cuMemcpyDtoHAsync_v2(to, from, bytes);
}

// Devices.

static char contexts[8][64];
static __thread void *context;
static __thread int device;

GIVES(cuDriverGetVersion, DRIVER) GIVES(cudaDriverGetVersion, DRIVER)
GIVES(cudaRuntimeGetVersion, 12090) GIVES(cuDeviceGetCount, GPUS) GIVES(cudaGetDeviceCount, GPUS)
GIVES(cudaGetDevice, device) GIVES(cuCtxGetDevice, device) GIVES(cuDeviceCanAccessPeer, 1)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
GIVES(cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessor, 2)
GIVES(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
MAKES(cuStreamCreate) MAKES(cuStreamCreateWithPriority) MAKES(cudaStreamCreateWithPriority)
MAKES(cuEventCreate) MAKES(cudaEventCreateWithFlags)
MAKES(cuModuleLoadFatBinary) MAKES(cuModuleLoadData) MAKES(cuModuleLoadDataEx)
MAKES(cuModuleGetFunction) MAKES(cudaGetFuncBySymbol) MAKES(cuLibraryLoadData)
MAKES(cuLibraryGetKernel) MAKES(cuKernelGetFunction) MAKES(cuLibraryGetModule)
DESCRIBES_ERROR(cudaGetErrorString) DESCRIBES_ERROR(cudaGetErrorName)
DESCRIBES_ERROR(cudnnGetErrorString) DESCRIBES_ERROR(nvmlErrorString)
DESCRIBES_ERROR(ncclGetErrorString)
API(cuGetErrorName, int code, const char **text) { return *text = cudaGetErrorName(code), 0; }
API(cuGetErrorString, int code, const char **text) { return *text = cudaGetErrorName(code), 0; }

API(cuDeviceGet, int *result, int index) { return *result = index, 0; }
API(cudaSetDevice, int index) { return device = index, context = contexts[index], 0; }
API(cuDevicePrimaryCtxRetain, void **result, int index) { return *result = contexts[index], 0; }
API(cuDevicePrimaryCtxGetState, int index, int *flags, int *active) { return *flags = *active = 0; }
API(cuCtxGetCurrent, void **result) { return *result = context, 0; }
API(cuCtxSetCurrent, char *given) {
  if ((context = given)) device = (given - contexts[0]) / sizeof contexts[0];
  return 0;
}
API(cuCtxGetStreamPriorityRange, int *least, int *greatest) {
  if (least) *least = 0;
  if (greatest) *greatest = -5;
  return 0;
}
API(cudaDeviceGetStreamPriorityRange, int *least, int *greatest) {
  return stand_in_cuCtxGetStreamPriorityRange(least, greatest);
}
API(cuPointerGetAttribute, void *result, int attribute, void *address) {
  int type = is_on_device(address) ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
  if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(int *)result = type;
  if (attribute == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *(int *)result = device;
  if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) *(void **)result = context;
  return 0;
}
API(cuDeviceGetName, char *name, int room) { return snprintf(name, room, "Stand-in GPU"), 0; }
API(cuDeviceGetPCIBusId, char *id, int room, int index) {
  return snprintf(id, room, "0000:0%d:00.0", index + 1), 0;
}
API(cuDeviceGetUuid, char *uuid, int index) { return memset(uuid, index + 1, 16), 0; }
API(cuDeviceGetUuid_v2, char *uuid, int index) { return stand_in_cuDeviceGetUuid(uuid, index); }
API(nvmlDeviceGetHandleByPciBusId_v2, void) { return 3; }  // not supported
API(nvmlSystemGetDriverVersion, char *text) { return strcpy(text, "575.57.08"), 0; }

static int shared_memory(void) {
  if (CAPABILITY >= 90 && CAPABILITY < 120) return 232448;
  return CAPABILITY == 80 ? 166912 : CAPABILITY == 75 ? 65536 : 98304;
}
static int attribute(int which) {
#define IS(name, value) case CU_DEVICE_ATTRIBUTE_##name: return value;
  switch (which) {
    IS(COMPUTE_CAPABILITY_MAJOR, CAPABILITY / 10) IS(COMPUTE_CAPABILITY_MINOR, CAPABILITY % 10)
    IS(MULTIPROCESSOR_COUNT, 108) IS(WARP_SIZE, 32) IS(MAX_THREADS_PER_BLOCK, 1024)
    IS(MAX_BLOCK_DIM_X, 1024) IS(MAX_BLOCK_DIM_Y, 1024) IS(MAX_BLOCK_DIM_Z, 64)
    IS(MAX_GRID_DIM_X, INT32_MAX) IS(MAX_GRID_DIM_Y, 65535) IS(MAX_GRID_DIM_Z, 65535)
    IS(MAX_SHARED_MEMORY_PER_BLOCK, 49152) IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, shared_memory())
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, shared_memory() + 1024)
    IS(MAX_REGISTERS_PER_BLOCK, 65536) IS(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536)
    IS(MAX_THREADS_PER_MULTIPROCESSOR, 2048) IS(MAX_BLOCKS_PER_MULTIPROCESSOR, 32)
    IS(CLOCK_RATE, 1410000) IS(MEMORY_CLOCK_RATE, 1215000) IS(GLOBAL_MEMORY_BUS_WIDTH, 5120)
    IS(L2_CACHE_SIZE, 40 << 20) IS(UNIFIED_ADDRESSING, 1) IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, 1)
  }
  return 0;
}
API(cuDeviceGetAttribute, int *result, int which) { return *result = attribute(which), 0; }
API(cudaDeviceGetAttribute, int *result, int which) { return *result = attribute(which), 0; }
API(cudaGetDeviceProperties_v2, struct cudaDeviceProp *result) {
  *result = (struct cudaDeviceProp){
      .name = "Stand-in GPU", .totalGlobalMem = MEMORY, .major = CAPABILITY / 10,
      .minor = CAPABILITY % 10, .multiProcessorCount = 108, .warpSize = 32,
      .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 2048, .sharedMemPerBlock = 49152,
      .sharedMemPerMultiprocessor = shared_memory(), .regsPerMultiprocessor = 65536,
      .clockRate = 1410000, .memoryClockRate = 1215000, .memoryBusWidth = 5120,
      .l2CacheSize = 40 << 20, .maxGridSize = {INT32_MAX, 65535, 65535},
      .maxThreadsDim = {1024, 1024, 64}};
  return 0;
}
API(cudaGetDeviceProperties, struct cudaDeviceProp *result) {
  return stand_in_cudaGetDeviceProperties_v2(result);
}
API(cuFuncGetAttribute, int *result, int which) {
  *result = which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *result = 1024;
  return 0;
}
API(cudaFuncGetAttributes, struct cudaFuncAttributes *result) {
  int version = CAPABILITY > 90 ? 90 : CAPABILITY;
  *result = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
  return 0;
}

// cuDNN and cuBLAS. A handle holds its stream.

MAKES(cudnnCreate) MAKES(cudnnCreateTensorDescriptor) MAKES(cudnnCreateFilterDescriptor)
MAKES(cudnnCreateConvolutionDescriptor) MAKES(cudnnCreatePoolingDescriptor)
MAKES(cudnnCreateActivationDescriptor) MAKES(cublasCreate_v2) MAKES(cublasLtCreate)
MAKES(cublasLtMatmulDescCreate) MAKES(cublasLtMatrixLayoutCreate)
MAKES(cublasLtMatmulPreferenceCreate)
size_t cudnnGetVersion(void) { return CUDNN; }
size_t cudnnGetCudartVersion(void) { return 12090; }
size_t cublasLtGetVersion(void) { return 120901; }
API(cudnnGetProperty, int part, int *result) {
  return *result = (int[]){CUDNN / 10000, CUDNN / 100 % 100, CUDNN % 100}[part], 0;
}
API(cublasGetProperty, int part, int *result) { return *result = (int[]){12, 9, 1}[part], 0; }
API(cublasGetVersion_v2, void *handle, int *result) { return *result = 120901, 0; }
API(cublasGetMathMode, void *handle, int *result) { return *result = 0, 0; }
API(cublasGetPointerMode_v2, void *handle, int *result) { return *result = 0, 0; }
API(cudnnSetStream, void **handle, void *stream) { return *handle = stream, 0; }
API(cublasSetStream_v2, void **handle, void *stream) { return *handle = stream, 0; }
API(cudnnBackendExecute, void **handle) { return launch(*handle, 1); }
API(cublasGemmEx, void **handle) { return launch(*handle, 1); }
API(cublasGemmStridedBatchedEx, void **handle) { return launch(*handle, 1); }
API(cublasLtMatmulAlgoGetHeuristic, void *handle, void *operation, void *a, void *b, void *c,
    void *d, void *preference, int wanted, char *results, int *count) {
  return memset(results, 0, 96), *count = 1, 0;
}
API(cudnnBackendCreateDescriptor, int type, void **handle) { return *handle = new_handle(), 0; }
API(cudnnBackendGetAttribute, void *handle, int name, int type, int64_t wanted, int64_t *count,
    int64_t *values) {
  enum { INT64 = 3, DESCRIPTORS = 15, KNOB_CHOICES = 302, KNOB_INFO = 1302 };
  int has_one = type == INT64 || (type == DESCRIPTORS && name != KNOB_CHOICES && name != KNOB_INFO);
  if (count) *count = has_one;
  if (type == INT64 && values && wanted) *values = 0;
  return 0;
}

// NCCL. An all-reduce is hidden if the kernels that are queued by then outlast it.

GIVES(ncclGetVersion, 23007) MAKES(ncclCommInitRank)
API(ncclCommGetAsyncError, void *communicator, int *error) { return *error = 0, 0; }
API(ncclAllReduce, void *from, void *to, size_t count, int type, int operation,
    void *communicator, void *stream) {
  enum { FLOAT16 = 6, INVALID_ARGUMENT = 4 };
  COUNT(all_reduces, 1), COUNT(all_reduce_bytes, count * (type == FLOAT16 ? 2 : 4));
  pthread_mutex_lock(&lock);
  double start = later(now(), timed(stream)->done);
  summing_until = timed(stream)->done = start + count * stand_in_seconds_per_sum;
  if (computing_until >= summing_until) COUNT(hidden_all_reduces, 1);
  pthread_mutex_unlock(&lock);
  return is_on_device(from) && is_on_device(to) ? 0 : INVALID_ARGUMENT;
}
