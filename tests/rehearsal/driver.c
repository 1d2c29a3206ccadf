/* A stand-in for eight H100s that computes nothing. It is preloaded in place of the CUDA runtime and driver,
 * cuBLAS, cuDNN, cuFFT and NCCL, so that torch's own host code runs as it does on a GPU.
 *
 * Only the calls that must answer something, or that are counted, are defined here, each with the arguments that it
 * uses. driver.py generates all the others, which report success.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <driver_types.h>
#include <library_types.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define OK 0
#define INVALID_VALUE 1
#define NO_DEVICE 100
#define ADD(counter, amount) __sync_fetch_and_add(&(counter), (amount))

static void *new_handle(void) { return calloc(1, 64); }

/* ---- What Python reads ---- */

long stand_in_launches, stand_in_matmuls, stand_in_collectives;
void (*stand_in_on_wait)(void);
void (*stand_in_on_launch)(const char *kernel);

/* ---- The device ---- */

#define DEVICE_COUNT 8
#define DEVICE_MEMORY (81559UL << 20)
static __thread int current_device;

/* The runtime and the driver number their attributes alike. */
static int attribute(int which) {
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return INT32_MAX;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 232448;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return 233472;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrComputeCapabilityMajor: return 9;
    default: return 0;
  }
}

int cudaGetDeviceProperties(struct cudaDeviceProp *device) {
  memset(device, 0, sizeof *device);
  strcpy(device->name, "NVIDIA H100 80GB HBM3");
  device->totalGlobalMem = DEVICE_MEMORY;
  device->major = attribute(cudaDevAttrComputeCapabilityMajor);
  device->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  for (int axis = 0; axis < 3; axis++) {
    device->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    device->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  device->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  device->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  device->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  device->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  return OK;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *device) { return cudaGetDeviceProperties(device); }
int cudaDeviceGetAttribute(int *value, int which) { *value = attribute(which); return OK; }
int cuDeviceGetAttribute(int *value, int which) { *value = attribute(which); return OK; }
int cudaGetDeviceCount(int *count) { *count = DEVICE_COUNT; return OK; }
int cudaGetDevice(int *device) { *device = current_device; return OK; }
int cudaSetDevice(int device) { current_device = device; return OK; }
int cuDeviceGet(int *device, int index) { *device = index; return OK; }
int cudaDriverGetVersion(int *version) { *version = RUNTIME_VERSION; return OK; }
int cuDriverGetVersion(int *version) { *version = RUNTIME_VERSION; return OK; }
int cudaRuntimeGetVersion(int *version) { *version = RUNTIME_VERSION; return OK; }
int cudaMemGetInfo(size_t *unused, size_t *total) { *unused = *total = DEVICE_MEMORY; return OK; }
int cuCtxGetCurrent(void **context) { *context = &current_device; return OK; }
int cuGetErrorString(int error, const char **text) { *text = "refused by the stand-in driver"; return OK; }

int cuDevicePrimaryCtxGetState(int device, int *flags, int *active) {
  *flags = 0;
  *active = 1;
  return OK;
}

/* Libraries that carry a CUDA runtime of their own ask this first, and then leave the device alone. */
int cuInit(void) { return NO_DEVICE; }

static int succeed(void) { return OK; }

int cudaGetDriverEntryPoint(const char *name, void **function, long flags, int *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (!*function) *function = succeed;
  if (status) *status = OK;
  return OK;
}

int cudaGetDriverEntryPointByVersion(const char *name, void **function, int version, long flags, int *status) {
  return cudaGetDriverEntryPoint(name, function, flags, status);
}

/* ---- Memory. Device memory is address space that the host may not touch, as on a GPU. ---- */

#define ADDRESS_SPACE (1UL << 42)
#define ALIGNMENT (2UL << 20)

typedef struct { char *start; size_t used; } Arena;
static Arena device_memory, pinned_memory;

static char *reserve(void) {
  char *start = mmap(NULL, ADDRESS_SPACE + ALIGNMENT, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) abort();
  return start + -(uintptr_t)start % ALIGNMENT;
}

static void reserve_arenas(void) {
  device_memory.start = reserve();
  pinned_memory.start = reserve();
}

static int allocate(Arena *arena, void **pointer, size_t size) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, reserve_arenas);
  size_t offset = ADD(arena->used, size + -size % ALIGNMENT);
  *pointer = arena->start + offset;
  return offset + size <= ADDRESS_SPACE ? OK : cudaErrorMemoryAllocation;
}

static bool holds(const Arena *arena, const char *pointer) {
  return pointer >= arena->start && pointer < arena->start + arena->used;
}

int cudaMalloc(void **pointer, size_t size) { return allocate(&device_memory, pointer, size); }

int cudaHostAlloc(void **pointer, size_t size) {
  int error = allocate(&pinned_memory, pointer, size);
  return error ? error : mprotect(*pointer, size, PROT_READ | PROT_WRITE);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes, char *pointer) {
  memset(attributes, 0, sizeof *attributes);
  if (holds(&pinned_memory, pointer)) attributes->type = cudaMemoryTypeHost;
  if (holds(&device_memory, pointer)) attributes->type = cudaMemoryTypeDevice;
  return OK;
}

/* Triton asks this of every tensor that it is given, and so refuses one on the host. */
int cuPointerGetAttribute(char **device_pointer, int which, char *pointer) {
  *device_pointer = pointer;
  return holds(&device_memory, pointer) || holds(&pinned_memory, pointer) ? OK : INVALID_VALUE;
}

/* ---- Waits ---- */

/* The device is as far behind as it can be. Events are numbered, and complete only once the host has waited. */
static long events_recorded, events_completed;
static __thread bool copy_has_waited;

static int wait_until(long event_number) {
  if (event_number > events_completed) events_completed = event_number;
  /* torch follows a blocking copy with a synchronisation, and the two are one wait. */
  if (stand_in_on_wait && !copy_has_waited) stand_in_on_wait();
  copy_has_waited = false;
  return OK;
}

static int wait_for_device(void) { return wait_until(events_recorded); }
int cudaStreamSynchronize(void) { return wait_for_device(); }
int cudaDeviceSynchronize(void) { return wait_for_device(); }

/* ---- Copies. A thread can read back its last small upload until it launches a kernel. All else reads as zero. ---- */

static __thread struct { const char *address; size_t size; char bytes[4096]; } upload;

int cudaMemcpyAsync(char *target, const char *source, size_t size) {
  copy_has_waited = false;
  if (holds(&device_memory, target)) {
    if (!holds(&device_memory, source) && size <= sizeof upload.bytes) {
      upload.address = target;
      upload.size = size;
      memcpy(upload.bytes, source, size);
    }
    return OK;
  }
  if (source >= upload.address && source + size <= upload.address + upload.size) {
    memcpy(target, upload.bytes + (source - upload.address), size);
  } else {
    memset(target, 0, size);
  }
  if (!holds(&pinned_memory, target)) { /* a download to pageable memory blocks, whatever was asked for */
    wait_for_device();
    copy_has_waited = true;
  }
  return OK;
}

int cudaMemcpy(char *target, const char *source, size_t size) {
  cudaMemcpyAsync(target, source, size);
  return wait_for_device();
}

/* ---- Streams and events ---- */

int cudaStreamCreate(void **stream) { *stream = new_handle(); return OK; }
int cudaStreamCreateWithFlags(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamCreateWithPriority(void **stream) { return cudaStreamCreate(stream); }
int cudaStreamIsCapturing(void *stream, int *status) { *status = cudaStreamCaptureStatusNone; return OK; }
int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return OK;
}

typedef struct { long number; int polls; } Event;

int cudaEventCreate(Event **event) { *event = calloc(1, sizeof **event); return OK; }
int cudaEventCreateWithFlags(Event **event) { return cudaEventCreate(event); }
int cudaEventDestroy(Event *event) { free(event); return OK; }
int cudaEventRecord(Event *event) { *event = (Event){.number = ADD(events_recorded, 1) + 1}; return OK; }
int cudaEventRecordWithFlags(Event *event) { return cudaEventRecord(event); }
int cudaEventElapsedTime(float *milliseconds) { *milliseconds = 5; return OK; }
int cudaEventSynchronize(Event *event) { return event->number <= events_completed ? OK : wait_until(event->number); }

/* After a few polls it gives in, or a loop that polls would never end. */
int cudaEventQuery(Event *event) {
  return event->number <= events_completed || ++event->polls > 3 ? OK : cudaErrorNotReady;
}

/* ---- Kernels ---- */

static void note_work(long *counter) {
  ADD(*counter, 1);
  upload.size = 0;
  copy_has_waited = false;
}

static int launch(const char *kernel) {
  note_work(&stand_in_launches);
  if (stand_in_on_launch) stand_in_on_launch(kernel);
  return OK;
}

/* The runtime knows a kernel by the address of a host function. A hash table gives its name. */
#define SLOTS 1048573
static struct { const void *function; const char *name; } kernels[SLOTS];

static size_t slot_of(const void *function) {
  size_t slot = (uintptr_t)function % SLOTS;
  while (kernels[slot].function && kernels[slot].function != function) slot = (slot + 1) % SLOTS;
  return slot;
}

void *__cudaRegisterFatBinary(void) { return new_handle(); }

void __cudaRegisterFunction(void *binary, const void *function, const char *name) {
  size_t slot = slot_of(function);
  kernels[slot].function = function;
  kernels[slot].name = name;
}

int cudaLaunchKernel(const void *function) {
  const char *name = kernels[slot_of(function)].name;
  return launch(name ? name : "unnamed");
}

int __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return OK; }
int __cudaLaunchKernel(const void *kernel) { return cudaLaunchKernel(kernel); }
int cudaLaunchKernelExC(const void *config, const void *function) { return cudaLaunchKernel(function); }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks) { *blocks = 2; return OK; }

int cudaFuncGetAttributes(struct cudaFuncAttributes *attributes) {
  memset(attributes, 0, sizeof *attributes);
  attributes->ptxVersion = attributes->binaryVersion = 90;
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  return OK;
}

/* Triton's kernels come through the driver. There, a kernel's handle is its name. */
int cuModuleLoad(void **module) { *module = new_handle(); return OK; }
int cuModuleLoadData(void **module) { return cuModuleLoad(module); }
int cuModuleGetFunction(char **kernel, void *module, const char *name) { *kernel = strdup(name); return OK; }
int cuLaunchKernel(const char *kernel) { return launch(kernel); }
int cuLaunchKernelEx(const void *config, const char *kernel) { return launch(kernel); }

int cuFuncGetAttribute(int *value, int which) {
  enum { MAX_THREADS_PER_BLOCK = 0, NUM_REGS = 4 };
  *value = which == MAX_THREADS_PER_BLOCK ? 1024 : which == NUM_REGS ? 32 : 0;
  return OK;
}

/* ---- cuBLAS, cuDNN and cuFFT ---- */

static __thread bool has_float8_operand;

static int matmul(void) {
  note_work(&stand_in_matmuls);
  if (stand_in_on_launch) stand_in_on_launch(has_float8_operand ? "cublas_float8" : "cublas");
  has_float8_operand = false;
  return OK;
}

int cublasLtMatrixLayoutCreate(void **layout, cudaDataType type) {
  has_float8_operand |= type == CUDA_R_8F_E4M3 || type == CUDA_R_8F_E5M2;
  return OK;
}

int cublasCreate_v2(void **handle) { *handle = new_handle(); return OK; }
int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }
int cublasGemmEx(void) { return matmul(); }
int cublasGemmStridedBatchedEx(void) { return matmul(); }
int cublasSgemm_v2(void) { return matmul(); }
int cublasSgemmStridedBatched(void) { return matmul(); }
int cublasLtMatmul(void) { return matmul(); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d, void *preference,
                                   int wanted, void *results, int *found) {
  *found = 1;
  return OK;
}

int cudnnCreate(void **handle) { *handle = new_handle(); return OK; }
int cudnnBackendCreateDescriptor(int kind, void **descriptor) { *descriptor = new_handle(); return OK; }
int cudnnBackendExecute(void) { return launch("cudnn"); }

/* Every graph has one engine, which needs no workspace and has no notes. */
int cudnnBackendGetAttribute(void *descriptor, int name, int type, int64_t wanted, int64_t *count, void *values) {
  enum { TYPE_INT64 = 3, TYPE_DESCRIPTOR = 15 };
  if (count) *count = type == TYPE_DESCRIPTOR;
  if (type != TYPE_DESCRIPTOR && wanted == 1 && values) memset(values, 0, type == TYPE_INT64 ? 8 : 4);
  return OK;
}

int cufftXtExec(void) { return launch("cufft"); }

/* torch allocates a workspace of the size that the plan reports. */
int cufftXtMakePlanMany(int plan, int rank, void *sizes, void *input_sizes, long input_stride, long input_distance,
                        int input_type, void *output_sizes, long output_stride, long output_distance, int output_type,
                        long batch, size_t *workspace) {
  *workspace = 0;
  return OK;
}

/* ---- NCCL ---- */

static __thread bool group_has_sends;
static int collective(void) { ADD(stand_in_collectives, 1); return OK; }

int ncclGetVersion(int *version) { *version = NCCL_VERSION; return OK; }
int ncclGetUniqueId(char *id) { memset(id, 1, 128); return OK; }
int ncclCommInitRank(void **communicator) { *communicator = new_handle(); return OK; }
int ncclCommInitRankConfig(void **communicator) { return ncclCommInitRank(communicator); }
int ncclCommSplit(void *parent, int color, int key, void **communicator) { return ncclCommInitRank(communicator); }
int ncclCommGetAsyncError(void *communicator, int *error) { *error = OK; return OK; }
int ncclAllReduce(void) { return collective(); }
int ncclAllGather(void) { return collective(); }
int ncclAlltoAll(void) { return collective(); }
int ncclReduce(void) { return collective(); }
int ncclReduceScatter(void) { return collective(); }
int ncclBcast(void) { return collective(); }
int ncclBroadcast(void) { return collective(); }

/* An uneven all-to-all is a group of sends and receives, one pair for each rank. The first is enough to count it. */
int ncclCommCount(void *communicator, int *ranks) { *ranks = 1; return OK; }
int ncclSend(void) { group_has_sends = true; return OK; }

int ncclGroupEnd(void) {
  if (group_has_sends) collective();
  group_has_sends = false;
  return OK;
}
