/* An OpenCL library that behaves as a board's driver does, and leaves the real work to a driver for the CPU.
 *
 * It opens that driver and replaces the entries of its dispatch table, so no object needs a wrapper. It therefore takes
 * over its process. Macros give its habits, and __init__.py names the source of each. */
#define _GNU_SOURCE
#define CL_TARGET_OPENCL_VERSION 300
#include <CL/cl_icd.h>
#include <dlfcn.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

enum { MOST = 4096, PADDING = 64, PAGE = 4096 };
enum { QCOM_HARDWARE_BUFFER = 0x4119, QCOM_DMA_BUF = 0x411D, QCOM_MOST_RECORDED = 0x41DE, QCOM_RECORDABLE = 1 << 30 };
struct AHardwareBuffer { int fd; }; /* This stands for Android's. */

static cl_icd_dispatch real, own;
static cl_platform_id platform;

/* Tests read these. */
struct {
  long calls, launches, replays, flushes, finishes;
  long copied_bytes; /* Between the host and a buffer, whether asked for or not. */
  long arm_dots, khronos_dots, qualcomm_dots, inexact_divisions; /* In the programs that were built from source. */
} awkward_counts;

static int has(const char *extension) {
  const char *at = strstr(EXTENSIONS " ", extension);
  while (at && at[strlen(extension)] != ' ') at = strstr(at + 1, extension);
  return at != NULL;
}

static void *refuse(cl_int *result, cl_int code) {
  if (result) *result = code;
  return NULL;
}

/* ---- What it says about itself ---- */

static cl_int answer(const void *data, size_t size, size_t room, void *value, size_t *needed) {
  if (value && room < size) return CL_INVALID_VALUE;
  if (value) memcpy(value, data, size);
  if (needed) *needed = size;
  return CL_SUCCESS;
}
#define TEXT(text) return answer(text, strlen(text) + 1, room, value, needed)
#define NUMBER(type, ...) return answer((type[]){__VA_ARGS__}, sizeof((type[]){__VA_ARGS__}), room, value, needed)

static cl_int GetPlatformInfo(cl_platform_id id, cl_platform_info query, size_t room, void *value, size_t *needed) {
  if (query == CL_PLATFORM_NAME || query == CL_PLATFORM_VENDOR) TEXT(VENDOR);
  if (query == CL_PLATFORM_VERSION) TEXT(VERSION);
  return real.clGetPlatformInfo(id, query, room, value, needed);
}

static cl_int GetDeviceIDs(cl_platform_id id, cl_device_type type, cl_uint room, cl_device_id *found, cl_uint *count) {
  return type & (CL_DEVICE_TYPE_GPU | CL_DEVICE_TYPE_DEFAULT) ? real.clGetDeviceIDs(id, CL_DEVICE_TYPE_CPU, room, found, count)
                                                              : CL_DEVICE_NOT_FOUND;
}

static cl_int GetDeviceInfo(cl_device_id device, cl_device_info query, size_t room, void *value, size_t *needed) {
  switch (query) {
  case CL_DEVICE_NAME: TEXT(NAME);
  case CL_DEVICE_VENDOR: TEXT(VENDOR);
  case CL_DEVICE_VERSION: TEXT(VERSION);
  case CL_DEVICE_OPENCL_C_VERSION: TEXT(LANGUAGE);
  case CL_DEVICE_EXTENSIONS: TEXT(EXTENSIONS);
  case CL_DEVICE_TYPE: NUMBER(cl_device_type, CL_DEVICE_TYPE_GPU);
  case CL_DEVICE_VENDOR_ID: NUMBER(cl_uint, 0xA8670000);
  case CL_DEVICE_MAX_WORK_GROUP_SIZE: NUMBER(size_t, DEVICE_ITEMS);
  case CL_DEVICE_MAX_WORK_ITEM_SIZES: NUMBER(size_t, DEVICE_ITEMS, DEVICE_ITEMS, DEVICE_ITEMS);
  case CL_DEVICE_LOCAL_MEM_SIZE: NUMBER(cl_ulong, 32768);
  case CL_DEVICE_MEM_BASE_ADDR_ALIGN: NUMBER(cl_uint, 1024);
  case CL_DEVICE_IMAGE_PITCH_ALIGNMENT: NUMBER(cl_uint, PITCH);
  case CL_DEVICE_IMAGE_BASE_ADDRESS_ALIGNMENT: NUMBER(cl_uint, IMAGE_BASE);
  case CL_DEVICE_PREFERRED_WORK_GROUP_SIZE_MULTIPLE: if (VERSION[7] < '3') return CL_INVALID_VALUE; NUMBER(size_t, 16);
  case CL_DEVICE_EXT_MEM_PADDING_IN_BYTES_QCOM: if (has("cl_qcom_ext_host_ptr")) NUMBER(size_t, PADDING); break;
  case QCOM_MOST_RECORDED: if (has("cl_qcom_recordable_queues")) NUMBER(cl_uint, MOST); break;
  }
  return real.clGetDeviceInfo(device, query, room, value, needed);
}

/* ---- Its compiler ---- */

/* Writes the names that a driver has or lacks in front of a program. The CPU's compiler has other ones. */
static void write_prelude(FILE *out, const char *source) {
  fputs("int total_of(int4 x) { return x.x + x.y + x.z + x.w; }\n", out);
  if (!has("cl_khr_integer_dot_product")) fputs("#define dot no_such_function\n", out);
  if (!has("cl_khr_fp64")) fputs("#define double no_such_type\n", out);
  if (has("cl_arm_integer_dot_product_accumulate_int8") && strstr(source, "arm_dot_acc"))
    fputs("int arm_dot_acc(char4 a, char4 b, int c) { return c + total_of(convert_int4(a) * convert_int4(b)); }\n", out);
  if (has("cl_qcom_dot_product8") && strstr(source, "qcom_dot8_acc"))
    fputs("int qcom_dot8_acc(uint s, uint u, int c) {\n"
          "  return c + total_of(convert_int4(as_char4(s)) * convert_int4(as_uchar4(u)));\n}\n", out);
}

/* A GPU divides by multiplying with a reciprocal, which is often off by one unit in the last place. */
static void write_with_inexact_division(FILE *out, char *source) {
  for (char *line; (line = strsep(&source, "\n")); fprintf(out, "%s\n", line)) {
    for (char *at; !strncmp(line + strspn(line, " "), "const float", 11) && (at = strstr(line, " / "));) {
      const int length = (int)strspn(at + 3, "abcdefghijklmnopqrstuvwxyz0123456789.+-");
      if (!length || at[3 + length] == '(') break;
      fprintf(out, "%.*s * (1.0f / %.*s)", (int)(at - line), line, length, at + 3);
      line = at + 3 + length, awkward_counts.inexact_divisions++;
    }
  }
}

static cl_program CreateProgramWithSource(cl_context context, cl_uint count, const char **parts, const size_t *sizes, cl_int *code) {
  char *source, *changed;
  size_t size;
  FILE *out = open_memstream(&source, &size);
  for (cl_uint at = 0; at < count; at++) fwrite(parts[at], 1, sizes && sizes[at] ? sizes[at] : strlen(parts[at]), out);
  fclose(out), out = open_memstream(&changed, &size);
  write_prelude(out, source), write_with_inexact_division(out, source), fclose(out);
  cl_program program = real.clCreateProgramWithSource(context, 1, (const char **)&changed, NULL, code);
  free(source), free(changed);
  return program;
}

static cl_int BuildProgram(cl_program program, cl_uint count, const cl_device_id *devices, const char *options,
                           void (*notify)(cl_program, void *), void *data) {
  const char *language = strstr(options = options ? options : "", "-cl-std=CL");
  char all[1024];
  if (language && strncmp(language + 10, LANGUAGE + 9, 3) > 0) return CL_INVALID_BUILD_OPTIONS;
  if (strstr(options, "correctly-rounded")) return CL_INVALID_BUILD_OPTIONS;
  snprintf(all, sizeof all, "%s%s", options, FLUSHES_DENORMALS ? " -cl-denorms-are-zero" : "");
  const cl_int code = real.clBuildProgram(program, count, devices, all, notify, data);
  awkward_counts.arm_dots += !code && strstr(options, "-DDOT_ARM");
  awkward_counts.khronos_dots += !code && strstr(options, "-DDOT_KHR");
  awkward_counts.qualcomm_dots += !code && strstr(options, "-DDOT_QCOM");
  return code;
}

/* Every kernel but an elementwise one is taken to need many registers. */
static size_t items_allowed(cl_kernel kernel) {
  char name[256] = "";
  real.clGetKernelInfo(kernel, CL_KERNEL_FUNCTION_NAME, sizeof name, name, NULL);
  return strcmp(name, "map") ? KERNEL_ITEMS : DEVICE_ITEMS;
}

static cl_int GetKernelWorkGroupInfo(cl_kernel kernel, cl_device_id device, cl_uint query, size_t room, void *value, size_t *needed) {
  if (query == CL_KERNEL_WORK_GROUP_SIZE) NUMBER(size_t, items_allowed(kernel));
  return real.clGetKernelWorkGroupInfo(kernel, device, query, room, value, needed);
}

/* ---- Memory ---- */

/* Arm's imports serve only kernels. Khronos's have their content only between an acquire and a release. */
static struct import { cl_mem memory; void *pages; size_t size; int is_arms, is_khronos; } imports[MOST];
static int import_count;

static struct import import_of(cl_mem memory) {
  for (int at = 0; at < import_count; at++)
    if (imports[at].memory == memory) return imports[at];
  return (struct import){0};
}

static void forget_import(cl_mem memory, void *entry) { ((struct import *)entry)->memory = NULL; }

static cl_mem imported(cl_context context, cl_mem_flags flags, struct import entry, cl_int *code) {
  if (entry.pages == MAP_FAILED) return refuse(code, CL_INVALID_OPERATION);
  entry.memory = entry.is_khronos ? real.clCreateBuffer(context, flags, entry.size, NULL, code)
                                  : real.clCreateBuffer(context, flags | CL_MEM_USE_HOST_PTR, entry.size, entry.pages, code);
  imports[import_count] = entry;
  real.clSetMemObjectDestructorCallback(entry.memory, forget_import, &imports[import_count++]);
  return entry.memory;
}

static void *pages_of(int fd, size_t size, cl_mem_flags flags) {
  if (lseek(fd, 0, SEEK_END) < (off_t)size) return MAP_FAILED;
  return mmap(NULL, size, PROT_READ | (flags & CL_MEM_READ_ONLY ? 0 : PROT_WRITE), MAP_SHARED, fd, 0);
}

static cl_mem ImportMemoryARM(cl_context context, cl_mem_flags flags, const intptr_t *properties, void *memory, size_t size, cl_int *code) {
  if (properties[0] != CL_IMPORT_TYPE_ARM || properties[2]) return refuse(code, CL_INVALID_PROPERTY);
  const int is_descriptor = properties[1] == CL_IMPORT_TYPE_DMA_BUF_ARM ||
      (properties[1] == CL_IMPORT_TYPE_ANDROID_HARDWARE_BUFFER_ARM && has("cl_arm_import_memory_android_hardware_buffer"));
  if (!is_descriptor && (properties[1] != CL_IMPORT_TYPE_HOST_ARM || !has("cl_arm_import_memory_host")))
    return refuse(code, CL_INVALID_PROPERTY);
  if (!is_descriptor && (uintptr_t)memory % PAGE) return refuse(code, CL_INVALID_OPERATION);
  void *pages = is_descriptor ? pages_of(*(int *)memory, size, flags) : memory;
  return imported(context, flags, (struct import){.pages = pages, .size = size, .is_arms = 1}, code);
}

static cl_mem CreateBuffer(cl_context context, cl_mem_flags flags, size_t size, void *data, cl_int *code) {
  if (flags & CL_MEM_EXT_HOST_PTR_QCOM) {
    const cl_mem_ion_host_ptr *ion = data;
    const cl_uint type = ion->ext_host_ptr.allocation_type;
    const int is_android = type == QCOM_HARDWARE_BUFFER && has("cl_qcom_android_ahardwarebuffer_host_ptr");
    if (!(flags & CL_MEM_USE_HOST_PTR) || !(is_android || (type == QCOM_DMA_BUF && has("cl_qcom_dmabuf_host_ptr"))))
      return refuse(code, CL_INVALID_VALUE);
    const int fd = is_android ? ((struct AHardwareBuffer *)((cl_mem_android_native_buffer_host_ptr *)data)->anb_ptr)->fd : ion->ion_filedesc;
    void *pages = pages_of(fd, size + (is_android ? 0 : PADDING), flags);
    return imported(context, flags & 7, (struct import){.pages = pages, .size = size}, code);
  }
  if (flags & CL_MEM_USE_HOST_PTR) awkward_counts.copied_bytes += size;
  return real.clCreateBuffer(context, flags, size, data, code);
}

static cl_mem CreateBufferWithProperties(cl_context context, const cl_mem_properties *properties, cl_mem_flags flags,
                                         size_t size, void *data, cl_int *code) {
  if (!has("cl_khr_external_memory_dma_buf") || properties[0] != CL_EXTERNAL_MEMORY_HANDLE_DMA_BUF_KHR || properties[2] || data)
    return refuse(code, CL_INVALID_PROPERTY);
  void *pages = pages_of((int)properties[1], size, flags);
  if (pages != MAP_FAILED) close((int)properties[1]); /* An import takes the descriptor over. */
  return imported(context, flags, (struct import){.pages = pages, .size = size, .is_khronos = 1}, code);
}

static cl_int GetMemObjectInfo(cl_mem memory, cl_mem_info query, size_t room, void *value, size_t *needed) {
  if (query == CL_MEM_PROPERTIES && import_of(memory).is_khronos) NUMBER(cl_mem_properties, CL_EXTERNAL_MEMORY_HANDLE_DMA_BUF_KHR, 0, 0);
  return real.clGetMemObjectInfo(memory, query, room, value, needed);
}

static cl_int hand_over(cl_command_queue queue, cl_uint count, const cl_mem *memories, int acquires) {
  for (cl_uint at = 0; at < count; at++) {
    const struct import entry = import_of(memories[at]);
    cl_mem_flags flags;
    if (!entry.is_khronos) return CL_INVALID_MEM_OBJECT;
    real.clGetMemObjectInfo(entry.memory, CL_MEM_FLAGS, sizeof flags, &flags, NULL);
    if (acquires) real.clEnqueueWriteBuffer(queue, entry.memory, 0, 0, entry.size, entry.pages, 0, NULL, NULL);
    else if (!(flags & CL_MEM_READ_ONLY)) real.clEnqueueReadBuffer(queue, entry.memory, 0, 0, entry.size, entry.pages, 0, NULL, NULL);
  }
  return CL_SUCCESS;
}
static cl_int Acquire(cl_command_queue queue, cl_uint count, const cl_mem *memories) { return hand_over(queue, count, memories, 1); }
static cl_int Release(cl_command_queue queue, cl_uint count, const cl_mem *memories) { return hand_over(queue, count, memories, 0); }

static cl_mem CreateSubBuffer(cl_mem whole, cl_mem_flags flags, cl_buffer_create_type type, const void *region, cl_int *code) {
  if (import_of(whole).is_arms) return refuse(code, CL_INVALID_OPERATION);
  if (((const cl_buffer_region *)region)->origin % 128) return refuse(code, CL_MISALIGNED_SUB_BUFFER_OFFSET);
  return real.clCreateSubBuffer(whole, flags, type, region, code);
}

static cl_mem CreateImage(cl_context context, cl_mem_flags flags, const cl_image_format *format, const cl_image_desc *image,
                          void *data, cl_int *code) {
  const size_t texel = format->image_channel_data_type == CL_UNORM_INT8 ? 4 : format->image_channel_data_type == CL_HALF_FLOAT ? 8 : 16;
  size_t offset = 0;
  if (image->buffer) real.clGetMemObjectInfo(image->buffer, CL_MEM_OFFSET, sizeof offset, &offset, NULL);
  if (image->buffer && (image->image_row_pitch % (PITCH * texel) || offset % (IMAGE_BASE * texel)))
    return refuse(code, CL_INVALID_IMAGE_FORMAT_DESCRIPTOR);
  return real.clCreateImage(context, flags, format, image, data, code);
}

#define EVENTS cl_uint count, const cl_event *after, cl_event *done

static cl_int EnqueueReadBuffer(cl_command_queue queue, cl_mem memory, cl_bool blocks, size_t at, size_t size, void *to, EVENTS) {
  awkward_counts.copied_bytes += size;
  return import_of(memory).is_arms ? CL_INVALID_OPERATION : real.clEnqueueReadBuffer(queue, memory, blocks, at, size, to, count, after, done);
}

static cl_int EnqueueWriteBuffer(cl_command_queue queue, cl_mem memory, cl_bool blocks, size_t at, size_t size, const void *from, EVENTS) {
  awkward_counts.copied_bytes += size;
  return import_of(memory).is_arms ? CL_INVALID_OPERATION : real.clEnqueueWriteBuffer(queue, memory, blocks, at, size, from, count, after, done);
}

static cl_int EnqueueCopyBuffer(cl_command_queue queue, cl_mem from, cl_mem to, size_t start, size_t at, size_t size, EVENTS) {
  if (import_of(from).is_arms || import_of(to).is_arms) return CL_INVALID_OPERATION;
  return real.clEnqueueCopyBuffer(queue, from, to, start, at, size, count, after, done);
}

static void *EnqueueMapBuffer(cl_command_queue queue, cl_mem memory, cl_bool blocks, cl_map_flags access, size_t at, size_t size,
                              EVENTS, cl_int *code) {
  cl_mem_flags flags;
  if (import_of(memory).is_arms) return refuse(code, CL_INVALID_OPERATION);
  real.clGetMemObjectInfo(memory, CL_MEM_FLAGS, sizeof flags, &flags, NULL);
  if (flags & CL_MEM_USE_HOST_PTR) awkward_counts.copied_bytes += size;
  return real.clEnqueueMapBuffer(queue, memory, blocks, access, at, size, count, after, done, code);
}

/* ---- Launches ---- */

typedef struct { cl_kernel kernel; cl_uint rank; size_t grid[3], group[3]; } recorded;
typedef struct { int count; recorded launches[MOST]; } recording;
static cl_command_queue recordable[MOST];
static int recordable_count;
static recording *open_recording;

static cl_command_queue CreateCommandQueue(cl_context context, cl_device_id device, cl_command_queue_properties properties, cl_int *code) {
  if (properties & QCOM_RECORDABLE && !has("cl_qcom_recordable_queues")) return refuse(code, CL_INVALID_VALUE);
  cl_command_queue queue = real.clCreateCommandQueue(context, device, properties & ~QCOM_RECORDABLE, code);
  if (properties & QCOM_RECORDABLE) real.clRetainCommandQueue(recordable[recordable_count++] = queue);
  return queue;
}

static cl_command_queue CreateCommandQueueWithProperties(cl_context context, cl_device_id device, const cl_queue_properties *list, cl_int *code) {
  return CreateCommandQueue(context, device, list && list[0] == CL_QUEUE_PROPERTIES ? list[1] : 0, code);
}

static int is_recordable(cl_command_queue queue) {
  for (int at = 0; at < recordable_count; at++)
    if (recordable[at] == queue) return 1;
  return 0;
}

static cl_int check_launch(cl_kernel kernel, cl_uint rank, const size_t *group) {
  size_t items = 1;
  cl_ulong local = 0;
  for (cl_uint axis = 0; group && axis < rank; axis++) items *= group[axis];
  real.clGetKernelWorkGroupInfo(kernel, NULL, CL_KERNEL_LOCAL_MEM_SIZE, sizeof local, &local, NULL);
  return items > DEVICE_ITEMS ? CL_INVALID_WORK_GROUP_SIZE : items > items_allowed(kernel) || local > 32768 ? CL_OUT_OF_RESOURCES : 0;
}

static cl_int EnqueueNDRangeKernel(cl_command_queue queue, cl_kernel kernel, cl_uint rank, const size_t *offset,
                                   const size_t *grid, const size_t *group, EVENTS) {
  const cl_int code = check_launch(kernel, rank, group);
  if (code) return code;
  if (is_recordable(queue)) {
    if (!open_recording || done) return CL_INVALID_OPERATION;
    recorded *launch = &open_recording->launches[open_recording->count++];
    *launch = (recorded){real.clCloneKernel(kernel, NULL), rank};
    for (cl_uint axis = 0; axis < rank; axis++) launch->grid[axis] = grid[axis], launch->group[axis] = group ? group[axis] : 0;
    return CL_SUCCESS;
  }
  awkward_counts.launches++;
  nanosleep(&(struct timespec){0, 1000 * LAUNCH_US}, NULL);
  return real.clEnqueueNDRangeKernel(queue, kernel, rank, offset, grid, group, count, after, done);
}

static recording *NewRecordingQCOM(cl_command_queue queue, cl_int *code) {
  refuse(code, CL_SUCCESS);
  return is_recordable(queue) && !open_recording ? open_recording = calloc(1, sizeof(recording)) : refuse(code, CL_INVALID_COMMAND_QUEUE);
}

static cl_int EndRecordingQCOM(recording *r) { return open_recording = NULL, CL_SUCCESS; }

static cl_int ReleaseRecordingQCOM(recording *r) {
  for (int at = 0; at < r->count; at++) real.clReleaseKernel(r->launches[at].kernel);
  return free(r), CL_SUCCESS;
}

static cl_int EnqueueRecordingQCOM(cl_command_queue queue, recording *r, size_t a, void *arguments, size_t b, void *offsets,
                                   size_t c, void *grids, size_t d, void *groups, EVENTS) {
  if (is_recordable(queue) || r == open_recording || a || b || c || d || count) return CL_INVALID_OPERATION;
  awkward_counts.calls++, awkward_counts.replays++;
  for (recorded *l = r->launches; l < r->launches + r->count; l++)
    real.clEnqueueNDRangeKernel(queue, l->kernel, l->rank, NULL, l->grid, l->group[0] ? l->group : NULL, 0, NULL, NULL);
  return done ? real.clEnqueueMarkerWithWaitList(queue, 0, NULL, done) : CL_SUCCESS;
}

static cl_int EnqueueCommandBufferKHR(cl_uint queues, cl_command_queue *queue, cl_command_buffer_khr buffer, EVENTS) {
  clEnqueueCommandBufferKHR_fn call = real.clGetExtensionFunctionAddressForPlatform(platform, "clEnqueueCommandBufferKHR");
  const cl_int code = call(queues, queue, buffer, count, after, done);
  awkward_counts.calls++, awkward_counts.replays += !code;
  return code;
}

static cl_int Flush(cl_command_queue queue) { return awkward_counts.flushes++, real.clFlush(queue); }
static cl_int Finish(cl_command_queue queue) { return awkward_counts.finishes++, real.clFinish(queue); }

static void *GetExtensionFunctionAddressForPlatform(cl_platform_id id, const char *name) {
#define OFFER(extension, text, function) if (!strcmp(name, text)) return has(extension) ? (void *)function : NULL;
  OFFER("cl_arm_import_memory", "clImportMemoryARM", ImportMemoryARM)
  OFFER("cl_khr_external_memory_dma_buf", "clEnqueueAcquireExternalMemObjectsKHR", Acquire)
  OFFER("cl_khr_external_memory_dma_buf", "clEnqueueReleaseExternalMemObjectsKHR", Release)
  OFFER("cl_qcom_recordable_queues", "clNewRecordingQCOM", NewRecordingQCOM)
  OFFER("cl_qcom_recordable_queues", "clEndRecordingQCOM", EndRecordingQCOM)
  OFFER("cl_qcom_recordable_queues", "clReleaseRecordingQCOM", ReleaseRecordingQCOM)
  OFFER("cl_qcom_recordable_queues", "clEnqueueRecordingQCOM", EnqueueRecordingQCOM)
  OFFER("cl_khr_command_buffer", "clEnqueueCommandBufferKHR", EnqueueCommandBufferKHR)
  return real.clGetExtensionFunctionAddressForPlatform(id, name);
}

/* ---- How it is loaded. FUNCTIONS(X) lists every entry of the dispatch table. ---- */

/* OpenCL's functions take at most fourteen integers or pointers, which such a function passes on unchanged. */
typedef intptr_t word;
#define WORDS word a, word b, word c, word d, word e, word f, word g, word h, word i, word j, word k, word l, word m, word n
#define FORWARD(function) ((word (*)(WORDS))function)(a, b, c, d, e, f, g, h, i, j, k, l, m, n)
#define COUNTED(name) static word counted_##name(WORDS) { return awkward_counts.calls++, FORWARD(own.name); }
FUNCTIONS(COUNTED)

static cl_int GetPlatformIDs(cl_uint room, cl_platform_id *found, cl_uint *count) {
  if (found && room) *found = platform;
  if (count) *count = 1;
  return CL_SUCCESS;
}

static void start(void) {
  if (platform) return;
  void *(*find)(const char *) = dlsym(dlopen(REAL_DRIVER, RTLD_NOW), "clGetExtensionFunctionAddress");
  ((clIcdGetPlatformIDsKHR_fn)find("clIcdGetPlatformIDsKHR"))(1, &platform, NULL);
  cl_icd_dispatch *table = *(cl_icd_dispatch **)platform;
  own = real = *table;
#define HABIT(name) own.cl##name = name;
  HABIT(GetPlatformIDs) HABIT(GetExtensionFunctionAddressForPlatform) HABIT(Flush) HABIT(Finish)
#if !ONLY_COUNTS
  HABIT(GetPlatformInfo) HABIT(GetDeviceIDs) HABIT(GetDeviceInfo) HABIT(CreateProgramWithSource) HABIT(BuildProgram)
  HABIT(GetKernelWorkGroupInfo) HABIT(CreateBuffer) HABIT(CreateBufferWithProperties) HABIT(GetMemObjectInfo)
  HABIT(CreateSubBuffer) HABIT(CreateImage) HABIT(EnqueueReadBuffer) HABIT(EnqueueWriteBuffer) HABIT(EnqueueCopyBuffer)
  HABIT(EnqueueMapBuffer) HABIT(CreateCommandQueue) HABIT(CreateCommandQueueWithProperties) HABIT(EnqueueNDRangeKernel)
#endif
  const uintptr_t first = (uintptr_t)table & -(uintptr_t)sysconf(_SC_PAGESIZE);
  mprotect((void *)first, (uintptr_t)(table + 1) - first, PROT_READ | PROT_WRITE);
#define INSTALL(name) table->name = (void *)counted_##name;
  FUNCTIONS(INSTALL)
}

static cl_int IcdGetPlatformIDs(cl_uint room, cl_platform_id *found, cl_uint *count) { return start(), GetPlatformIDs(room, found, count); }

/* An ICD loader asks for this, and so does texelc's Python. */
void *icd_entry(const char *name) __asm__("clGetExtensionFunctionAddress");
void *icd_entry(const char *name) {
  start();
  if (!strcmp(name, "clGetPlatformInfo")) return (void *)own.clGetPlatformInfo;
  return strcmp(name, "clIcdGetPlatformIDsKHR") ? NULL : (void *)IcdGetPlatformIDs;
}

#if HIDES_FUNCTIONS
static int is_enabled;
void enableOpenCL(void) { start(), is_enabled = 1; }
void *loadOpenCLPointer(const char *name) {
#define FIND(function) if (is_enabled && !strcmp(name, #function)) return (void *)counted_##function;
  FUNCTIONS(FIND)
  return NULL;
}
#else
#define EXPORT(name) word exported_##name(WORDS) __asm__(#name); word exported_##name(WORDS) { return start(), FORWARD(counted_##name); }
FUNCTIONS(EXPORT)
#endif
