// A HIP runtime with one pretended GPU, built against HIP's own headers. Its memory is the heap and its
// kernels do nothing, but it refuses what a real one would: stale or mistaken handles, oversized blocks,
// waits in a capture.
#define _GNU_SOURCE
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <stdlib.h>
#include <string.h>

// ---- What a test sets and reads ----

char fake_architecture[256] = "gfx1151:xnack-";
int fake_integrated = 1;
int fake_calls_until_failure = -1;
const char* fake_failed_function;
// Handles and allocations, but for modules.
int fake_live;

#define MAY_FAIL \
  if (fake_calls_until_failure-- == 0) return fake_failed_function = __func__, hipErrorOutOfMemory
#define REQUIRE(condition) \
  if (!(condition)) return hipErrorInvalidValue

enum Kind { DEVICE_MEMORY = 1, HOST_MEMORY, STREAM, EVENT, GRAPH, EXECUTABLE, MODULE };
enum { MAX_OBJECTS = 4096 };
static struct {
  char* start;
  size_t bytes;
  enum Kind kind;
} objects[MAX_OBJECTS];
static hipStream_t capturing;

static int find(const void* start, size_t bytes, enum Kind kind) {
  for (int i = 0; i < MAX_OBJECTS; i++)
    if (objects[i].kind == kind && (char*)start >= objects[i].start &&
        (char*)start + bytes <= objects[i].start + objects[i].bytes)
      return i;
  return -1;
}
static int is(const void* handle, enum Kind kind) { return find(handle, 1, kind) >= 0; }
static hipError_t create(void* handle, size_t bytes, enum Kind kind) {
  int i = 0;
  while (i < MAX_OBJECTS && objects[i].kind) i++;
  if (i == MAX_OBJECTS || !(objects[i].start = calloc(bytes, 1))) return hipErrorOutOfMemory;
  objects[i].bytes = bytes, objects[i].kind = kind, fake_live += kind != MODULE;
  return *(void**)handle = objects[i].start, hipSuccess;
}
static hipError_t destroy(void* handle, enum Kind kind) {
  const int i = find(handle, 1, kind);
  REQUIRE(i >= 0);
  return free(handle), objects[i].kind = 0, fake_live--, hipSuccess;
}

const char* hipGetErrorName(hipError_t error) {
  return error == hipErrorOutOfMemory ? "hipErrorOutOfMemory" : "hipErrorInvalidValue";
}
hipError_t hipRuntimeGetVersion(int* version) { return *version = HIP_VERSION, hipSuccess; }
hipError_t hipGetDeviceCount(int* count) {
  MAY_FAIL;
  return *count = 1, hipSuccess;
}
hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int device) {
  MAY_FAIL;
  REQUIRE(device == 0);
  memset(properties, 0x7f, sizeof *properties);
  strcpy(properties->name, "Pretended Radeon"), strcpy(properties->gcnArchName, fake_architecture);
  return properties->multiProcessorCount = 20, properties->integrated = fake_integrated, hipSuccess;
}
hipError_t hipMemGetInfo(size_t* free, size_t* total) {
  MAY_FAIL;
  return *free = *total = 1ull << 50, hipSuccess;
}

hipError_t hipMalloc(void** start, size_t bytes) {
  MAY_FAIL;
  return create(start, bytes, DEVICE_MEMORY);
}
hipError_t hipFree(void* start) { return destroy(start, DEVICE_MEMORY); }
hipError_t hipHostMalloc(void** start, size_t bytes, unsigned flags) {
  MAY_FAIL;
  return create(start, bytes, HOST_MEMORY);
}
hipError_t hipHostFree(void* start) { return destroy(start, HOST_MEMORY); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind kind, hipStream_t stream) {
  MAY_FAIL;
  const int up = find(to, bytes, DEVICE_MEMORY) >= 0 && find(from, bytes, HOST_MEMORY) >= 0;
  const int down = find(to, bytes, HOST_MEMORY) >= 0 && find(from, bytes, DEVICE_MEMORY) >= 0;
  REQUIRE(is(stream, STREAM) && stream != capturing);
  REQUIRE(kind == hipMemcpyHostToDevice   ? up
          : kind == hipMemcpyDeviceToHost ? down
                                          : kind == hipMemcpyDefault && (up || down));
  return memcpy(to, from, bytes), hipSuccess;
}

hipError_t hipModuleLoadData(hipModule_t* module, const void* image) {
  MAY_FAIL;
  const Elf64_Ehdr* header = image;
  REQUIRE(!memcmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_AMDGPU);
  const hipError_t created = create(module, sizeof image, MODULE);
  if (!created) *(const void**)*module = image;
  return created;
}
hipError_t hipModuleGetFunction(hipFunction_t* function, hipModule_t module, const char* name) {
  MAY_FAIL;
  REQUIRE(is(module, MODULE));
  const Elf64_Ehdr* header = *(const void**)module;
  char descriptor[256];
  strcat(strcpy(descriptor, name), ".kd");
  REQUIRE(memmem(header, header->e_shoff, descriptor, strlen(descriptor) + 1));
  return *function = (hipFunction_t)module, hipSuccess;
}
hipError_t hipModuleLaunchKernel(hipFunction_t function, unsigned x, unsigned y, unsigned z, unsigned threads,
                                 unsigned block_y, unsigned block_z, unsigned shared_bytes,
                                 hipStream_t stream, void** parameters, void** extra) {
  MAY_FAIL;
  REQUIRE(is(function, MODULE) && is(stream, STREAM) && x && y && z && parameters && parameters[0] && !extra);
  REQUIRE(threads && threads % 32 == 0 && threads <= 1024 && block_y == 1 && block_z == 1 &&
          shared_bytes <= 64 << 10);
  return hipSuccess;
}

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned flags) {
  MAY_FAIL;
  REQUIRE(flags == hipStreamNonBlocking);
  return create(stream, 1, STREAM);
}
hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
  MAY_FAIL;
  REQUIRE(is(stream, STREAM) && is(event, EVENT) && !flags);
  return hipSuccess;
}
hipError_t hipStreamSynchronize(hipStream_t stream) {
  MAY_FAIL;
  REQUIRE(is(stream, STREAM) && stream != capturing);
  return hipSuccess;
}
hipError_t hipStreamDestroy(hipStream_t stream) { return destroy(stream, STREAM); }
hipError_t hipEventCreateWithFlags(hipEvent_t* event, unsigned flags) {
  MAY_FAIL;
  REQUIRE(flags == hipEventDisableTiming);
  return create(event, 1, EVENT);
}
hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
  MAY_FAIL;
  REQUIRE(is(event, EVENT) && is(stream, STREAM));
  return hipSuccess;
}
hipError_t hipEventSynchronize(hipEvent_t event) {
  MAY_FAIL;
  REQUIRE(is(event, EVENT));
  return hipSuccess;
}
hipError_t hipEventDestroy(hipEvent_t event) { return destroy(event, EVENT); }

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode mode) {
  MAY_FAIL;
  REQUIRE(is(stream, STREAM) && !capturing && mode == hipStreamCaptureModeRelaxed);
  return capturing = stream, hipSuccess;
}
hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t* graph) {
  REQUIRE(stream == capturing);
  capturing = 0;
  MAY_FAIL;
  return create(graph, 1, GRAPH);
}
hipError_t hipGraphInstantiateWithFlags(hipGraphExec_t* executable, hipGraph_t graph,
                                        unsigned long long flags) {
  MAY_FAIL;
  REQUIRE(is(graph, GRAPH) && !flags);
  return create(executable, 1, EXECUTABLE);
}
hipError_t hipGraphDestroy(hipGraph_t graph) { return destroy(graph, GRAPH); }
hipError_t hipGraphLaunch(hipGraphExec_t executable, hipStream_t stream) {
  MAY_FAIL;
  REQUIRE(is(executable, EXECUTABLE) && is(stream, STREAM));
  return hipSuccess;
}
hipError_t hipGraphExecDestroy(hipGraphExec_t executable) { return destroy(executable, EXECUTABLE); }
